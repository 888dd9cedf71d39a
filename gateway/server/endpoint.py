"""An API whose conversations are pruned, as a plain ASGI application: the framework's request objects cost time."""

import asyncio

from starlette.types import Receive, Scope, Send

from gateway.audit.facts import Facts
from gateway.conversation import digest
from gateway.exchange import Exchange
from gateway.server.services import Services
from gateway.wire.base import Wire


class Endpoint:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services: Services = scope["app"].state.services
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        key = headers.get("authorization", "").removeprefix("Bearer ") or headers.get("x-api-key", "")
        facts = Facts(self._wire.name, f"key-{digest(key.encode()).hex()[:12]}" if key else "anonymous")
        chunks, more = [], True
        while more:
            message = await receive()
            chunks.append(message.get("body", b""))
            more = message.get("more_body", False)
        query = f"?{scope['query_string'].decode('latin-1')}" if scope["query_string"] else ""
        exchange = Exchange(headers, query, b"".join(chunks), send, facts)
        handling = asyncio.ensure_future(services.pipeline.handle(self._wire, exchange))
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: handling.cancel())
        try:
            await asyncio.wait([handling])
        finally:
            leaving.cancel()
        if not handling.cancelled():
            handling.result()
