"""OpenAI's Responses. The items of its `input` are gathered into the messages that chat would have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from gateway import jsonio
from gateway.apis import attachments
from gateway.apis.base import ANTHROPIC, MARK_FIELDS, Json, Mark, Progress, Request, Wire, WireMessage
from gateway.apis.caching import marked, marks_of
from gateway.apis.chat import ROLES, error_details, read_usage
from gateway.apis.content import REMEMBERED, MessageBuilder, prose
from gateway.apis.fields import (
    choice,
    decoded,
    encode_event,
    event_data,
    expect,
    field,
    history,
    optional,
    output_limit,
    read_body,
    read_object,
    reply_data,
)
from gateway.apis.parsing import read_request, spelled_tools
from gateway.apis.rendering import (
    WireEdit,
    edited,
    mend_thinking,
    parts,
    rendered,
)
from gateway.conversation import Edit, MarkField, Rewrite, Role, Span
from gateway.errors import WinnowError
from gateway.models.model import Usage
from gateway.state.memory import Memo

# An item's kind is a letter, so that a regular expression can find the rounds. A message has its role's initial.
REASONING = "r"
CALL = "c"
HOSTED = "h"
OUTPUT = "t"
UNKNOWN = "x"
REFERENCE = "@"

_KINDS = {
    "reasoning": REASONING,
    "item_reference": REFERENCE,
    "mcp_approval_request": CALL,
    "mcp_approval_response": OUTPUT,
}
_ROLES: dict[str, Role] = {REASONING: "assistant", CALL: "assistant", HOSTED: "assistant", OUTPUT: "tool"}
# What the model said in one go, and the outputs of its calls. Plain replies in a row stay apart, as they would in chat.
_ROUND = re.compile("(?<![arch])a*[rch][arch]*t*")
_CALL_FIELDS = ("arguments", "input", "action", "actions", "operation", "code")
# Outputs whose text can be edited: as a string or parts, as a string alone, and as each command's two streams.
_PART_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_STRING_OUTPUTS = ("local_shell_call_output", "apply_patch_call_output")
_SHELL_OUTPUT = "shell_call_output"

_ENDINGS = ("response.completed", "response.incomplete")
_FAILURES = ("response.failed", "error")
# Pruning speaks of messages, whatever the API.
_PARAMS: dict[str | None, str] = {"messages": "input"}
_NOTABLE = re.compile(rb'"(?:response\.(?:completed|incomplete|failed)|error)"')
_BLANK_LINE = re.compile(rb"\n\r?\n")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Item(WireMessage):
    """One item, or several in a row, in which case `source` has them all with commas between."""

    kind: str = ""
    type: str = ""
    """As the API names it."""


@dataclass(frozen=True, slots=True)
class Round:
    messages: Sequence[Item]
    closed: bool
    """Each of its calls has its output in it, and its reasoning what followed."""


class ItemReader:
    def __init__(self) -> None:
        self._items: Memo[bytes, Item] = Memo(REMEMBERED, lambda item: 2 * len(item.source))
        self._instructions: Memo[bytes, Item] = Memo(REMEMBERED, lambda item: 2 * len(item.source))
        self._rounds: Memo[tuple[Item, ...], Round] = Memo(
            REMEMBERED, lambda each: 4 * sum(len(message.source) for message in each.messages)
        )

    def instructions(self, sources: Sequence[bytes]) -> list[Item]:
        return self._instructions.fill(sources, lambda _: list(map(_instructions, sources)))

    def read(self, sources: Sequence[bytes]) -> tuple[list[Item], bool]:
        """The messages, and whether any item is only a reference to one that the provider holds."""
        items = tuple(self._items.fill(sources, lambda gaps: (_item(sources[i], f"input[{i}]") for i in gaps)))
        kinds = "".join([item.kind for item in items])
        spans = [found.span() for found in _ROUND.finditer(kinds)]
        rounds = self._gather(items, spans)
        if not all(each.closed for each in rounds):
            spans = _widened(items, spans)
            rounds = self._gather(items, spans)
        messages: list[Item] = []
        done = 0
        for (start, stop), each in zip(spans, rounds, strict=True):
            if done < start:
                messages += _outside_rounds(items[done:start], kinds[done:start])
            messages += each.messages
            done = stop
        messages += _outside_rounds(items[done:], kinds[done:])
        return messages, REFERENCE in kinds

    def _gather(self, items: tuple[Item, ...], spans: list[Span]) -> list[Round]:
        runs = [items[start:stop] for start, stop in spans]
        return self._rounds.fill(runs, lambda gaps: (_round(runs[i]) for i in gaps))


def edited_items(message: Item, edit: WireEdit) -> bytes:
    items = jsonio.loads(b"[%b]" % message.source)
    if edit.changes_text:
        holders = [item for item in items if _holder(item)]
        for item in holders:
            _edit(item, _part_of(edit, is_first=item is holders[0], is_last=item is holders[-1]))
    if edit.mark:
        _mark(items[-1], edit.mark)
    if edit.strip_thinking:
        items = [item for item in items if _kind(item) != REASONING]
    return b",".join(map(jsonio.dumps, items))


def _part_of(edit: Edit, is_first: bool, is_last: bool) -> Edit:
    """For one of a reply's messages. Reasoning needs the item after it, so a replaced one stays, if nearly empty."""
    after = edit.after if is_last else ""
    if is_first:
        return Edit(edit.before, after, edit.content)
    return Edit(after=after, content=None if edit.content is None else "…")


def _edit(item: Json, edit: Edit) -> None:
    if item.get("type") != _SHELL_OUTPUT:
        holder = _holder(item)
        item[holder] = edited(item.get(holder), edit, _text_type(item), is_result=holder == "output")
        return
    commands = item["output"]
    for command in commands:
        own = _part_of(edit, is_first=command is commands[0], is_last=command is commands[-1])
        command["stdout"] = edited(str(command.get("stdout") or ""), own, is_result=True)
        if edit.content is not None:
            command["stderr"] = ""


def _holder(item: Json) -> str:
    """The field with the item's content, if it has content that can be edited."""
    name = item.get("type")
    if name == _SHELL_OUTPUT:
        commands = item.get("output")
        is_readable = isinstance(commands, list) and commands and all(isinstance(each, dict) for each in commands)
        return "output" if is_readable else ""
    if name in _PART_OUTPUTS or name in _STRING_OUTPUTS:
        return "output"
    return "" if _kind(item) else "content"


def _text_type(item: Json) -> str:
    return "output_text" if item.get("role") == "assistant" else "input_text"


def _markable(item: Json, kind: str) -> tuple[MarkField, ...]:
    """litellm reads Anthropic's mark from the item. OpenAI takes its own on input parts only."""
    if kind in (REASONING, UNKNOWN):
        return ()
    is_input = item.get("type") in _PART_OUTPUTS if kind else item.get("role") != "assistant"
    return MARK_FIELDS if is_input and item.get(_holder(item)) else (ANTHROPIC,)


def _mark(item: Json, mark: Mark) -> None:
    if mark.field == ANTHROPIC:
        item[mark.field] = mark.value
        return
    holder = _holder(item)
    item[holder] = marked(parts(item[holder], "input_text"), mark) or item[holder]


def _instructions(source: bytes) -> Item:
    builder = MessageBuilder().read(decoded(jsonio.loads, source, "instructions"), "instructions")
    return builder.build(Item, "system", source, editable=False, markable=())


def _kind(item: Json) -> str:
    """Empty for a message. New tools keep coming, so calls and outputs are known by their form."""
    name = item.get("type")
    if not name:
        return REFERENCE if "id" in item and "role" not in item else ""
    if name == "message":
        return ""
    if name in _KINDS:
        return _KINDS[name]
    if name.endswith("_output"):
        return OUTPUT
    if item.get("call_id"):
        return CALL
    return HOSTED if name.endswith("_call") else UNKNOWN


def _item(source: bytes, param: str) -> Item:
    value = read_object(source, param)
    name = optional(value.get("type"), str, f"{param}.type") or ""
    kind = _kind(value)
    role = _ROLES.get(kind, "system") if kind else choice(value.get("role"), ROLES, f"{param}.role")
    call_id = str(value.get("call_id") or value.get("approval_request_id") or value.get("id") or "")

    builder = MessageBuilder()
    if kind == CALL:
        tool = expect(value.get("name", name), str, f"{param}.name")
        arguments = next((value[field] for field in _CALL_FIELDS if field in value), "")
        builder.call(tool, arguments, call_id)
    else:
        _read_content(builder, value, name, param)
    builder.marks += marks_of(value)
    # litellm gives Claude's thinking blocks, as JSON, for encrypted content.
    builder.signed = kind == REASONING and str(value.get("encrypted_content")).endswith("}]")
    return builder.build(
        Item,
        role,
        source,
        kind=kind or role[0],
        type=name,
        call_id=call_id,
        editable=bool(_holder(value)),
        markable=_markable(value, kind),
    )


def _read_content(builder: MessageBuilder, item: Json, name: str, param: str) -> None:
    holder = _holder(item)
    if holder and name == _SHELL_OUTPUT:
        builder.texts += prose([[command.get("stdout"), command.get("stderr")] for command in item["output"]])
    elif holder:
        builder.read(item.get(holder), f"{param}.{holder}")
    elif name == "computer_call_output":
        builder.read_part(item.get("output"), f"{param}.output")
    elif name == "image_generation_call":
        builder.media.append(attachments.image(str(item.get("result"))))
    elif isinstance(item.get("tools"), list):
        builder.lasting = name == "tool_search_output" and bool(item["tools"])
        builder.unseen.append(spelled_tools(item["tools"], loaded=builder.lasting))
    else:
        builder.unseen += prose(item)


def _round(items: Sequence[Item]) -> Round:
    """Whatever stands between a call and its output goes with them, except that instructions always stay."""
    kinds = "".join([item.kind for item in items])
    called = {item.call_id for item in items if item.kind == CALL}
    answered = {item.call_id for item in items if item.kind == OUTPUT}
    closed = called <= answered and not kinds.endswith(REASONING)
    if REASONING + UNKNOWN in kinds:
        return Round([_joined([item], "system") for item in items], closed)

    said = len(kinds) - len(kinds.lstrip("arch"))
    messages = [_joined(items[:said], "assistant")]
    for item in items[said:]:
        if item.kind == OUTPUT and item.call_id not in called:
            messages.append(_late(item))
        elif item.kind in (OUTPUT, UNKNOWN, "s"):
            messages.append(item)
        else:
            messages.append(_joined([item], "system" if item.kind == "u" else "tool"))
    return Round(messages, closed)


def _outside_rounds(items: Sequence[Item], kinds: str) -> Sequence[Item]:
    if OUTPUT not in kinds:
        return items
    return [_late(item) if item.kind == OUTPUT else item for item in items]


def _late(output: Item) -> Item:
    """A further output for a call of an earlier round, which must therefore have been running still."""
    return replace(output, running=True)


def _joined(items: Sequence[Item], role: Role) -> Item:
    builder = MessageBuilder(
        texts=[item.content for item in items if item.content],
        calls=[call for item in items for call in item.calls],
        media=[each for item in items for each in item.attachments],
        unseen=[item.unseen for item in items if item.unseen],
        marks=[mark for item in items for mark in item.marks],
        signed=any(item.signed for item in items),
        lasting=any(item.lasting for item in items),
    )
    source = b",".join(item.source for item in items)
    # The model's own words that merely stand among the outputs are no result, to be shortened as one.
    editable = role != "tool" and any(item.editable for item in items)
    return builder.build(Item, role, source, type=items[-1].type, editable=editable, markable=items[-1].markable)


def _widened(items: Sequence[Item], spans: list[Span]) -> list[Span]:
    """The rounds, each stretched to the last output of its calls and past reasoning to an unknown item after it."""
    answered = {item.call_id for item in items if item.kind == OUTPUT}
    stops = dict(spans)
    widened = []
    place = 0
    for start, stop in spans:
        if start < place:
            continue
        waiting: set[str] = set()
        place = start
        while place < len(items):
            item = items[place]
            follows_reasoning = item.kind == UNKNOWN and items[place - 1].kind == REASONING
            if place >= stop and not waiting and not follows_reasoning:
                break
            stop = max(stop, stops.get(place, 0))
            if item.kind == CALL and item.call_id in answered:
                waiting.add(item.call_id)
            elif item.kind == OUTPUT:
                waiting.discard(item.call_id)
            place += 1
        widened.append((start, place))
    return widened


class Responses(Wire):
    name = "responses"
    path = "/responses"

    def __init__(self) -> None:
        self._reader = ItemReader()

    def parse(self, body: bytes) -> Request:
        fields, model = read_body(body)
        upstream = bool(field(fields, "previous_response_id") or field(fields, "conversation"))
        listed, references = self._reader.read(_input(fields))
        messages = [*self._reader.instructions(_instructions_source(fields)), *listed]
        # With no input at all, it comes from a prompt that the provider stores.
        upstream = upstream or references or not listed
        output = output_limit(fields, "max_output_tokens")
        compacts = bool(listed) and listed[-1].type == "compaction_trigger"
        stored = field(fields, "store") is not False and not compacts
        return read_request(
            body, fields, model, messages, output, ["text"], history_upstream=upstream, stored=stored, compacts=compacts
        )

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        return rendered(request, rewrite, model, _write)

    def mend(self, request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
        return mend_thinking(request, rewrite, refusal)

    def usage(self, reply: bytes) -> Usage | None:
        return read_usage(reply_data(reply), "input_tokens")

    def follow(self, event: bytes, progress: Progress) -> bool:
        if progress.started and not _NOTABLE.search(event):
            return False
        data = event_data(event)
        kind = str(data.get("type"))
        progress.started |= kind.endswith((".delta", ".output_item.done"))
        progress.ended |= kind in _ENDINGS
        progress.failed |= kind in _FAILURES or bool(data.get("error"))
        response = data.get("response")
        if isinstance(response, dict):
            progress.usage = read_usage(response, "input_tokens") or progress.usage
        return False

    def error(self, error: WinnowError) -> bytes:
        return jsonio.dumps({"error": {**error_details(error), "param": _PARAMS.get(error.param, error.param)}})

    def error_event(self, error: WinnowError) -> bytes:
        """The API's own error event is flat, but the SDK raises only for one with an `error` object."""
        details = error_details(error)
        return encode_event({**details, "type": "error", "error": details})


def response_id(reply: bytes) -> str | None:
    """From a whole reply, or from some whole events of a stream."""
    whole = [reply_data(reply)] if reply.lstrip().startswith(b"{") else []
    responses = whole or (event_data(event).get("response") for event in _BLANK_LINE.split(reply))
    ids = (response.get("id") for response in responses if isinstance(response, dict))
    return next((each for each in ids if isinstance(each, str)), None)


def _input(fields: jsonio.Fields) -> list[bytes]:
    opening = memoryview(fields.get("input", b"null"))[:4].tobytes()
    if opening.startswith(b'"'):
        return [b'{"role":"user","content":%b}' % bytes(fields["input"])]
    return [] if opening == b"null" else history(fields, "input", may_be_empty=True)


def _instructions_source(fields: jsonio.Fields) -> list[bytes]:
    source = bytes(fields.get("instructions", b"null"))
    return [] if source in (b"null", b'""') else [source]


def _write(request: Request, kept: Sequence[int], edits: Mapping[int, WireEdit]) -> dict[str, bytes]:
    items = cast("Sequence[Item]", request.messages)
    listed = kept[1:] if _instructions_source(request.fields) else kept
    sources = [edited_items(items[i], edits[i]) if i in edits else items[i].source for i in listed]
    return {"input": jsonio.join_array(filter(None, sources))}
