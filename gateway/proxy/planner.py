"""Runs the pruner for the server: on which thread, for how long, and what is forwarded when it fails."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from gateway.apis.base import Request, Wire
from gateway.apis.fields import text_length
from gateway.cancellation import Cancelled, TimeLimit
from gateway.config.policy import Policy
from gateway.config.routes import Target
from gateway.conversation import Plan
from gateway.errors import ContextOverflow, described
from gateway.models.catalog import Sent
from gateway.models.model import Bill, Usage
from gateway.proxy.admission import Incoming
from gateway.proxy.transports.base import Outbound
from gateway.pruner import Options, Pruned, Pruner
from gateway.state.store import BufferedStore

logger = logging.getLogger("winnow")

T = TypeVar("T")

# Reading or writing a body of up to this many bytes takes a millisecond if it is known, so it stays on the event loop.
SMALL_BODY = 3 * 2**18
# Seconds after which work that was begun on the event loop is given up, and begun again on a thread.
QUICK_READING = 0.005
QUICK_PLANNING = 0.008
# From this many characters of text on, even a known history takes long, and an unseen one seconds.
HUGE_TEXT = 2**21


class Threads:
    """A pool for each kind of work, so that neither huge requests nor slow models hold up the rest."""

    def __init__(self) -> None:
        self.bodies = ThreadPoolExecutor(8, "bodies")
        """For what has no deadline, since no request can do without it: reading, writing and falling back."""
        self.ordinary = ThreadPoolExecutor(8, "ordinary")
        self.huge = ThreadPoolExecutor(2, "huge")
        self.models = ThreadPoolExecutor(16, "models")

    async def sized(self, body: bytes, work: Callable[[], T]) -> T:
        """For work that grows with the size of `body`."""
        if len(body) <= SMALL_BODY:
            with suppress(Cancelled):
                return TimeLimit(QUICK_READING).run(work)
        return await run_on(self.bodies, work)

    def close(self) -> None:
        for pool in (self.bodies, self.ordinary, self.huge, self.models):
            pool.shutdown(wait=False, cancel_futures=True)


async def run_on(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """The work stops soon after this is cancelled, as it is when a deadline passes or the client leaves."""
    limit = TimeLimit()
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, limit.run, work)
    finally:
        limit.cancel()


@dataclass(frozen=True, slots=True)
class Planned:
    """One call to the upstream, ready to be sent."""

    pruned: Pruned
    outbound: Outbound
    fallback: str | None
    """Why the policy could not work as it should: `error`, `deadline`, `overflow` or `store`."""
    hides_usage: bool
    """Winnow has asked the stream for its usage and the client has not."""
    ready: float
    """When it was, by `time.perf_counter`."""


@dataclass(frozen=True, slots=True)
class Planner:
    """Plans the calls of one request."""

    pruner: Pruner
    store: BufferedStore
    threads: Threads
    incoming: Incoming
    wire: Wire
    target: Target

    async def plan(self, request: Request, options: Options, spent: float = 0.0) -> Planned:
        """The request's first call. The seconds `spent` on reading it count against the policy's deadline."""

        def work() -> Pruned:
            return self.pruner.plan(request, options)

        quick = len(request.body) < HUGE_TEXT and self.store.local and self.pruner.is_quick(request, options.policy)
        return await self._plan(request, options, work, quick, spent)

    async def plan_with(self, request: Request, options: Options, work: Callable[[], Pruned]) -> Planned:
        """A further call. `work` plans it, off the event loop and within the policy's deadline."""
        return await self._plan(request, options, work, quick=False, spent=0.0)

    def sent(self, pruned: Pruned) -> Sent:
        request = pruned.request
        plan = Plan.whole(pruned.conversation, "") if self.target.shadow else pruned.plan
        messages = pruned.conversation.messages
        text_only = not (request.server_tools or any(messages[index].attachments for index in plan.kept))
        return Sent(self.target, self.incoming.secret, plan.tokens, request.output, text_only)

    def settle(self, pruned: Pruned, usage: Usage | None) -> Bill:
        try:
            return self.pruner.settle(pruned, usage)
        except Exception as error:
            logger.warning("The plan for %s was not kept: %s", self.incoming.request_id, described(error))
            return Bill()

    async def _plan(
        self, request: Request, options: Options, work: Callable[[], Pruned], quick: bool, spent: float
    ) -> Planned:
        """A failure here costs savings, not the request."""
        try:
            pruned = _on_the_loop(work) if quick else None
            if pruned is None:
                pruned = await self._within_deadline(request, options.policy, work, spent)
        except Exception as error:
            fallback = self._reason_to_fall_back(error, options)
        else:
            return await self._ready(pruned, "store" if self.store.failing else None)
        if self.target.shadow:
            options = replace(options, budget=None, model=replace(options.model, window=None, max_input=None))
        pruned = await run_on(self.threads.bodies, lambda: self.pruner.fall_back(request, options))
        return await self._ready(pruned, fallback)

    async def _within_deadline(
        self, request: Request, policy: Policy, work: Callable[[], Pruned], spent: float
    ) -> Pruned:
        if policy.light:
            is_huge = len(request.body) >= HUGE_TEXT and text_length(request) >= HUGE_TEXT
            pool = self.threads.huge if is_huge else self.threads.ordinary
        else:
            pool = self.threads.models
            # Outside the deadline: a policy named only in a header loads its models on first use.
            await asyncio.to_thread(self.pruner.load, policy)
        async with asyncio.timeout(policy.deadline - spent):
            return await run_on(pool, work)

    def _reason_to_fall_back(self, error: Exception, options: Options) -> str:
        if isinstance(error, ContextOverflow):
            if not self.target.shadow:
                raise error
            return "overflow"
        late = isinstance(error, TimeoutError)
        cause = f"it passed its `deadline` of {options.policy.deadline:g} s" if late else described(error)
        logger.warning("Policy %s gave no plan for %s: %s", options.policy.name, self.incoming.request_id, cause)
        return "deadline" if late else "error"

    async def _ready(self, pruned: Pruned, fallback: str | None) -> Planned:
        request = pruned.request
        model = self.target.model
        rewrite = None if self.target.shadow else pruned.rewrite
        # Only where the body changes anyway: one that needs no pruning is forwarded as it came.
        asks_usage = request.hides_usage and rewrite is not None
        body = await self.threads.sized(request.body, lambda: self.wire.render(request, rewrite, model, asks_usage))
        headers = self.wire.headers(request, rewrite, model, self.incoming.headers)
        outbound = Outbound(self.incoming.path + self.incoming.query, headers, body)
        return Planned(pruned, outbound, fallback, asks_usage, time.perf_counter())


def _on_the_loop(work: Callable[[], Pruned]) -> Pruned | None:
    """None if it takes too long for that."""
    try:
        return TimeLimit(QUICK_PLANNING).run(work)
    except Cancelled:
        return None
