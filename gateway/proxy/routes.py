"""The routes that prune nothing."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from starlette.exceptions import HTTPException

from gateway.apis import CHAT
from gateway.errors import InvalidRequest, WinnowError
from gateway.proxy import counting, monitoring, passthrough, responses
from gateway.proxy import listing as models


def other_routes() -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(WinnowError)
    async def refused(request: Request, error: WinnowError) -> Response:
        return error_response(error, {})

    @app.exception_handler(404)
    async def missing(request: Request, cause: HTTPException) -> Response:
        if "route" in request.scope:
            return await http_exception_handler(request, cause)
        error = InvalidRequest("There is nothing here. Winnow's base URL ends in /v1, and its report is at /dashboard.")
        error.status = 404
        return error_response(error, {})

    for router in (monitoring.router, models.router, counting.router, responses.router, passthrough.router):
        app.include_router(router)
    return app


def error_response(error: WinnowError, headers: Mapping[str, str]) -> Response:
    return Response(CHAT.error(error), error.status, headers, "application/json")
