"""Token counts. They are of the request as it would be forwarded, since that is what would be billed."""

from functools import partial

from fastapi import APIRouter
from starlette.routing import Route

from gateway.apis import MESSAGES, RESPONSES
from gateway.apis.base import Wire
from gateway.errors import ContextOverflow
from gateway.proxy import passthrough
from gateway.proxy.endpoint import PREFIX, Endpoint
from gateway.proxy.exchange import Exchange
from gateway.proxy.services import Services


async def count(wire: Wire, services: Services, exchange: Exchange) -> None:
    try:
        target, _, call = await services.pipeline.prepare(wire, exchange)
    except ContextOverflow:
        # A client may be counting to learn by how much its request is too long.
        await passthrough.forward(services, exchange)
        return
    # Nothing is billed, so the audit must show nothing as saved.
    exchange.facts.conversation = exchange.facts.plan = None
    exchange.headers = dict(call.headers)
    await passthrough.send_on(services, exchange, target, call.body)


router = APIRouter(
    routes=[
        Route(f"{PREFIX}{wire.path}/{name}", Endpoint("count", partial(count, wire)), methods=["POST"])
        for wire, name in ((MESSAGES, "count_tokens"), (RESPONSES, "input_tokens"))
    ]
)
