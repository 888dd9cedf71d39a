"""The long-lived parts of one worker, opened at start and closed at the end."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from gateway.audit.log import AuditLog
from gateway.config.settings import Config, home
from gateway.errors import described
from gateway.models.catalog import Catalog
from gateway.models.known import check_providers
from gateway.proxy.admission import Access
from gateway.proxy.planner import Threads
from gateway.proxy.reloading import Settings
from gateway.proxy.transports.dispatch import Upstreams
from gateway.proxy.transports.remote import Remote
from gateway.pruner import Pruner
from gateway.search.tokens import encoding
from gateway.state.store import BufferedStore, open_store


@dataclass
class Services:
    """The gateway's own pages find this at `request.app.state.services`."""

    config: Config
    access: Access
    catalog: Catalog
    store: BufferedStore
    upstreams: Upstreams
    pruner: Pruner
    threads: Threads
    audit: AuditLog
    loop: asyncio.AbstractEventLoop

    def reload(self, settings: Settings) -> str | None:
        """From another thread, which waits for any new model to load. Requests that are open keep their settings."""
        config = settings.config
        try:
            access = Access(config, self.access.address)
            check_providers(config)
            self.load_models(config)
        except Exception as error:
            self.pruner.use_remote(self._remote(self.config))
            return described(error)
        asyncio.run_coroutine_threadsafe(self._switch(settings, access), self.loop).result()
        return None

    def load_models(self, config: Config) -> None:
        self.pruner.use_remote(self._remote(config))
        for name in sorted(config.in_use):
            self.pruner.load(config.policies[name])

    def _remote(self, config: Config) -> Remote:
        return Remote(config, self.upstreams.send, self.loop)

    async def _switch(self, settings: Settings, access: Access) -> None:
        """In one step of the event loop, so that no request begins with half of each."""
        if settings.config.routes != self.config.routes:
            # What was learned of a model does not hold for whatever its name now leads to.
            self.catalog = Catalog(self.upstreams.local.ask)
        self.config = settings.config
        self.access = access
        settings.export()


@asynccontextmanager
async def open_services(config: Config, address: str, workers: bool) -> AsyncIterator[Services]:
    """`address` is the one that the gateway listens on, and `workers` says that this is one of several."""
    access = Access(config, address)
    async with AsyncExitStack() as stack:
        store = open_store(config.store, home(), workers)
        stack.callback(store.close)
        audit = AuditLog(config.audit, home())
        stack.callback(audit.close)
        upstreams = Upstreams(config)
        stack.push_async_callback(upstreams.close)
        pruner = Pruner(store, home() / "cache")
        threads = Threads()
        stack.callback(threads.close)
        catalog = Catalog(upstreams.local.ask)
        loop = asyncio.get_running_loop()
        services = Services(config, access, catalog, store, upstreams, pruner, threads, audit, loop)
        encoding()
        await asyncio.to_thread(services.load_models, config)
        threading.Thread(target=pruner.warm, daemon=True).start()
        yield services
