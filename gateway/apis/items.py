"""The items of a Responses `input`, gathered into the messages that chat would have."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gateway import jsonio
from gateway.apis import attachments
from gateway.apis.base import Json, Mark, WireMessage
from gateway.apis.caching import ANTHROPIC, marked, marks_of
from gateway.apis.content import REMEMBERED, MessageBuilder, edited, parts, prose
from gateway.apis.fields import choice, decoded, expect, optional, read_object
from gateway.apis.openai import ROLES
from gateway.apis.rendering import Change
from gateway.conversation import Edit, Role, Span
from gateway.state.memory import Memo

# An item's kind is a letter, so that a regular expression can find the rounds. A message has its role's initial.
REASONING, CALL, HOSTED, OUTPUT, UNKNOWN, REFERENCE = "r", "c", "h", "t", "x", "@"
_ROLES: dict[str, Role] = {REASONING: "assistant", CALL: "assistant", HOSTED: "assistant", OUTPUT: "tool"}
# What the model said in one go, and the outputs of its calls. Plain replies in a row stay apart, as they would in chat.
_ROUND = re.compile("(?<![arch])a*[rch][arch]*t*")
_CALL_FIELDS = ("arguments", "input", "action", "actions", "operation", "code")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Item(WireMessage):
    """One item, or several in a row, in which case `source` has them all with commas between."""

    kind: str = ""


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
        items = tuple(self._items.fill(sources, lambda gaps: [_item(sources[i], f"input[{i}]") for i in gaps]))
        kinds = "".join([item.kind for item in items])
        spans = [found.span() for found in _ROUND.finditer(kinds)]
        rounds = self._gather(items, spans)
        if False in [each.closed for each in rounds]:
            spans = _widened(items, spans)
            rounds = self._gather(items, spans)
        messages: list[Item] = []
        done = 0
        for (start, stop), each in zip(spans, rounds, strict=True):
            messages += items[done:start]
            messages += each.messages
            done = stop
        return [*messages, *items[done:]], REFERENCE in kinds

    def _gather(self, items: tuple[Item, ...], spans: list[Span]) -> list[Round]:
        runs = [items[start:stop] for start, stop in spans]
        return self._rounds.fill(runs, lambda gaps: [_round(runs[i]) for i in gaps])


def changed(message: Item, change: Change) -> bytes:
    items = jsonio.loads(b"[%b]" % message.source)
    if edit := change.edit:
        # Reasoning needs the item after it, so where a reply is several messages the later ones stay, as stubs.
        for item in filter(_holder, items):
            item[_holder(item)] = edited(item.get(_holder(item)), edit, _text_type(item))
            edit = Edit(content="…")
    if change.mark:
        items[-1] |= _marking(items[-1], change.mark)
    return b",".join(jsonio.dumps(item) for item in items if not (change.strip_thinking and _kind(item) == REASONING))


def _holder(item: Json) -> str:
    """The field with the item's content, if it has content that can be edited."""
    if _kind(item) == OUTPUT:
        return "output" if str(item["type"]).startswith(("function", "custom", "local_shell", "apply_patch")) else ""
    return "" if _kind(item) else "content"


def _text_type(item: Json) -> str:
    return "output_text" if item.get("role") == "assistant" else "input_text"


def _marking(item: Json, mark: Mark) -> Json:
    """litellm reads Anthropic's mark from the item. OpenAI takes its own on input parts only."""
    if mark.field == ANTHROPIC:
        return {} if _kind(item) in (REASONING, UNKNOWN) else {mark.field: mark.value}
    if (holder := _holder(item)) and _text_type(item) == "input_text" and item.get(holder):
        return {holder: marked(parts(item[holder], "input_text"), mark)}
    return {}


def _instructions(source: bytes) -> Item:
    return (
        MessageBuilder()
        .read(decoded(jsonio.loads, source, "instructions"), "instructions")
        .build(Item, "system", source, editable=False)
    )


def _kind(item: Json) -> str:
    """Empty for a message. New tools keep coming, so calls and outputs are known by their form."""
    name = item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference")
    if name == "message":
        return ""
    if name.endswith("_output") or name == "mcp_approval_response":
        return OUTPUT
    if item.get("call_id") or name == "mcp_approval_request":
        return CALL
    return {"reasoning": REASONING, "item_reference": REFERENCE}.get(
        name, HOSTED if name.endswith("_call") else UNKNOWN
    )


def _item(source: bytes, param: str) -> Item:
    value, builder = read_object(source, param), MessageBuilder()
    name = optional(value.get("type"), str, f"{param}.type") or ""
    kind = _kind(value)
    call_id = str(value.get("call_id") or value.get("approval_request_id") or value.get("id") or "")
    builder.lasting = name == "tool_search_output"
    if holder := _holder(value):
        builder.read(value.get(holder), f"{param}.{holder}")
    elif kind == CALL:
        own = expect(value.get("name", name), str, f"{param}.name")
        builder.call(own, next((value[key] for key in _CALL_FIELDS if key in value), ""), call_id)
    elif name == "computer_call_output":
        builder.read_part(value.get("output"), f"{param}.output")
    elif name == "image_generation_call":
        builder.media.append(attachments.image(str(value.get("result"))))
    else:
        builder.unseen += prose(value)
    builder.marks += marks_of(value)
    # litellm gives Claude's thinking blocks, as JSON, for encrypted content.
    builder.signed = kind == REASONING and str(value.get("encrypted_content")).endswith("}]")
    role = _ROLES.get(kind, "system") if kind else choice(value.get("role"), ROLES, f"{param}.role")
    return builder.build(Item, role, source, kind=kind or role[0], call_id=call_id, editable=bool(holder))


def _round(items: Sequence[Item]) -> Round:
    """Whatever stands between a call and its output goes with them, except that instructions always stay."""
    kinds = "".join([item.kind for item in items])
    said = len(kinds) - len(kinds.lstrip("arch"))
    called, answered = ({item.call_id for item in items if item.kind == kind} for kind in (CALL, OUTPUT))
    closed = called <= answered and not kinds.endswith(REASONING)
    if REASONING + UNKNOWN in kinds:
        return Round([_joined([item], "system") for item in items], closed)
    rest = [
        item if item.kind in "tsx" else _joined([item], "system" if item.kind == "u" else "tool")
        for item in items[said:]
    ]
    return Round([_joined(items[:said], "assistant"), *rest], closed)


def _joined(items: Sequence[Item], role: Role) -> Item:
    builder = MessageBuilder(
        [item.content for item in items if item.content],
        [call for item in items for call in item.calls],
        [each for item in items for each in item.attachments],
        [item.unseen for item in items if item.unseen],
        [mark for item in items for mark in item.marks],
        any(item.signed for item in items),
        any(item.lasting for item in items),
    )
    return builder.build(
        Item, role, b",".join(item.source for item in items), editable=any(item.editable for item in items)
    )


def _widened(items: Sequence[Item], spans: list[Span]) -> list[Span]:
    """The rounds, each stretched to the last output of its calls and past reasoning to an unknown item after it."""
    answered = {item.call_id for item in items if item.kind == OUTPUT}
    stops, widened, done = dict(spans), [], 0
    for start, stop in spans:
        if start < done:
            continue
        waiting: set[str] = set()
        done = start
        while done < len(items) and (done < stop or waiting or items[done - 1].kind + items[done].kind == "rx"):
            item, stop = items[done], max(stop, stops.get(done, 0))
            if item.kind == CALL and item.call_id in answered:
                waiting.add(item.call_id)
            elif item.kind == OUTPUT:
                waiting.discard(item.call_id)
            done += 1
        widened.append((start, done))
    return widened
