"""/metrics and /dashboard.

The handlers are plain functions, so the framework runs them in threads, off the event loop. They import what reads the
log when first called, which keeps DuckDB out of the server's start.
"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway import jsonio
from gateway.audit.reading import find, log_files
from gateway.errors import WinnowError
from gateway.proxy.services import Services

router = APIRouter()

_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


@router.get("/metrics")
def metrics(request: Request) -> Response:
    return Response(_services(request).audit.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/dashboard")
def dashboard() -> Response:
    from gateway.audit.dashboard import page

    document, policy = page()
    return HTMLResponse(document, headers={**_PRIVATE, "content-security-policy": policy})


@router.get("/dashboard/data")
def dashboard_data(request: Request, hours: Annotated[int, Query(ge=0, le=100_000)] = 0) -> Response:
    """Of the last `hours`, or of the whole log."""
    from gateway.audit.dashboard import overview

    services = _services(request)
    try:
        return _json({**overview(services.audit.folder, hours), "output": services.config.audit.output})
    except WinnowError as error:
        return _json({"detail": str(error)}, 500)


@router.get("/dashboard/requests/{request_id}")
def dashboard_request(request: Request, request_id: str) -> Response:
    from gateway.audit.explanation import explanation

    try:
        record = find(log_files([_services(request).audit.folder]), request_id)
    except WinnowError as error:
        return _json({"detail": str(error)}, 500)
    return _json(explanation(record)) if record else _json({"detail": "There is no such request in the log."}, 404)


def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def _json(value: object, status: int = 200) -> Response:
    return Response(jsonio.dumps(value), status, _PRIVATE, "application/json")
