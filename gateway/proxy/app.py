"""The HTTP application. It gives each request under /v1 to a handler, and serves /health, /metrics and /dashboard.

The handlers of the last two are plain functions, so the framework runs them in threads, off the event loop. They import
what reads the log when first called, which keeps DuckDB out of the server's start.
"""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from gateway import jsonio
from gateway.apis import CHAT
from gateway.audit.record import find, log_files
from gateway.config.settings import Config
from gateway.errors import NotFound, Unauthorised, WinnowError
from gateway.proxy.admission import PREFIX, Incoming, read_headers
from gateway.proxy.handler import Handler
from gateway.proxy.reloading import Reload
from gateway.proxy.services import Services, open_services

# Makes a browser ask for the key, and send it with the dashboard's own requests.
_ASK_FOR_KEY = {"www-authenticate": 'Basic realm="Winnow"'}

if TYPE_CHECKING:
    from gateway.audit.queries import Criteria

router = APIRouter()

_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_NO_SUCH_REQUEST = "There is no such request in this gateway's log. It may have expired, or gone to another gateway."
_FILTERS = {"model", "policy", "client", "session", "status", "error"}


class Application:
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

    app.include_router(router)
    return app


def _error_response(error: WinnowError, headers: Mapping[str, str]) -> Response:
    return Response(CHAT.error(error), error.status, headers, "application/json")


class View(BaseModel):
    """What the reader of the dashboard has chosen, as its address has it."""

    hours: int = Field(0, ge=0, le=100_000)
    """0 is the whole log."""
    until: float | None = Field(None, ge=0, le=2**32)
    offset: int = Field(0, ge=-86_400, le=86_400)
    """Seconds by which the reader's time zone is ahead of UTC."""
    mode: Literal["live", "shadow"] | None = None
    model: str | None = None
    policy: str | None = None
    client: str | None = None
    session: str | None = None
    status: str | None = None
    error: str | None = None
    by: Literal["model", "policy", "client", "session"] = "model"
    order: Literal["busiest", "worst"] = "busiest"
    only: Literal["errors", "cancelled", "fallbacks", "unpriced", "asks", "rereads", "losing"] | None = None
    q: str = ""
    page: int = Field(1, ge=1, le=10**9)

    def criteria(self) -> "Criteria":
        from gateway.audit.queries import Criteria

        since = datetime.now(UTC) - timedelta(hours=self.hours) if self.hours else None
        until = datetime.fromtimestamp(self.until, UTC) if self.until else None
        return Criteria(self.mode, since, until, self.model_dump(include=_FILTERS, exclude_none=True))


@router.get("/metrics")
def metrics(request: Request) -> Response:
    return Response(_services(request).audit.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/dashboard")
def dashboard() -> Response:
    from gateway.audit.dashboard import page

    document, policy = page()
    return HTMLResponse(document, headers={**_PRIVATE, "content-security-policy": policy})


@router.get("/dashboard/data")
def dashboard_data(request: Request, view: Annotated[View, Query()]) -> Response:
    from gateway.audit.dashboard import dashboard_of

    services = _services(request)

    def overview() -> object:
        figures = dashboard_of(services.audit.folder)
        found = figures.overview(view.criteria(), view.by, view.order == "worst", view.offset)
        return {**found, "output": services.config.audit.output}

    return _answer(overview)


@router.get("/dashboard/requests")
def dashboard_requests(request: Request, view: Annotated[View, Query()]) -> Response:
    from gateway.audit.dashboard import dashboard_of

    figures = dashboard_of(_services(request).audit.folder)
    return _answer(lambda: figures.requests(view.criteria(), view.only, view.q, view.page))


@router.get("/dashboard/requests/{request_id}")
def dashboard_request(request: Request, request_id: str) -> Response:
    from gateway.audit.explanation import explanation

    def explained() -> object:
        record = find(log_files([_services(request).audit.folder]), request_id)
        return explanation(record) if record else None

    return _answer(explained)


def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def _answer(read: Callable[[], object]) -> Response:
    try:
        value = read()
    except WinnowError as error:
        return _json({"detail": str(error)}, 500)
    return _json({"detail": _NO_SUCH_REQUEST}, 404) if value is None else _json(value)


def _json(value: object, status: int = 200) -> Response:
    return Response(jsonio.dumps(value), status, _PRIVATE, "application/json")
