"""From a parsed request to what is forwarded: the part of the path that the server, `prune` and `replay` share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.apis.base import Request
from gateway.config.policy import Policy
from gateway.conversation import Conversation, Plan, Rewrite, digest
from gateway.models.model import Bill, Model, Usage
from gateway.policies.acm import acm
from gateway.policies.auto import auto
from gateway.policies.base import UNLIMITED, Job
from gateway.policies.dycp import dycp
from gateway.policies.notes import rewrite
from gateway.policies.recent import off, recent
from gateway.search import tokens
from gateway.search.analysis import Analyser
from gateway.search.components import ComponentLoader
from gateway.search.features import Features
from gateway.search.index import Analysis
from gateway.search.interfaces import RemoteModels
from gateway.state.ledger import Ledger
from gateway.state.memory import Memo, Records
from gateway.state.plans import Account, Lineage
from gateway.state.store import Store

ALGORITHMS: dict[str, Callable[[Job], Plan]] = {"auto": auto, "dycp": dycp, "acm": acm, "recent": recent, "off": off}
# A body under this many bytes is seldom pruned, so its messages are counted but not yet embedded.
SHORT_BODY = 16_000
QUICK_MESSAGES = 2000
ACCOUNT_TTL = 86_400
# A client checks a budget with a count of its own, which may differ a little from ours.
BUDGET_MARGIN = 0.99


@dataclass(frozen=True)
class Order:
    """A request, and the terms on which it is pruned."""

    request: Request
    policy: Policy
    model: Model
    budget: int | None = None
    """The least of the header's and the route's."""
    scope: bytes = b""
    """Stands for the client and the route. Nothing stored is shared between scopes."""
    time: float = 0.0


@dataclass(frozen=True)
class Pruned:
    order: Order
    conversation: Conversation
    plan: Plan
    rewrite: Rewrite | None
    """None where the messages go as they came."""
    ledger: Ledger
    lineage: Lineage | None


class Pruner:
    """Its methods block, and may be called from many threads."""

    def __init__(self, store: Store, folder: Path, remote: RemoteModels | None = None) -> None:
        """`folder` holds the lexicon."""
        self._analyser = Analyser(store, folder)
        self._components = ComponentLoader(self._analyser, store, remote)
        self._accounts = Records(store, "plan1", Account, ACCOUNT_TTL)
        self._schemas: Memo[bytes, int] = Memo(2**22, lambda size: size * 4)

    def load(self, policy: Policy) -> None:
        """Loads the policy's models, once. Raises ConfigError with the fix if one is missing."""
        self._components.load(policy)

    def warm(self) -> None:
        """Loads what the light components need, which otherwise the first long request would wait for."""
        self._analyser.describe(["warm"])

    def is_quick(self, order: Order) -> bool:
        """Whether `prune` will take a few milliseconds at most, which is less than a thread would cost."""
        request = order.request
        if not (order.policy.light and self._analyser.ready) or len(request.messages) > QUICK_MESSAGES:
            return False
        return len(request.body) < SHORT_BODY or self._analyser.unseen(request.messages) < SHORT_BODY

    def prune(self, order: Order) -> Pruned:
        """Raises ContextOverflow if what must be kept cannot fit."""
        request, policy, model = order.request, order.policy, order.model.keeping_for(order.request.cache_ttl)
        searched = policy.algorithm in ("auto", "dycp", "acm") and len(request.body) >= SHORT_BODY
        analyses = self._analyser.analyse(request.messages) if searched else None
        conversation = self._measure(request, analyses)
        lineage, ledger = None, Ledger(conversation, model, client_marks=request.marks_cache)
        if model.cache and conversation.total >= model.cache.minimum / 2 and len(conversation) > conversation.head:
            lineage = Lineage(conversation, digest(order.scope, policy.fingerprint), request.schemas)
            if precedent := lineage.find(self._accounts.get):
                ledger = replace(ledger, precedent=precedent, age=order.time - precedent.account.time)
        if request.history_upstream:
            return Pruned(order, conversation, Plan.whole(conversation, "history is upstream"), None, ledger, None)
        plan = ALGORITHMS[policy.algorithm](self._job(order, conversation, ledger, analyses))
        marks = [] if policy.algorithm == "off" else ledger.breakpoints(plan, steady=policy.algorithm == "auto")
        # Thinking that was signed under an earlier cut needs the same care when the messages go whole.
        changed = marks or plan.changes(conversation) or (ledger.balance.cut and request.signed)
        changes = rewrite(conversation, plan, marks) if changed else None
        return Pruned(order, conversation, plan, changes, ledger, lineage)

    def fall_back(self, order: Order) -> Pruned:
        """For when `prune` fails: whole if that fits, else the newest turns. It needs no store and no model."""
        order = replace(order, policy=Policy(algorithm="recent", pin=order.policy.pin))
        conversation = self._measure(order.request, None)
        ledger = Ledger(conversation, order.model, client_marks=order.request.marks_cache)
        plan = (off if order.request.history_upstream else recent)(self._job(order, conversation, ledger, None))
        changes = rewrite(conversation, plan) if plan.changes(conversation) else None
        return Pruned(order, conversation, plan, changes, ledger, None)

    def settle(self, pruned: Pruned, usage: Usage | None) -> Bill:
        """Once the upstream has accepted the request. Without `usage` the bill is an estimate."""
        bill, balance = pruned.ledger.settle(pruned.plan, bool(pruned.rewrite and pruned.rewrite.breakpoints), usage)
        if pruned.lineage:
            self._accounts.put(pruned.lineage.anchor, pruned.lineage.account(pruned.plan, pruned.order.time, balance))
        return bill

    def _measure(self, request: Request, analyses: list[Analysis] | None) -> Conversation:
        messages, schemas = request.messages, request.schemas
        sizes = [analysis.size for analysis in analyses] if analyses else self._analyser.sizes(messages)
        overhead = self._schemas.fill(schemas, lambda gaps: [tokens.schema_size(schemas[i]) for i in gaps])
        return Conversation(messages, sizes, tokens.PER_REPLY + sum(overhead))

    def _job(self, order: Order, conversation: Conversation, ledger: Ledger, analyses: list[Analysis] | None) -> Job:
        room = order.model.room(order.request.output)
        budget = order.budget or UNLIMITED
        if conversation.total > budget:
            budget = int(budget * BUDGET_MARGIN)
        components = self._components.load(order.policy, order.scope)
        features = Features(conversation, self._analyser, components, order.policy.lexical, analyses)
        ceiling = budget if room is None else min(room, budget)
        return Job(conversation, features, order.policy, ledger, ceiling, order.model.truncates)
