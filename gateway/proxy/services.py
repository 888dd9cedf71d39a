"""The long-lived parts of one worker, opened at start and closed at the end."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from gateway.audit.log import AuditLog
from gateway.config.settings import Config, home
from gateway.models.catalog import Catalog
from gateway.proxy.access import Access
from gateway.proxy.planner import Threads
from gateway.proxy.transports.dispatch import Upstreams
from gateway.pruner import Pruner
from gateway.search.tokens import encoding
from gateway.state.opening import open_store
from gateway.state.store import BufferedStore


@dataclass
class Services:
    """The gateway's own pages find this at `request.app.state.services`."""

    config: Config
    access: Access
    store: BufferedStore
    upstreams: Upstreams
    catalog: Catalog
    pruner: Pruner
    threads: Threads
    audit: AuditLog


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
        pruner = Pruner(store, home() / "cache", upstreams.remote)
        threads = Threads()
        stack.callback(threads.close)
        encoding()
        for name in sorted(config.in_use):
            await asyncio.to_thread(pruner.load, config.policies[name])
        threading.Thread(target=pruner.warm, daemon=True).start()
        yield Services(config, access, store, upstreams, Catalog(upstreams.local.ask), pruner, threads, audit)
