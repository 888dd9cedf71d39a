"""A request's whole path: parse, plan, render, forward, settle."""

from dataclasses import replace
from functools import partial

from gateway.apis.base import Request, Wire
from gateway.apis.limits import check_values
from gateway.config.files import count
from gateway.config.routes import Target
from gateway.config.settings import MAX_MODEL_NAME, Config
from gateway.conversation import digest
from gateway.errors import InvalidRequest
from gateway.models.catalog import Catalog
from gateway.models.model import Usage
from gateway.proxy.exchange import Exchange
from gateway.proxy.facts import Facts
from gateway.proxy.planner import Planner
from gateway.proxy.relay import relay
from gateway.proxy.transports.base import Outbound, Reply
from gateway.proxy.transports.dispatch import Upstreams
from gateway.pruner import Options, Pruned

RETRIES = 3


class Pipeline:
    def __init__(self, config: Config, planner: Planner, upstreams: Upstreams, catalog: Catalog) -> None:
        self._config, self._planner, self._upstreams, self._catalog = config, planner, upstreams, catalog

    async def handle(self, wire: Wire, exchange: Exchange) -> None:
        facts = exchange.facts
        target, request, options = await self._order(wire, exchange)
        while True:
            pruned, call = await self._plan(wire, exchange, target, request, options)
            reply = await self._upstreams.send(target, call)
            try:
                if reply.status < 400 or not (again := await self._retry(wire, pruned, target, reply, facts.retries)):
                    settle = partial(self._settle, facts, target, pruned)
                    await relay(exchange, wire, reply, _asks_usage(target, pruned), settle)
                    return
            finally:
                reply.close()
            (request, options), facts.retries = again, facts.retries + 1

    async def prepare(self, wire: Wire, exchange: Exchange) -> tuple[Target, Pruned, Outbound]:
        """What `handle` would forward, and where. Nothing is settled, so it leaves no mark on the conversation."""
        target, request, options = await self._order(wire, exchange)
        return target, *await self._plan(wire, exchange, target, request, options)

    async def _order(self, wire: Wire, exchange: Exchange) -> tuple[Target, Request, Options]:
        facts, body = exchange.facts, exchange.body
        request = await self._planner.run(body, lambda: wire.parse(check_values(body)))
        facts.model, facts.stream = request.model[:MAX_MODEL_NAME], request.stream
        target = self._config.target(request.model)
        policy = self._config.policy(exchange.headers.get("x-winnow-policy") or target.policy)
        facts.routed, facts.policy, facts.shadow = True, policy.name, target.shadow
        scope = digest(facts.client.encode(), target.name.encode(errors="replace"))
        with exchange.waiting():
            model = await self._catalog.describe(target)
        return target, request, Options(policy, model, _budget(exchange, target), scope, facts.time)

    async def _plan(
        self, wire: Wire, exchange: Exchange, target: Target, request: Request, options: Options
    ) -> tuple[Pruned, Outbound]:
        facts, pruned = exchange.facts, await self._planner.prune(request, options, exchange.facts)
        facts.conversation, facts.plan = pruned.conversation, pruned.plan
        rewrite = None if target.shadow else pruned.rewrite
        body = wire.render(request, rewrite, target.model, _asks_usage(target, pruned))
        headers = wire.headers(request, rewrite, target.model, exchange.headers)
        facts.overhead_ms = round(exchange.elapsed_ms() - exchange.waited_ms, 2)
        return pruned, Outbound(wire.path + exchange.query, headers, body)

    async def _retry(
        self, wire: Wire, pruned: Pruned, target: Target, reply: Reply, retries: int
    ) -> tuple[Request, Options] | None:
        """The order to try next, if the upstream's error is one that Winnow can mend. The client retries the rest."""
        options, request, body = pruned.options, pruned.request, await reply.read()
        if target.shadow or retries >= RETRIES:
            return None
        if reply.status in (400, 422) and (mended := wire.mend(request, pruned.rewrite, body)):
            return mended, options
        if options.policy.algorithm == "off" or request.history_upstream:
            return None
        text_only = not any(pruned.conversation.messages[index].attachments for index in pruned.plan.kept)
        model = self._catalog.overflowed(target, pruned.plan.tokens, request.output, reply.status, body, text_only)
        return (request, replace(options, model=model)) if model else None

    async def _settle(self, facts: Facts, target: Target, pruned: Pruned, usage: Usage | None) -> None:
        facts.usage = usage
        if usage and not pruned.request.history_upstream:
            self._catalog.observe(target, pruned.conversation.total if target.shadow else pruned.plan.tokens, usage)
        await self._planner.settle(pruned, None if target.shadow else usage, facts)


def _asks_usage(target: Target, pruned: Pruned) -> bool:
    """Only where the body changes anyway: one that needs no pruning is forwarded as it came."""
    return pruned.request.hides_usage and pruned.rewrite is not None and not target.shadow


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
