"""The long-lived parts of one worker, opened at start and closed at the end."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from gateway.audit.log import AuditLog
from gateway.config.settings import Config, home
from gateway.models.catalog import Catalog
from gateway.proxy.handler import Pipeline
from gateway.proxy.planner import Planner
from gateway.proxy.transports.dispatch import Upstreams
from gateway.pruner import Pruner
from gateway.search.tokens import encoding
from gateway.state.opening import open_store
from gateway.state.store import BufferedStore


@dataclass(frozen=True)
class Services:
    """Routes find this at `request.app.state.services`."""

    config: Config
    store: BufferedStore
    upstreams: Upstreams
    audit: AuditLog
    pipeline: Pipeline


@asynccontextmanager
async def open_services(config: Config, workers: bool) -> AsyncIterator[Services]:
    """`workers` says that this is one of several."""
    async with AsyncExitStack() as stack:
        store = open_store(config.store, home(), workers)
        stack.callback(store.close)
        audit = AuditLog(config.audit, home())
        stack.callback(audit.close)
        upstreams = Upstreams(config)
        stack.push_async_callback(upstreams.close)
        pruner = Pruner(store, home() / "cache", upstreams.remote)
        planner = Planner(pruner, store)
        stack.callback(planner.close)
        encoding()
        for name in sorted(config.in_use):
            await asyncio.to_thread(pruner.load, config.policies[name])
        threading.Thread(target=pruner.warm, daemon=True).start()
        yield Services(
            config, store, upstreams, audit, Pipeline(config, planner, upstreams, Catalog(upstreams.local.ask))
        )
