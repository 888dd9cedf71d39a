"""A call to an API, as a plain ASGI application: the framework's request objects cost time.

Whatever the handler does, the call gets one answer in its API's own shape and one audit line, and ends when its client
leaves.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

from starlette.types import Receive, Scope, Send

from gateway.apis import CHAT, WIRES
from gateway.apis.base import Wire
from gateway.errors import ContextOverflow, InvalidRequest, TooLarge, WinnowError, described
from gateway.proxy.body import ClientLeft, decompress, receive_body
from gateway.proxy.exchange import Exchange
from gateway.proxy.facts import Facts
from gateway.proxy.services import Services
from gateway.proxy.transports.base import JSON

logger = logging.getLogger("winnow")

PREFIX = "/v1"

Handler = Callable[[Services, Exchange], Awaitable[None]]


class Endpoint:
    def __init__(self, api: str, handle: Handler) -> None:
        self._api, self._handle = api, handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = open_exchange(self._api, scope, send)
        try:
            await _receive(exchange, receive)
            await self._while_client_stays(scope["state"]["services"], exchange, receive)
        except ClientLeft:
            pass
        except Exception as error:
            await refuse(exchange, error)
        finally:
            exchange.record()

    async def _while_client_stays(self, services: Services, exchange: Exchange, receive: Receive) -> None:
        task = cast("asyncio.Task[Any]", asyncio.current_task())

        async def watch() -> None:
            await receive()
            task.cancel()

        watcher = asyncio.create_task(watch())
        try:
            await self._handle(services, exchange)
        except asyncio.CancelledError:
            if not watcher.done() or task.uncancel():
                raise
        finally:
            watcher.cancel()


def wire_at(path: str) -> Wire:
    """The API whose shape of error a caller of this path understands."""
    return next((wire for wire in WIRES if path.startswith(wire.path)), CHAT)


def open_exchange(api: str, scope: Scope, send: Send) -> Exchange:
    state, query = scope["state"], scope["query_string"].decode("latin-1")
    path, facts = scope["raw_path"].decode("latin-1").removeprefix(PREFIX), Facts(api, state["client"])
    return Exchange(
        scope["method"], path, query and f"?{query}", state["headers"], send, state["services"].audit, facts
    )


async def refuse(exchange: Exchange, cause: Exception) -> None:
    wire, facts = wire_at(exchange.path), exchange.facts
    if isinstance(cause, TooLarge) and exchange.path == wire.path:
        # This is the error on which clients shorten their history.
        error: WinnowError = ContextOverflow(str(cause))
    elif isinstance(cause, WinnowError):
        error = cause
    elif isinstance(cause, RecursionError):
        error = InvalidRequest("Invalid request body: it is nested too deeply.")
    else:
        logger.error("Request %s met a fault in Winnow: %s", facts.request_id, described(cause))
        error = WinnowError(f"A fault in Winnow ended this request. Its log has the place, under {facts.request_id}.")
    facts.status, facts.error = error.status, error.code
    # An answer that has begun is left unfinished, and the server then breaks the connection.
    if not exchange.answering:
        await exchange.answer(error.status, [JSON], wire.error(error))


async def _receive(exchange: Exchange, receive: Receive) -> None:
    body = await receive_body(receive, int(exchange.headers.get("content-length", 0)))
    exchange.began = time.perf_counter()
    encoding = exchange.headers.pop("content-encoding", None)
    exchange.body = await asyncio.to_thread(decompress, body, encoding) if encoding else body
