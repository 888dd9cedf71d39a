"""Whether a coding agent could see the text that its edit replaces, and what it would read again if it could not."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from gateway.apis.base import WireMessage
from gateway.conversation import Call, Conversation, Message, Rewrite

# What edit tools call the text to be replaced.
_OLD_TEXT = ("old_string", "oldString", "old_str", "oldText", "old_text")
_PATCH = "*** Begin Patch"
_SEARCH_BLOCK = re.compile(r"^<{5,9} SEARCH\n(.*?)^={5,9}$", re.DOTALL | re.MULTILINE)
# A shorter line, such as a closing brace, is in view almost anywhere.
_SHORTEST_LINE = 20


def replaced_lines(reply: Sequence[Message]) -> set[str]:
    """The lines that the reply's edits must quote exactly."""
    texts = []
    for message in reply:
        texts += _SEARCH_BLOCK.findall(message.content)
        for call in message.calls:
            texts += _old_texts(_arguments(call))
    lines = {line.strip() for text in texts for line in text.splitlines()}
    return {line for line in lines if len(line) >= _SHORTEST_LINE}


def _arguments(call: Call) -> Any:
    try:
        return json.loads(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments


def _old_texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name in _OLD_TEXT and isinstance(inner, str):
                yield inner
            else:
                yield from _old_texts(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _old_texts(inner)
    elif isinstance(value, str) and _PATCH in value:
        # Codex may write the patch as a string in a script.
        separator = "\\n" if f"{_PATCH}\\n" in value else "\n"
        patch = value.partition(_PATCH)[2]
        yield from (line[1:] for line in patch.split(separator) if line.startswith((" ", "-")))


def lines_in(text: str, lines: Collection[str]) -> set[str]:
    """Those that the text holds, plainly or inside a JSON string."""
    return {line for line in lines if line in text or json.dumps(line, ensure_ascii=False)[1:-1] in text}


def forwarded_text(messages: Sequence[Message], rewrite: Rewrite | None) -> str:
    if rewrite is None:
        return "\n".join([message.text for message in messages])
    parts = []
    for index in rewrite.kept:
        message = messages[index]
        edit = rewrite.edits.get(index)
        if edit is None:
            parts.append(message.text)
            continue
        content = message.content if edit.content is None else edit.content
        parts += [edit.before, content, edit.after, *(call.arguments for call in message.calls)]
    return "\n".join(parts)


def reread(conversation: Conversation, missing: Collection[str], call_id: str) -> list[WireMessage]:
    """A new call and its result, which bring back the earlier message that has most of the missing lines."""
    messages = conversation.messages
    newest_first = reversed(range(len(messages)))
    source = messages[max(newest_first, key=lambda index: len(lines_in(messages[index].text, missing)))]
    calls = (call for message in reversed(messages) for call in message.calls)
    call = next((call for call in calls if call.id and call.id == source.call_id), Call("read", "{}"))
    asking = WireMessage.of("assistant", "", calls=[replace(call, id=call_id)])
    result = replace(WireMessage.of("tool", source.text), call_id=call_id)
    return cast("list[WireMessage]", [asking, result])
