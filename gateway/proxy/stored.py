"""Responses that the provider stores. Calls about one name no model, so the model that made each is remembered."""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from urllib.parse import unquote

from gateway.apis import RESPONSES
from gateway.apis.responses import response_id
from gateway.conversation import digest
from gateway.proxy.calls import Batch, Response, Transport
from gateway.proxy.incoming import Incoming
from gateway.proxy.planner import Planned
from gateway.state.store import BufferedStore

# As long as OpenAI keeps a response.
TTL = 30 * 86_400

_FOLLOW_UP = re.compile(rf"{RESPONSES.path}/(?P<id>[^/]+)(?P<action>|/cancel|/input_items)")
_METHODS = {"": ("GET", "HEAD", "DELETE"), "/cancel": ("POST",), "/input_items": ("GET", "HEAD")}


@dataclass(frozen=True, slots=True)
class Remembering:
    """Notes a response's id before the client sees it, because it may cancel at once, through any worker."""

    inner: Transport
    store: BufferedStore
    client: str

    async def send(self, planned: Planned) -> Response:
        response = await self.inner.send(planned)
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
        model = planned.pruned.request.model
        self.store.put({_key(self.client, found): model.encode(errors="replace")}, TTL)
        await self.store.share()
        return True


def addressed(incoming: Incoming) -> str | None:
    """The id of the response that a call fetches, cancels or deletes."""
    found = _FOLLOW_UP.fullmatch(unquote(incoming.path))
    return found["id"] if found and incoming.method in _METHODS[found["action"]] else None


async def model_of(store: BufferedStore, client: str, response: str) -> str | None:
    [model] = await asyncio.to_thread(store.get, [_key(client, response)])
    return model.decode() if model else None


def _key(client: str, response: str) -> str:
    """Under the client's name, so that a route's own key never fetches one client's response for another."""
    return f"response1:{digest(client.encode(), response.encode(errors='replace')).hex()}"
