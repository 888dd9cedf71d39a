"""What writing a request involves in every API: editing messages, and keeping Claude's signed thinking valid."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gateway import jsonio
from gateway.apis.base import THINKING, Json, Mark, Request
from gateway.apis.caching import marks_of, new_marks
from gateway.apis.content import REPLACEABLE
from gateway.apis.fields import field
from gateway.conversation import Edit, Rewrite

THINKING_BETA = "thinking-binding-controls-2026-08-01"

_MISMATCH = b"bound to a different conversation"
_UNSUPPORTED = re.compile(rb"block_binding|thinking-binding-controls|adaptive")
# From its fifth generation Claude thinks, adaptively, without being asked. Earlier ones bind nothing.
_THINKS_UNASKED = re.compile(r"claude-(?!\d|\w+-4)", re.IGNORECASE)

Content = str | list[Json]


@dataclass(frozen=True, slots=True)
class ThinkingTreatment:
    """Newer Claude models refuse a signed thinking block once anything before it has changed, as after a cut.

    `drop_block` has the provider ignore such blocks. It needs no memory of earlier requests, and leaves the messages'
    bytes and an open tool round alone. Stripping every block is the last resort.
    """

    setting: Json | None = None
    """For the request's `thinking` field."""
    strip: bool = False

    @property
    def fields(self) -> dict[str, bytes]:
        return {"thinking": jsonio.dumps(self.setting)} if self.setting else {}


def thinking_treatment(request: Request, rewrite: Rewrite | None, model: str) -> ThinkingTreatment:
    if not _may_be_stale(request, rewrite):
        return ThinkingTreatment()
    setting = field(request.fields, "thinking")
    if setting is None and not (request.remedy or _THINKS_UNASKED.search(model)):
        return ThinkingTreatment()
    setting = setting or {"type": "adaptive"}
    can_drop = isinstance(setting, dict) and setting.get("type") in ("enabled", "adaptive")
    if request.remedy == "strip" or not can_drop:
        return ThinkingTreatment(strip=True)
    return ThinkingTreatment({**setting, "block_binding": {"prefix_mismatch_behavior": "drop_block"}})


def mend_thinking(request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
    """A request that goes whole can fail too, on thinking that was done while its conversation was cut."""
    if request.remedy == "strip" or not request.signed:
        return None
    if _MISMATCH not in refusal:
        cannot_drop = _may_be_stale(request, rewrite) and _UNSUPPORTED.search(refusal)
        return replace(request, remedy="strip") if cannot_drop else None
    client_asked_to_be_told = b'"error"' in bytes(request.fields.get("thinking", b""))
    if client_asked_to_be_told and not _may_be_stale(request, rewrite):
        return None
    tried_dropping = request.remedy or thinking_treatment(request, rewrite, request.model).setting
    return replace(request, remedy="strip" if tried_dropping else "drop_block")


def _may_be_stale(request: Request, rewrite: Rewrite | None) -> bool:
    """Whether Winnow may have changed what a signature covers. Cache marks are no part of that."""
    changed = rewrite is not None and not rewrite.marks_only
    return (changed or request.remedy is not None) and request.signed


def without_thinking(parts: list[Json]) -> list[Json]:
    return [part for part in parts if part["type"] not in THINKING]


@dataclass(frozen=True, slots=True)
class WireEdit(Edit):
    """An edit, with what a wire format adds to it."""

    mark: Mark | None = None
    strip_thinking: bool = False

    @property
    def changes_text(self) -> bool:
        return self.content is not None or bool(self.before or self.after)


# Given the kept messages and their edits, the fields that hold the conversation.
Writer = Callable[[Request, Sequence[int], Mapping[int, WireEdit]], dict[str, bytes]]


def rendered(request: Request, rewrite: Rewrite | None, model: str, write: Writer, **more: bytes) -> bytes:
    """`more` has further fields for the body."""
    thinking = thinking_treatment(request, rewrite, model)
    fields = {**thinking.fields, **more}
    if model != request.model:
        fields["model"] = jsonio.dumps(model)
    if rewrite or thinking.strip:
        rewrite = rewrite or Rewrite(range(len(request.messages)), {})
        fields |= write(request, rewrite.kept, _wire_edits(request, rewrite, thinking.strip))
    if not fields:
        return request.body
    return jsonio.join_object({**request.fields, **fields})


def _wire_edits(request: Request, rewrite: Rewrite, strip_thinking: bool) -> dict[int, WireEdit]:
    messages = request.messages
    edits = {index: edit for index, edit in rewrite.edits.items() if messages[index].editable}
    marks = new_marks(request, rewrite)
    signed = {index for index in rewrite.kept if messages[index].signed} if strip_thinking else set()
    wire_edits = {}
    for index in {*edits, *marks, *signed}:
        edit = edits.get(index) or Edit()
        wire_edits[index] = WireEdit(edit.before, edit.after, edit.content, marks.get(index), index in signed)
    return wire_edits


def parts(content: Any, text_type: str = "text") -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": text_type, "text": content}] if content else []


def edited(content: Any, edit: Edit, text_type: str = "text", is_result: bool = False) -> Content:
    """A string stays one where it can, since some chat templates take nothing else, and some tools' results too.

    Clients turn a string into a part to mark it, and back a turn later. Both spellings give the same prompt.
    """
    if edit.content is not None:
        content = _replaced(content, edit.content, text_type) if isinstance(content, list) else edit.content
    prefixed = _prefixed(content or "", edit.before, text_type)
    if not edit.after:
        return prefixed
    if is_result:
        return _suffixed(prefixed, edit.after, text_type)
    return [*parts(prefixed, text_type), *parts(edit.after, text_type)]


def _prefixed(content: Content, text: str, text_type: str) -> Content:
    if isinstance(content, str):
        return text + content
    first, *rest = content
    if first["type"] == text_type:
        return [{**first, "text": text + first["text"]}, *rest]
    return [*parts(text, text_type), *content]


def _suffixed(content: Content, text: str, text_type: str) -> Content:
    if isinstance(content, str):
        return f"{content}\n\n{text}" if content else text
    *rest, last = content
    if last["type"] == text_type:
        return [*rest, {**last, "text": _suffixed(last["text"], text, text_type)}]
    return [*content, *parts(text, text_type)]


def _replaced(content: list[Json], text: str, text_type: str) -> list[Json]:
    """The text takes the place of the first part that it stands for, and the mark of the last."""
    gone = [part for part in content if part["type"] in REPLACEABLE]
    marks = {mark.field: mark.value for part in gone for mark in marks_of(part)}
    replacement = [{**part, **marks} for part in parts(text, text_type)]
    place = content.index(gone[0]) if gone else len(content)
    rest = [part for part in content[place:] if part["type"] not in REPLACEABLE]
    return [*content[:place], *replacement, *rest]
