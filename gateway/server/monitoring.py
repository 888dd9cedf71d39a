"""/metrics and /dashboard. The handlers are plain functions, so the framework runs them off the event loop."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.server.services import Services

router = APIRouter()


@router.get("/metrics")
def metrics(request: Request) -> Response:
    services: Services = request.app.state.services
    return Response(services.audit.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
