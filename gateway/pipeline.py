"""A request's whole path: parse, plan, render, forward, settle."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from gateway.audit.log import AuditLog
from gateway.config.files import count
from gateway.config.routes import Target
from gateway.config.settings import Config
from gateway.conversation import digest
from gateway.errors import ContextOverflow, InvalidRequest, WinnowError
from gateway.exchange import Exchange
from gateway.model import Usage
from gateway.pruner import SHORT_BODY, Order, Pruned, Pruner
from gateway.relay import relay
from gateway.upstream.base import Outbound, Reply
from gateway.upstream.catalog import Catalog
from gateway.upstream.dispatch import Upstreams
from gateway.wire.base import Wire

logger = logging.getLogger("winnow")

OVERFLOW_RETRIES = 3
JSON = ((b"content-type", b"application/json"),)


class Pipeline:
    def __init__(self, config: Config, pruner: Pruner, upstreams: Upstreams, catalog: Catalog, audit: AuditLog) -> None:
        self._config, self._pruner, self._audit = config, pruner, audit
        self._upstreams, self._catalog = upstreams, catalog

    async def handle(self, wire: Wire, exchange: Exchange) -> None:
        facts = exchange.facts
        try:
            await self._serve(wire, exchange)
        except WinnowError as error:
            facts.error = error.code
            await exchange.answer(error.status, JSON, wire.error(error))
        finally:
            facts.duration_ms = exchange.elapsed_ms()
            self._audit.write(facts)

    async def _serve(self, wire: Wire, exchange: Exchange) -> None:
        facts, request = exchange.facts, wire.parse(exchange.body)
        facts.model, facts.stream = request.model, request.stream
        target = self._config.target(request.model)
        policy = self._config.policy(exchange.headers.get("x-winnow-policy") or target.policy)
        facts.routed, facts.policy, facts.shadow = True, policy.name, target.shadow
        scope = digest(facts.client.encode(), target.name.encode(errors="replace"))
        model = await self._catalog.describe(target)
        order = Order(request, policy, model, _budget(exchange, target), scope, facts.time)
        while True:
            pruned = await self._prune(order, exchange)
            facts.conversation, facts.plan = pruned.conversation, pruned.plan
            rewrite = None if target.shadow else pruned.rewrite
            ask_usage = request.hides_usage and rewrite is not None
            body = wire.render(request, rewrite, target.model, ask_usage)
            facts.overhead_ms = exchange.elapsed_ms()
            reply = await self._upstreams.send(target, Outbound(wire.path + exchange.query, exchange.headers, body))
            try:
                if reply.status < 400 or not (again := await self._retry(pruned, target, reply, facts.retries)):
                    await relay(exchange, wire, reply, ask_usage, partial(self._settle, exchange, target, pruned))
                    return
            finally:
                reply.close()
            order, facts.retries = again, facts.retries + 1

    async def _prune(self, order: Order, exchange: Exchange) -> Pruned:
        """A failure here costs savings, not the request."""
        try:
            if order.policy.light and len(exchange.body) < SHORT_BODY:
                return self._pruner.prune(order)
            if not order.policy.light:
                await asyncio.to_thread(self._pruner.load, order.policy)
            async with asyncio.timeout(order.policy.deadline):
                return await asyncio.to_thread(self._pruner.prune, order)
        except ContextOverflow:
            if not exchange.facts.shadow:
                raise
            order = replace(order, budget=None, model=replace(order.model, window=None, max_input=None))
            exchange.facts.fallback = "overflow"
        except Exception as error:
            exchange.facts.fallback = "deadline" if isinstance(error, TimeoutError) else "error"
            logger.warning("Policy %s gave no plan (%s).", order.policy.name, type(error).__name__)
        return await asyncio.to_thread(self._pruner.fall_back, order)

    async def _retry(self, pruned: Pruned, target: Target, reply: Reply, retries: int) -> Order | None:
        """The order to try next, if the upstream's error is one that Winnow can mend. The client retries the rest."""
        order, request, body = pruned.order, pruned.order.request, await reply.read()
        if target.shadow or order.policy.algorithm == "off" or request.history_upstream or retries >= OVERFLOW_RETRIES:
            return None
        if request.hides_usage and pruned.rewrite and reply.status in (400, 422) and b"stream_options" in body:
            return replace(order, request=replace(request, hides_usage=False))
        if self._catalog.overflowed(target, pruned.plan.tokens, request.output, reply.status, body):
            return replace(order, model=await self._catalog.describe(target))
        return None

    def _settle(self, exchange: Exchange, target: Target, pruned: Pruned, usage: Usage | None) -> None:
        exchange.facts.usage = usage
        exchange.facts.bill = self._pruner.settle(pruned, None if target.shadow else usage)
        if usage and not pruned.order.request.history_upstream:
            self._catalog.observe(target, pruned.conversation.total if target.shadow else pruned.plan.tokens, usage)


def _budget(exchange: Exchange, target: Target) -> int | None:
    if (header := exchange.headers.get("x-winnow-budget")) is None:
        return target.budget
    try:
        budget = count(header)
    except ValueError:
        budget = None
    if not isinstance(budget, int | float) or not 1 <= budget < 2**40:
        raise InvalidRequest("Invalid x-winnow-budget: expected a number of tokens, such as 8000.", "x-winnow-budget")
    return min(int(budget), target.budget or int(budget))
