"""The HTTP application: the access rules, and behind them the routes."""

from collections.abc import Callable
from functools import partial

from starlette.types import Receive, Scope, Send

from gateway.apis import RESPONSES, WIRES
from gateway.apis.base import Wire
from gateway.config.settings import Config
from gateway.errors import Unauthorised, WinnowError
from gateway.proxy import responses
from gateway.proxy.access import ANONYMOUS, KEY_HEADERS, Access
from gateway.proxy.endpoint import PREFIX, Endpoint, open_exchange, refuse, wire_at
from gateway.proxy.exchange import Exchange
from gateway.proxy.routes import error_response, other_routes
from gateway.proxy.services import Services, open_services

# Makes a browser ask for the key, and send it with the dashboard's own requests.
_ASK_FOR_KEY = {"www-authenticate": 'Basic realm="Winnow"'}


class Gateway:
    """An ASGI application. `address` is the one it listens on, and `workers` says that it is one of several workers."""

    def __init__(self, config: Config, address: str, workers: bool, ready: Callable[[], None]) -> None:
        self._config, self._workers, self._ready = config, workers, ready
        self._access, self._others = Access(config, address), other_routes()
        self._pruned = {PREFIX + wire.path: Endpoint(wire.name, partial(_prune, wire)) for wire in WIRES}
        self._pruned[PREFIX + RESPONSES.path] = Endpoint(RESPONSES.name, responses.create)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(scope, receive, send)
            return
        path, state, headers = scope["path"], scope["state"], _headers(scope)
        state["headers"], state["client"], api = headers, ANONYMOUS, path.startswith(f"{PREFIX}/")
        try:
            if api:
                state["client"] = self._access.client(headers)
            elif path != "/health":
                self._access.check_admin(headers)
        except WinnowError as error:
            if api:
                await refuse(open_exchange(wire_at(path.removeprefix(PREFIX)).name, scope, send), error)
            else:
                await error_response(error, _ASK_FOR_KEY if isinstance(error, Unauthorised) else {})(
                    scope, receive, send
                )
            return
        if scope["method"] == "POST" and (endpoint := self._pruned.get(path)):
            await endpoint(scope, receive, send)
        else:
            scope["headers"] = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]
            await self._others(scope, receive, send)

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        try:
            async with open_services(self._config, self._workers) as services:
                scope["state"]["services"] = self._others.state.services = services
                self._ready()
                await send({"type": "lifespan.startup.complete"})
                await receive()
        except WinnowError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
        else:
            await send({"type": "lifespan.shutdown.complete"})


def _headers(scope: Scope) -> dict[str, str]:
    """A repeated header is a list. Of a repeated key only the last counts, so that none goes on unchecked."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]},{value}" if name in headers and name not in KEY_HEADERS else value
    return headers


async def _prune(wire: Wire, services: Services, exchange: Exchange) -> None:
    await services.pipeline.handle(wire, exchange)
