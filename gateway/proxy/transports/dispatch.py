"""Sends a call to whichever kind of upstream its route names."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from anyio.from_thread import start_blocking_portal

from gateway import jsonio
from gateway.config.routes import DEMO, Target, direct_url, is_translated
from gateway.config.settings import Config
from gateway.models.known import check_providers, known_model
from gateway.proxy.transports import demo, translated
from gateway.proxy.transports.base import Outbound, Reply, WholeReply
from gateway.proxy.transports.http import HttpUpstream
from gateway.proxy.transports.local import LocalServers
from gateway.proxy.transports.remote import Remote
from gateway.search.components import RemoteModels


class Upstreams:
    """Made inside the event loop that will use it."""

    def __init__(self, config: Config, preload: bool = True) -> None:
        check_providers(config)
        self.http = HttpUpstream()
        self.local = LocalServers(self.http)
        # A bare glob, like the shipped ones, may never be called. A route that someone has set up will be.
        for name, route in config.routes.items():
            is_set_up = route.holds_key or route.base_url or "*" not in name
            if preload and is_set_up and is_translated(route):
                translated.load()

    async def send(self, target: Target, call: Outbound) -> Reply:
        url = direct_url(target, call.path)
        if url:
            refusal = await self.local.refusal(target, url, call)
            return refusal or await self.http.send(target, url, call)
        if call.api == "/messages/count_tokens":
            return await asyncio.to_thread(_estimate, target, call)
        if target.provider == DEMO:
            return await demo.send(target, call)
        return await translated.send(target, call)

    async def close(self) -> None:
        await self.http.close()
        await translated.close()


def _estimate(target: Target, call: Outbound) -> Reply:
    """Few providers can count a prompt, and litellm's stand-in for that knows less of them than Winnow does."""
    size = demo.prompt_size(call.wire.parse(call.body)) * known_model(target).scale
    return WholeReply(jsonio.dumps({"input_tokens": round(size)}))


@contextmanager
def remote_models(config: Config) -> Iterator[RemoteModels]:
    """For a command that has no event loop."""

    @asynccontextmanager
    async def opened() -> AsyncIterator[RemoteModels]:
        upstreams = Upstreams(config, preload=False)
        try:
            yield Remote(config, upstreams.send, asyncio.get_running_loop())
        finally:
            await upstreams.close()

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(opened()) as remote:
        yield remote
