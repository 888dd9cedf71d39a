"""The HTTP application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.routing import Route

from gateway.config.settings import Config
from gateway.server import models, monitoring, passthrough
from gateway.server.endpoint import Endpoint
from gateway.server.services import open_services
from gateway.wire.apis import WIRES


def create_app(config: Config) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with open_services(config) as app.state.services:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.router.routes += [Route(f"/v1{wire.path}", Endpoint(wire), methods=["POST"]) for wire in WIRES]

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    for router in (monitoring.router, models.router, passthrough.router):
        app.include_router(router)
    return app
