"""What a pruned request would have cost: the provider's count of it, and the files that an agent would read again."""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, cast

from gateway.apis.base import WireMessage
from gateway.conversation import Call, Conversation, Edit, Message, Rewrite
from gateway.engine import Pruned
from gateway.models.model import Usage
from gateway.search import tokens

# A history that grows by fewer tokens says little about density, as the log leaves out reminders and reasoning.
_TELLING_GROWTH = 1000
# Densities seen in real logs reach 1.6. A figure outside these bounds comes of something that the log leaves out.
_LEAST_DENSITY = 0.8
_MOST_DENSITY = 1.7
# The provider's cache hit if it had this share of the request before. It stores whole blocks, so seldom all of it.
_HIT = 0.9

Prompt = list[tuple[bytes, Edit | None]]

# What edit tools call the text to be replaced.
_OLD_TEXT = ("old_string", "oldString", "old_str", "oldText", "old_text")
_PATCH = "*** Begin Patch"
_SEARCH_BLOCK = re.compile(r"^<{5,9} SEARCH\n(.*?)^={5,9}$", re.DOTALL | re.MULTILINE)
# A shorter line, such as a closing brace, is in view almost anywhere.
_SHORTEST_LINE = 20


class Density:
    """The model's tokens for each one that Winnow counts, from how the logged prompts grow with the history."""

    def __init__(self) -> None:
        self._ratios: list[float] = []
        self._previous: tuple[int, int] | None = None

    def observe(self, counted: int, reported: int) -> None:
        if self._previous:
            counted_before, reported_before = self._previous
            growth = counted - counted_before
            if growth >= _TELLING_GROWTH:
                self._ratios.append((reported - reported_before) / growth)
        self._previous = (counted, reported)

    def estimate(self, default: float) -> float:
        if not self._ratios:
            return default
        return min(max(median(self._ratios), _LEAST_DENSITY), _MOST_DENSITY)


@dataclass(frozen=True)
class Logged:
    """The provider's count of a whole request, beside Winnow's."""

    usage: Usage
    tokens: int
    density: float

    def size_of(self, pruned: Pruned) -> int:
        """What it would have counted for the pruned one."""
        sent = pruned.plan.tokens
        size = self.usage.prompt + (sent - self.tokens) * self.density
        # The client, or a gateway, may have sent less than it logged. What was never paid for cannot be saved.
        least = min(self.usage.prompt, sent * min(self.density, pruned.options.model.scale))
        return round(max(size, least, 1))


@dataclass(frozen=True)
class _PreviousCall:
    prompt: Prompt
    tokens: int
    """As the provider would have counted them."""
    logged_tokens: int


class Provider:
    """Counts the calls of one conversation. Its cache hits when the real one did, and as far as the prompt allows."""

    def __init__(self) -> None:
        self._previous: _PreviousCall | None = None
        self._first: Logged | None = None
        self._diverged = False
        self._stored: list[int] = []
        """The lengths, in messages, of the prefixes that a cache with breakpoints holds."""

    def count(self, pruned: Pruned, logged: Logged) -> Usage:
        prompt = _prompt(pruned)
        real = logged.usage
        size = logged.size_of(pruned)
        self._diverged |= pruned.plan.tokens != logged.tokens or pruned.plan.changes(pruned.conversation)
        shared = _shared_length(self._previous.prompt, prompt) if self._previous else 0
        self._stored = self._stored[: bisect_right(self._stored, shared)]
        usage = self._usage(pruned, logged, size, shared) if self._diverged else real
        self._store(pruned, len(prompt))
        self._previous = _PreviousCall(prompt, size, real.prompt)
        self._first = self._first or logged
        return usage

    def _usage(self, pruned: Pruned, logged: Logged, size: int, shared: int) -> Usage:
        real = logged.usage
        if real.cached is None:
            return replace(real, prompt=size)
        previous = self._previous
        if previous and shared == len(previous.prompt) and real.cached >= previous.logged_tokens * _HIT:
            cached = previous.tokens - (previous.logged_tokens - real.cached)
        else:
            # Measured from the first request, which holds the fixed prompt and little that the log leaves out.
            first = self._first or logged
            beyond_first = self._reusable_tokens(pruned, shared) - first.tokens
            cached = min(real.cached, round(first.usage.prompt + beyond_first * logged.density))
        cached = min(max(cached, 0), size)
        if real.written is None:
            return replace(real, prompt=size, cached=cached)
        never_written = real.prompt - real.cached - real.written
        written = max(0, size - cached - never_written) if real.cached or real.written else 0
        long = None
        if real.written and real.written_long is not None:
            long = written * real.written_long // real.written
        return replace(real, prompt=size, cached=cached, written=written, written_long=long)

    def _reusable_tokens(self, pruned: Pruned, shared: int) -> int:
        """The system prompt and the tools are the same in all of a client's conversations, so they always count."""
        conversation = pruned.conversation
        cache = pruned.options.model.cache
        if cache and (cache.opt_in or cache.at_breakpoints):
            shared = max(self._stored, default=0)
        edits = pruned.rewrite.edits if pruned.rewrite else {}
        total = conversation.overhead
        for index in _kept(pruned)[: max(shared, conversation.head)]:
            total += _edited_size(conversation.tokens[index], edits.get(index))
        return total

    def _store(self, pruned: Pruned, length: int) -> None:
        kept = _kept(pruned)
        marked = [bisect_right(kept, index) for index in pruned.rewrite.breakpoints] if pruned.rewrite else []
        self._stored = sorted({*self._stored, *marked, length})


def _kept(pruned: Pruned) -> Sequence[int]:
    return pruned.rewrite.kept if pruned.rewrite else range(len(pruned.conversation))


def _prompt(pruned: Pruned) -> Prompt:
    keys = pruned.conversation.keys
    edits = pruned.rewrite.edits if pruned.rewrite else {}
    return [(keys[index], edits.get(index)) for index in _kept(pruned)]


def _shared_length(earlier: Prompt, later: Prompt) -> int:
    if later[: len(earlier)] == earlier:
        return len(earlier)
    differing = (index for index, (old, new) in enumerate(zip(earlier, later, strict=False)) if old != new)
    return next(differing, len(later))


def _edited_size(size: int, edit: Edit | None) -> int:
    if edit is None:
        return size
    if edit.content is not None:
        size = tokens.PER_MESSAGE + tokens.count(edit.content)
    return size + tokens.count(edit.before + edit.after)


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
