"""Planning: from a parsed request to what is forwarded, and from the reported usage to the bill."""

from dataclasses import dataclass, replace
from pathlib import Path

from gateway.apis.base import Request
from gateway.config.policy import Policy
from gateway.conversation import Ask, Conversation, Plan, Rewrite, digest
from gateway.models.model import Bill, Model, Usage
from gateway.policies.acm import acm
from gateway.policies.auto import auto
from gateway.policies.base import UNLIMITED, Algorithm, Context, Decision
from gateway.policies.dycp import dycp
from gateway.policies.notes import rewrite
from gateway.policies.recent import off, recent
from gateway.search import tokens
from gateway.search.analysis import Analyser
from gateway.search.components import ComponentLoader
from gateway.search.features import Features
from gateway.search.index import Analysis
from gateway.search.interfaces import RemoteModels
from gateway.state.ledger import Ledger, Pause
from gateway.state.memory import Memo, NoStore, RecordStore
from gateway.state.plans import Account, Lineage
from gateway.state.store import Store

ALGORITHMS: dict[str, Algorithm] = {"auto": auto, "dycp": dycp, "acm": acm, "recent": recent, "off": off}

# A body under this many bytes is seldom pruned, so its messages are counted but not yet embedded.
SHORT_BODY = 16_000
QUICK_MESSAGES = 2000
ACCOUNT_TTL = 86_400
# Bytes of plans that are held in memory.
PLANS_BESIDE_STORE = 2**23
PLANS_WITHOUT_STORE = 2**26
# A client checks a budget with a count of its own, which may differ a little from ours.
BUDGET_MARGIN = 0.99


@dataclass(frozen=True)
class Options:
    """How one request is to be pruned."""

    policy: Policy
    model: Model
    budget: int | None = None
    """The least of the header's and the route's."""
    scope: bytes = b""
    """Stands for the client and the route. Nothing stored is shared between scopes."""
    time: float = 0.0
    answers_asks: bool = False
    """The caller will send the request again if the model asks for what it lacks."""
    prunes_stored: bool = True
    """False keeps a stored response's prompt whole even where the client has been seen to resend its history."""


@dataclass(frozen=True)
class Pruned:
    """One call to the upstream, planned."""

    request: Request
    options: Options
    conversation: Conversation
    decision: Decision
    rewrite: Rewrite | None
    """None where the messages go as they came."""
    ledger: Ledger
    lineage: Lineage | None
    asks: tuple[Ask, ...] = ()
    """What the model asked for in the earlier calls for this request."""

    @property
    def plan(self) -> Plan:
        return self.decision.plan


class Engine:
    """Its methods block, and may be called from many threads."""

    def __init__(self, store: Store | None, folder: Path, remote: RemoteModels | None = None) -> None:
        """`folder` holds the lexicon. Without a store, everything is held in this process's memory."""
        plan_bytes = PLANS_BESIDE_STORE if store else PLANS_WITHOUT_STORE
        store = store or NoStore()
        self._analyser = Analyser(store, folder)
        self._components = ComponentLoader(self._analyser, store, remote)
        self._accounts = RecordStore(store, "plan2", Account, ACCOUNT_TTL, plan_bytes)
        self._pauses = RecordStore(store, "pauses", list[Pause], ACCOUNT_TTL, 2**20)
        self._schemas: Memo[bytes, int] = Memo(2**22, lambda size: size * 4)

    def load(self, policy: Policy) -> None:
        """Loads the policy's models, once. Raises ConfigError with the fix if one is missing."""
        self._components.load(policy)

    def use_remote(self, remote: RemoteModels) -> None:
        """For when the routes to remote models have changed."""
        self._components.use_remote(remote)

    def warm(self) -> None:
        """Loads what the light components need, which otherwise the first long request would wait for."""
        self._analyser.describe(["warm"])

    def is_quick(self, request: Request, policy: Policy) -> bool:
        """Whether `plan` will take a few milliseconds at most, which is less than a thread would cost."""
        if not (policy.light and self._analyser.ready) or len(request.messages) > QUICK_MESSAGES:
            return False
        return len(request.body) < SHORT_BODY or self._analyser.unseen(request.messages) < SHORT_BODY

    def plan(self, request: Request, options: Options) -> Pruned:
        """Raises ContextOverflow if what must be kept cannot fit."""
        policy = options.policy
        searched = policy.algorithm in ("auto", "dycp", "acm") and len(request.body) >= SHORT_BODY
        analyses = self._analyser.analyse(request.messages) if searched else None
        conversation = self._measure(request, analyses)
        lineage = None
        ledger = _ledger(request, options, conversation)
        model = ledger.model
        resent = False
        cacheable = model.cache and conversation.total >= model.cache.minimum / 2
        if (cacheable or request.stored) and len(conversation) > conversation.head:
            lineage = Lineage(conversation, digest(options.scope, policy.fingerprint), request.schemas)
            precedent = lineage.find(self._accounts.get)
            # An opening message alone is no proof: any request of one message is taken for its precedent.
            resent = precedent is not None and precedent.length > conversation.head + 1
            if precedent and cacheable:
                ledger = replace(ledger, precedent=precedent, age=options.time - precedent.account.time)
            if ledger.in_doubt:
                ledger = replace(ledger, pauses=self._pauses.get(options.scope) or ())
        if request.history_upstream:
            whole = Decision(Plan.whole(conversation, "history is upstream"))
            return Pruned(request, options, conversation, whole, None, ledger, None)
        context = self._context(request, options, ledger, analyses)
        # A client that goes on from a stored response by its id has only what the provider was sent.
        needed_whole = request.stored and not (resent and options.prunes_stored)
        if needed_whole and conversation.total <= context.limit:
            decision = Decision(Plan.whole(conversation, "the provider stores this response"))
        else:
            decision = ALGORITHMS[policy.algorithm](context)
        plan = decision.plan
        marks = [] if policy.algorithm == "off" else ledger.breakpoints(plan, steady=policy.algorithm == "auto")
        # Thinking that was signed under an earlier cut needs the same care when the messages go whole.
        changed = marks or plan.changes(conversation) or (ledger.balance.cut and request.signed)
        changes = rewrite(conversation, plan, marks) if changed else None
        if changes and marks:
            changes = replace(changes, mark=ledger.mark, mark_ttl=ledger.mark_ttl)
        return Pruned(request, options, conversation, decision, changes, ledger, lineage)

    def fall_back(self, request: Request, options: Options) -> Pruned:
        """For when `plan` fails: whole if that fits, else the newest turns. It needs no store and no model."""
        options = replace(options, policy=Policy(algorithm="recent", pin=options.policy.pin))
        conversation = self._measure(request, None)
        ledger = _ledger(request, options, conversation)
        algorithm = off if request.history_upstream else recent
        decision = algorithm(self._context(request, options, ledger, None))
        changes = rewrite(conversation, decision.plan) if decision.plan.changes(conversation) else None
        return Pruned(request, options, conversation, decision, changes, ledger, None)

    def settle(self, pruned: Pruned, usage: Usage | None) -> Bill:
        """Once the upstream has accepted the call. Without `usage` the bill is an estimate."""
        marked = bool(pruned.rewrite and pruned.rewrite.breakpoints)
        bill, balance = pruned.ledger.settle(pruned.plan, marked, usage)
        if pruned.lineage:
            account = pruned.lineage.account(pruned.plan, pruned.options.time, balance, pruned.decision.state)
            self._accounts.put(pruned.lineage.anchor, account)
        if pauses := pruned.ledger.pauses_after(pruned.plan, marked, usage):
            self._pauses.put(pruned.options.scope, pauses)
        return bill

    def _measure(self, request: Request, analyses: list[Analysis] | None) -> Conversation:
        messages = request.messages
        schemas = request.schemas
        sizes = [analysis.size for analysis in analyses] if analyses else self._analyser.sizes(messages)
        overhead = self._schemas.fill(schemas, lambda gaps: [tokens.schema_size(schemas[i]) for i in gaps])
        return Conversation(messages, sizes, tokens.PER_REPLY + sum(overhead))

    def _context(self, request: Request, options: Options, ledger: Ledger, analyses: list[Analysis] | None) -> Context:
        conversation = ledger.conversation
        model = options.model
        room = model.room(request.output)
        capacity = model.capacity(request.output)
        budget = options.budget or UNLIMITED
        if conversation.total > budget:
            budget = int(budget * BUDGET_MARGIN)
        components = self._components.load(options.policy, options.scope)
        features = Features(conversation, self._analyser, components, options.policy.lexical, analyses)
        ceiling = budget if capacity is None else min(capacity, budget)
        room = UNLIMITED if room is None else room
        return Context(conversation, features, options.policy, ledger, ceiling, model.truncates, room)


def _ledger(request: Request, options: Options, conversation: Conversation) -> Ledger:
    model = options.model.for_request(request.cache_ttl, request.marks_cache)
    return Ledger(conversation, model, client_marks=request.marks_cache, service_tier=request.service_tier)
