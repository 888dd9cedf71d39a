"""The HTTP application. It gives each request under /v1 to a handler, and serves the gateway's own pages."""

from collections.abc import Callable, Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from gateway.apis import CHAT
from gateway.config.settings import Config
from gateway.errors import NotFound, Unauthorised, WinnowError
from gateway.proxy import monitoring
from gateway.proxy.handler import Handler
from gateway.proxy.incoming import PREFIX, Incoming, read_headers
from gateway.proxy.reloading import Reload
from gateway.proxy.services import Services, open_services

# Makes a browser ask for the key, and send it with the dashboard's own requests.
_ASK_FOR_KEY = {"www-authenticate": 'Basic realm="Winnow"'}


class Gateway:
    """An ASGI application. `address` is the one it listens on, and `workers` says that it is one of several workers."""

    services: Services

    def __init__(self, config: Config, address: str, workers: bool, ready: Callable[[Reload], None]) -> None:
        self._opening = open_services(config, address, workers)
        self._ready = ready
        self._pages = _pages()
        self._cross_origin = CORSMiddleware(
            self._handle,
            allow_origins=["*"],
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["raw_path"].startswith(f"{PREFIX}/".encode()):
            await self._api(scope, receive, send)
        else:
            await self._page(scope, receive, send)

    async def _api(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A page can do nothing without a gateway key, so with keys set any origin may try. A preflight carries none.
        if self.services.config.client_keys and any(name == b"origin" for name, _ in scope["headers"]):
            await self._cross_origin(scope, receive, send)
        else:
            await self._handle(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Handler(self.services, Incoming.of(scope), receive, send).run()

    async def _page(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] != "/health":
                self.services.access.check_admin(read_headers(scope))
        except WinnowError as error:
            refusal = _error_response(error, _ASK_FOR_KEY if isinstance(error, Unauthorised) else {})
            await refusal(scope, receive, send)
        else:
            await self._pages(scope, receive, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            async with self._opening as self.services:
                self._pages.state.services = self.services
                self._ready(self.services.reload)
                await send({"type": "lifespan.startup.complete"})
                await receive()
        except WinnowError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
        else:
            await send({"type": "lifespan.shutdown.complete"})


def _pages() -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(WinnowError)
    async def refused(request: Request, error: WinnowError) -> Response:
        return _error_response(error, {})

    @app.exception_handler(404)
    async def missing(request: Request, cause: HTTPException) -> Response:
        if "route" in request.scope:
            return await http_exception_handler(request, cause)
        error = NotFound("There is nothing here. Winnow's base URL ends in /v1, and its report is at /dashboard.")
        return _error_response(error, {})

    app.include_router(monitoring.router)
    return app


def _error_response(error: WinnowError, headers: Mapping[str, str]) -> Response:
    return Response(CHAT.error(error), error.status, headers, "application/json")
