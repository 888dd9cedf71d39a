"""Stored responses. Calls about one name no model, so the model that made each is remembered."""

import asyncio
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter
from starlette.routing import Route

from gateway.apis import RESPONSES
from gateway.apis.responses import response_id
from gateway.conversation import digest
from gateway.proxy import passthrough
from gateway.proxy.endpoint import PREFIX, Endpoint
from gateway.proxy.exchange import Exchange
from gateway.proxy.services import Services

# As long as OpenAI keeps a response.
TTL = 30 * 86_400


async def create(services: Services, exchange: Exchange) -> None:
    """The id is noted before the client sees it, because it may cancel at once, through any worker."""
    send = exchange.send

    async def noting(message: dict[str, Any]) -> None:
        if (found := response_id(message.get("body", b""))) and (model := exchange.facts.model):
            exchange.send = send
            services.store.put({_key(exchange, found): model.encode(errors="replace")}, TTL)
            await services.store.share()
        await send(message)

    exchange.send = noting
    await services.pipeline.handle(RESPONSES, exchange)


async def follow_up(services: Services, exchange: Exchange) -> None:
    key = _key(exchange, unquote(exchange.path).split("/")[2])
    [model] = await asyncio.to_thread(services.store.get, [key])
    if model:
        exchange.facts.model = model.decode()
        target = services.config.target(exchange.facts.model)
    else:
        target = passthrough.unnamed_target(services.config, exchange, "Winnow has no record of this response for you")
    await passthrough.send_on(services, exchange, target, exchange.body)


def _key(exchange: Exchange, response: str) -> str:
    """Under the client's name, so that a route's own key never fetches one client's response for another."""
    return f"response1:{digest(exchange.facts.client.encode(), response.encode(errors='replace')).hex()}"


router = APIRouter(
    routes=[
        Route(f"{PREFIX}{RESPONSES.path}/{{id}}{action}", Endpoint(passthrough.API, follow_up), methods=methods)
        for action, methods in (("", ["GET", "DELETE"]), ("/cancel", ["POST"]), ("/input_items", ["GET"]))
    ]
)
