"""A compaction's output becomes the client's history, and repeats its user's messages as they were forwarded."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

from gateway import jsonio
from gateway.apis.fields import event_data, reply_data
from gateway.policies.notes import without_notes
from gateway.proxy.calls import Batch, Response, Transport
from gateway.proxy.planner import Planned
from gateway.proxy.transports.base import event


@dataclass(frozen=True, slots=True)
class RemovingNotes:
    """Takes Winnow's notes out of a reply of the Responses API."""

    inner: Transport

    async def send(self, planned: Planned) -> Response:
        response = await self.inner.send(planned)
        if response.planned is None or not response.planned.pruned.plan.notes:
            return response
        if response.stream is not None:
            return replace(response, stream=_cleaned_stream(response.stream))
        data = reply_data(response.body)
        cleaned = _cleaned(data)
        return response if cleaned == data else replace(response, body=jsonio.dumps(cleaned))


async def _cleaned_stream(stream: AsyncIterator[Batch]) -> AsyncIterator[Batch]:
    async for batch in stream:
        yield replace(batch, events=[_cleaned_event(each) for each in batch.events])


def _cleaned_event(source: bytes) -> bytes:
    data = event_data(source)
    cleaned = _cleaned(data)
    return source if cleaned == data else event(cleaned)


def _cleaned(value: Any) -> Any:
    match value:
        case str():
            return without_notes(value)
        case list():
            return [_cleaned(item) for item in value if not _is_only_a_note(item)]
        case dict():
            return {name: _cleaned(item) for name, item in value.items()}
    return value


def _is_only_a_note(part: object) -> bool:
    match part:
        case {"text": str(text)}:
            return bool(text) and not without_notes(text)
    return False
