"""Sends a call to whichever kind of upstream its route names."""

from gateway.config.routes import DEMO, Target
from gateway.config.settings import Config
from gateway.text.interfaces import RemoteModels
from gateway.upstream import demo
from gateway.upstream.base import Outbound, Reply
from gateway.upstream.http import HttpUpstream


class Upstreams:
    """Made inside the event loop that will use it."""

    def __init__(self, config: Config) -> None:
        self._http = HttpUpstream()
        self.remote: RemoteModels | None = None

    async def send(self, target: Target, call: Outbound) -> Reply:
        if target.provider == DEMO:
            return await demo.send(target, call)
        return await self._http.send(target, call)

    async def close(self) -> None:
        await self._http.close()
