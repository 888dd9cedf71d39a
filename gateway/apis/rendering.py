"""What writing a request involves in every API: finding what is to differ in each message, and editing its content."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gateway import jsonio
from gateway.apis.base import Json, Mark, Request
from gateway.apis.caching import marks_of, new_marks
from gateway.apis.content import REPLACEABLE
from gateway.apis.thinking import treatment
from gateway.conversation import Edit, Rewrite

Content = str | list[Json]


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
    thinking = treatment(request, rewrite, model)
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
