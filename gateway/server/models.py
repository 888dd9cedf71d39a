"""GET /v1/models."""

from fastapi import APIRouter, Request, Response

from gateway import jsonio
from gateway.config.routes import Route
from gateway.server.services import Services
from gateway.upstream.hosts import provider_of
from gateway.upstream.keys import callers_key
from gateway.upstream.listing import list_models

router = APIRouter()


@router.get("/v1/models")
async def models(request: Request) -> Response:
    services: Services = request.app.state.services
    routes = await list_models(services.upstreams.http, services.config.routes, callers_key(request.headers))
    return _json({"object": "list", "data": [_model(*item) for item in routes.items()], "has_more": False})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    services: Services = request.app.state.services
    return _json(_model(name, services.config.target(name)))


def _model(name: str, route: Route) -> dict[str, object]:
    """OpenAI's fields, then Anthropic's: both APIs list their models at this path."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": provider_of(route) or "upstream"}
    return {**openai, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}


def _json(value: object) -> Response:
    return Response(jsonio.dumps(value), media_type="application/json")
