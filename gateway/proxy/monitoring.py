"""/metrics and /dashboard.

The handlers are plain functions, so the framework runs them in threads, off the event loop. They import what reads the
log when first called, which keeps DuckDB out of the server's start.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from gateway import jsonio
from gateway.audit.reading import find, log_files
from gateway.errors import WinnowError
from gateway.proxy.services import Services

if TYPE_CHECKING:
    from gateway.audit.queries import Selection

router = APIRouter()

_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_NO_SUCH_REQUEST = "There is no such request in this gateway's log. It may have expired, or gone to another gateway."
_FILTERS = {"model", "policy", "client", "session", "status", "error"}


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

    def selection(self) -> "Selection":
        from gateway.audit.queries import Selection

        since = datetime.now(UTC) - timedelta(hours=self.hours) if self.hours else None
        until = datetime.fromtimestamp(self.until, UTC) if self.until else None
        return Selection(self.mode, since, until, self.model_dump(include=_FILTERS, exclude_none=True))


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
        found = figures.overview(view.selection(), view.by, view.order == "worst", view.offset)
        return {**found, "output": services.config.audit.output}

    return _answer(overview)


@router.get("/dashboard/requests")
def dashboard_requests(request: Request, view: Annotated[View, Query()]) -> Response:
    from gateway.audit.dashboard import dashboard_of

    figures = dashboard_of(_services(request).audit.folder)
    return _answer(lambda: figures.requests(view.selection(), view.only, view.q, view.page))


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
