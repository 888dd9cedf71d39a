"""Calls under /v1 that hold no conversation to prune. They go to the route of the model that they name."""

from urllib.parse import unquote

from fastapi import APIRouter
from starlette.routing import Route

from gateway.apis.naming import named_model
from gateway.config.routes import Target
from gateway.config.settings import MAX_MODEL_NAME, Config
from gateway.errors import InvalidRequest, UnknownModel
from gateway.proxy.endpoint import PREFIX, Endpoint
from gateway.proxy.exchange import Exchange
from gateway.proxy.relay import relay_raw
from gateway.proxy.services import Services
from gateway.proxy.transports.base import Outbound

API = "passthrough"
ROUTE_HEADER = "x-winnow-model"


async def forward(services: Services, exchange: Exchange) -> None:
    body, content_type = exchange.body, exchange.headers.get("content-type", "")
    # Only a POST runs a model. Otherwise naming one would open all of the account behind its route.
    named = named_model(content_type, body) if exchange.method == "POST" else None
    if named:
        exchange.facts.model = named.model[:MAX_MODEL_NAME]
        target = services.config.target(named.model)
        body = body if target.model == named.model else named.renamed(target.model)
    else:
        target = unnamed_target(services.config, exchange, "This call names no model")
    await send_on(services, exchange, target, body)


def unnamed_target(config: Config, exchange: Exchange, problem: str) -> Target:
    """The route that the client's header names, or the only upstream there is. A host is never guessed."""
    hosts = {(route.base_url, route.provider, route.api_key_env) for route in config.routes.values()}
    name = exchange.headers.get(ROUTE_HEADER) or (next(iter(config.routes)) if len(hosts) == 1 else None)
    if name is None:
        raise UnknownModel(
            f"{problem}, so Winnow cannot tell which upstream it is for. "
            f"Name any model of that upstream in the header {ROUTE_HEADER}.",
            "model",
        )
    if (target := config.target(name)).holds_key:
        # Files and stored responses belong to an account, which here is shared by all of the gateway's clients.
        raise UnknownModel(f"{problem}, and Winnow lends its own keys only to calls that run a model.", "model")
    return target


async def send_on(services: Services, exchange: Exchange, target: Target, body: bytes) -> None:
    if {".", ".."} & {segment.partition(";")[0] for segment in unquote(exchange.path).replace("\\", "/").split("/")}:
        raise InvalidRequest(f"Invalid path: it must stay below {PREFIX}.")
    exchange.facts.routed = exchange.facts.model is not None
    exchange.facts.overhead_ms = exchange.elapsed_ms()
    call = Outbound(exchange.path + exchange.query, exchange.headers, body, exchange.method)
    reply = await services.upstreams.send(target, call)
    try:
        exchange.facts.stream = reply.streamed
        await relay_raw(exchange, reply)
    finally:
        reply.close()


_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]
router = APIRouter(routes=[Route(PREFIX + "/{path:path}", Endpoint(API, forward), methods=_METHODS)])
