"""Runs the pruner for the server: on which thread, for how long, and what is forwarded when it fails."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from gateway.apis.base import Request
from gateway.errors import ContextOverflow, described
from gateway.models.model import Usage
from gateway.proxy.facts import Facts
from gateway.pruner import Options, Pruned, Pruner
from gateway.state.store import BufferedStore

logger = logging.getLogger("winnow")

T = TypeVar("T")

# Reading or writing a body of up to this many bytes takes a millisecond if it is known, so it stays on the event loop.
SMALL_BODY = 3 * 2**18
# From here on even a known history takes long, and an unseen one seconds.
HUGE_BODY = 2**21


class Planner:
    def __init__(self, pruner: Pruner, store: BufferedStore) -> None:
        self._pruner, self._store = pruner, store
        # Apart, so that neither huge requests nor slow models can take every thread from ordinary ones.
        self._ordinary = ThreadPoolExecutor(8, "ordinary")
        self._huge = ThreadPoolExecutor(2, "huge")
        self._models = ThreadPoolExecutor(16, "models")

    async def run(self, body: bytes, work: Callable[[], T]) -> T:
        """For work that grows with the size of `body`."""
        return work() if len(body) <= SMALL_BODY else await _on(self._pool(body), work)

    async def prune(self, request: Request, options: Options, facts: Facts) -> Pruned:
        """A failure here costs savings, not the request."""
        try:
            pruned = await self._prune(request, options)
        except ContextOverflow:
            if not facts.shadow:
                raise
            facts.fallback = "overflow"
        except Exception as error:
            late = isinstance(error, TimeoutError)
            facts.fallback = "deadline" if late else "error"
            cause = f"it passed its `deadline` of {options.policy.deadline:g} s" if late else described(error)
            logger.warning("Policy %s gave no plan for %s: %s", options.policy.name, facts.request_id, cause)
        else:
            if self._store.failing:
                facts.fallback = facts.fallback or "store"
            return pruned
        if facts.shadow:
            options = replace(options, budget=None, model=replace(options.model, window=None, max_input=None))
        return await _on(self._pool(request.body), lambda: self._pruner.fall_back(request, options))

    async def settle(self, pruned: Pruned, usage: Usage | None, facts: Facts) -> None:
        """The conversation's next request may go to another worker, which must find this one's plan."""
        try:
            facts.bill = self._pruner.settle(pruned, usage)
        except Exception as error:
            logger.warning("The plan for %s was not kept: %s", facts.request_id, described(error))
        if pruned.lineage:
            await self._store.share()

    def close(self) -> None:
        for pool in (self._ordinary, self._huge, self._models):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _prune(self, request: Request, options: Options) -> Pruned:
        policy, body = options.policy, request.body
        if self._store.local and len(body) < HUGE_BODY and self._pruner.is_quick(request, policy):
            return self._pruner.plan(request, options)
        if not policy.light:
            # Outside the deadline: a policy named only in a header loads its models on first use.
            await _on(self._models, lambda: self._pruner.load(policy))
        async with asyncio.timeout(policy.deadline):
            return await _on(
                self._pool(body) if policy.light else self._models, lambda: self._pruner.plan(request, options)
            )

    def _pool(self, body: bytes) -> ThreadPoolExecutor:
        return self._ordinary if len(body) < HUGE_BODY else self._huge


def _on(pool: ThreadPoolExecutor, work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(pool, work)
