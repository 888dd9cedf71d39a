"""What writing a request involves in every API."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gateway import jsonio
from gateway.apis.base import Mark, Request
from gateway.apis.caching import new_marks
from gateway.apis.thinking import treatment
from gateway.conversation import Edit, Rewrite


@dataclass(frozen=True, slots=True)
class Change:
    """All that is to differ in one kept message."""

    edit: Edit | None
    mark: Mark | None
    strip_thinking: bool


# Given the kept messages and their changes, the fields that hold the conversation.
Writer = Callable[[Request, Sequence[int], Mapping[int, Change]], dict[str, bytes]]


def rendered(request: Request, rewrite: Rewrite | None, model: str, write: Writer, **more: bytes) -> bytes:
    thinking = treatment(request, rewrite, model)
    fields = {**thinking.fields, **more}
    if model != request.model:
        fields["model"] = jsonio.dumps(model)
    if rewrite or thinking.strip:
        rewrite = rewrite or Rewrite(range(len(request.messages)), {})
        edits, marks = rewrite.edits, new_marks(request, rewrite)
        signed = {index for index in rewrite.kept if request.messages[index].signed} if thinking.strip else set()
        changes = {i: Change(edits.get(i), marks.get(i), i in signed) for i in {*edits, *marks, *signed}}
        fields |= write(request, rewrite.kept, changes)
    return jsonio.join_object({**request.fields, **fields}) if fields else request.body
