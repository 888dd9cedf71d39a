"""Two ways in which a reply of the Responses API becomes history, and must not lose or gain text by pruning.

The provider stores a response, and a later call may go on from it by its id. So Winnow remembers which model made each,
and whether its prompt was pruned. And a compaction repeats the user's messages as they were forwarded, notes and all.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from gateway import jsonio
from gateway.apis import RESPONSES
from gateway.apis.base import Request
from gateway.apis.fields import encode_event, event_data, field, reply_data
from gateway.apis.responses import response_id
from gateway.conversation import digest
from gateway.errors import PrunedResponse
from gateway.policies.notes import without_notes
from gateway.proxy.admission import Incoming
from gateway.proxy.calls import Batch, Response, Transport
from gateway.proxy.planner import Planned
from gateway.state.store import BufferedStore

# As long as OpenAI keeps a response.
TTL = 30 * 86_400

# What is kept under a response's id: its model, and its session if its prompt was pruned.
_MODEL = "response1"
_PRUNED = "pruned1"
# Under a session: it has tried to go on from a pruned response.
_BY_ID = "continued1"

_FOLLOW_UP = re.compile(rf"{RESPONSES.path}/(?P<id>[^/]+)(?P<action>|/cancel|/input_items)")
_METHODS = {"": ("GET", "HEAD", "DELETE"), "/cancel": ("POST",), "/input_items": ("GET", "HEAD")}


@dataclass(frozen=True, slots=True)
class StoredResponses:
    """Those of one client, so that a route's own key never fetches one client's response for another."""

    store: BufferedStore
    client: str

    async def model_of(self, response: str) -> str | None:
        return await self._get(_MODEL, response)

    async def note(self, response: str, model: str, pruned_session: str | None) -> None:
        self._put(_MODEL, response, model)
        if pruned_session is not None:
            self._put(_PRUNED, response, pruned_session)
        await self.store.share()

    async def check_continuation(self, request: Request) -> None:
        """Refuses to go on from a pruned response, with the error on which clients send their history again."""
        previous = field(request.fields, "previous_response_id")
        session = await self._get(_PRUNED, previous) if isinstance(previous, str) else None
        if session is None:
            return
        self._put(_BY_ID, session, "yes")
        await self.store.share()
        raise PrunedResponse(
            "The previous response was made from a pruned history, so the provider lacks part of this conversation. "
            "Send the whole conversation in 'input' once more, and Winnow will keep it whole from then on, as far as "
            "the model's window and any budget allow.",
            "previous_response_id",
        )

    async def may_prune(self, session: str | None) -> bool:
        """Not while the store is failing, since nothing would then remember that it was done."""
        return not (session is None or await self._get(_BY_ID, session) or self.store.failing)

    async def _get(self, kind: str, name: str) -> str | None:
        keys = [self._key(kind, name)]
        [value] = self.store.get(keys) if self.store.local else await asyncio.to_thread(self.store.get, keys)
        return None if value is None else value.decode()

    def _put(self, kind: str, name: str, value: str) -> None:
        self.store.put({self._key(kind, name): value.encode(errors="replace")}, TTL)

    def _key(self, kind: str, name: str) -> str:
        return f"{kind}:{digest(self.client.encode(), name.encode(errors='replace')).hex()}"


@dataclass(frozen=True, slots=True)
class Remembering:
    """Notes a response's id before the client sees it, because it may cancel at once, through any worker."""

    inner: Transport
    responses: StoredResponses
    session: str | None
    shadow: bool

    async def send(self, planned: Planned) -> Response:
        response = await self.inner.send(planned)
        planned = response.planned or planned
        if response.stream is not None:
            return replace(response, stream=self._noting(response.stream, planned))
        await self._note(response.body, planned)
        return response

    async def _noting(self, stream: AsyncIterator[Batch], planned: Planned) -> AsyncIterator[Batch]:
        noted = False
        async for batch in stream:
            if not noted:
                noted = await self._note(b"".join(batch.events), planned)
            yield batch

    async def _note(self, reply: bytes, planned: Planned) -> bool:
        """False if this part of the reply holds no id."""
        found = response_id(reply)
        if found is None:
            return False
        pruned = planned.pruned
        lacks_text = pruned.request.stored and not self.shadow and pruned.plan.changes(pruned.conversation)
        await self.responses.note(found, pruned.request.model, (self.session or found) if lacks_text else None)
        return True


def addressed(incoming: Incoming) -> str | None:
    """The id of the response that a call fetches, cancels or deletes."""
    found = _FOLLOW_UP.fullmatch(unquote(incoming.path))
    return found["id"] if found and incoming.method in _METHODS[found["action"]] else None


@dataclass(frozen=True, slots=True)
class RemovingNotes:
    """Takes Winnow's notes out of a compaction's output."""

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
    return source if cleaned == data else encode_event(cleaned)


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
