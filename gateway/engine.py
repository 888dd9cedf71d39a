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
from gateway.policies.notes import SUMMARY_FRAME, rewrite
from gateway.policies.recent import off, recent
from gateway.search import tokens
from gateway.search.analysis import Analyser
from gateway.search.components import ComponentLoader, Components, RemoteModels, SummaryWriter
from gateway.search.features import EstimatedFeatures, Features, estimated_conversation, is_too_long_to_read
from gateway.search.index import Analysis
from gateway.state.ledger import Ledger, Pause
from gateway.state.memory import Memo, NoStore, RecordStore
from gateway.state.plans import Lineage, PlanStore, PolicyState, Previous
from gateway.state.store import Store

ALGORITHMS: dict[str, Algorithm] = {"auto": auto, "dycp": dycp, "acm": acm, "recent": recent, "off": off}

# A body under this many bytes is seldom pruned, so its messages are counted but not yet embedded.
SHORT_BODY = 16_000
QUICK_MESSAGES = 2000
PAUSES_TTL = 86_400
# With no prompt cache, plans are kept only for what the model asks for, which needs a history worth abridging.
REMEMBERED_WITHOUT_CACHE = 1000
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

    @property
    def marked(self) -> bool:
        """Winnow has set cache breakpoints of its own."""
        return bool(self.rewrite and self.rewrite.breakpoints)


class Engine:
    """Its methods block, and may be called from many threads."""

    def __init__(self, store: Store | None, folder: Path, remote: RemoteModels | None = None) -> None:
        """`folder` holds the lexicon. Without a store, everything is held in this process's memory."""
        plan_bytes = PLANS_BESIDE_STORE if store else PLANS_WITHOUT_STORE
        store = store or NoStore()
        self._analyser = Analyser(store, folder)
        self._components = ComponentLoader(self._analyser, store, remote)
        self._summaries = SummaryWriter()
        self._plans = PlanStore(store, plan_bytes)
        self._pauses = RecordStore(store, "pauses", list[Pause], PAUSES_TTL, 2**20)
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
        ledger = _ledger(request, options, conversation)
        if request.history_upstream:
            whole = Decision(Plan.whole(conversation, "history is upstream"))
            return Pruned(request, options, conversation, whole, None, ledger, None)
        lineage = None
        if _is_worth_remembering(request, policy, ledger):
            lineage = Lineage(conversation, digest(options.scope, policy.fingerprint), request.schemas)
            previous = self._plans.find(lineage)
            if previous:
                ledger = replace(ledger, previous=previous, age=options.time - previous.time)
            if ledger.in_doubt:
                ledger = replace(ledger, pauses=self._pauses.get(options.scope) or ())
        return self._decide(request, options, ledger, lineage, analyses, ())

    def plan_again(self, pruned: Pruned, ask: Ask, usage: Usage | None) -> Pruned:
        """The next call for the same request, after the model answered `pruned`, with this `usage`, by asking."""
        _, settled = _settled(pruned, usage)
        ledger = replace(pruned.ledger, previous=settled, age=0.0)
        analyses = self._analyser.analyse(pruned.request.messages)
        return self._decide(pruned.request, pruned.options, ledger, pruned.lineage, analyses, (*pruned.asks, ask))

    def plan_retry(self, pruned: Pruned, request: Request, options: Options) -> Pruned:
        """A call that the upstream refused, with its request or options mended. What was asked for still holds."""
        if not pruned.asks:
            return self.plan(request, options)
        ledger = replace(_ledger(request, options, pruned.conversation), previous=pruned.ledger.previous)
        analyses = self._analyser.analyse(request.messages)
        return self._decide(request, options, ledger, pruned.lineage, analyses, pruned.asks)

    def fall_back(self, request: Request, options: Options) -> Pruned:
        """For when `plan` fails: whole if that fits, else the newest turns. It is quick, and needs no model."""
        options = replace(options, policy=Policy(algorithm="recent", pin=options.policy.pin))
        if is_too_long_to_read(request.messages, request.schemas):
            conversation = estimated_conversation(request.messages, request.schemas, self._analyser)
            features: Features = EstimatedFeatures(conversation, self._analyser)
        else:
            conversation = self._measure(request, None)
            features = Features(conversation, self._analyser)
        ledger = _ledger(request, options, conversation)
        algorithm = off if request.history_upstream else recent
        decision = algorithm(_context(request, options, ledger, features, ()))
        changes = rewrite(conversation, decision.plan) if decision.plan.changes(conversation) else None
        return Pruned(request, options, conversation, decision, changes, ledger, None)

    def settle(self, pruned: Pruned, usage: Usage | None) -> Bill:
        """Once the upstream has accepted the call. Without `usage` the bill is an estimate."""
        bill, settled = _settled(pruned, usage)
        if pruned.lineage:
            self._plans.save(pruned.lineage, settled)
        pauses = pruned.ledger.pauses_after(pruned.plan, pruned.marked, usage)
        if pauses:
            self._pauses.put(pruned.options.scope, pauses)
        return bill

    def _decide(
        self,
        request: Request,
        options: Options,
        ledger: Ledger,
        lineage: Lineage | None,
        analyses: list[Analysis] | None,
        asks: tuple[Ask, ...],
    ) -> Pruned:
        """A policy does no I/O, so models are called here: for embeddings before it, and for summaries after it."""
        policy = options.policy
        conversation = ledger.conversation
        components = self._components.load(policy, options.scope)
        features = Features(conversation, self._analyser, policy.lexical, analyses)
        context = _context(request, options, ledger, features, asks)
        if components.encoder and _may_rank(context):
            searches = [ask.words for ask in asks if ask.words]
            by_turn = policy.algorithm == "dycp" and not policy.lexical
            context = replace(context, features=features.encoded(components.encoder, searches, by_turn))

        if _must_stay_whole(request, options, context):
            decision = Decision(Plan.whole(conversation, "the provider stores this response"))
        else:
            decision = ALGORITHMS[policy.algorithm](context)
        if any(note.summary for note in decision.plan.notes):
            decision = replace(decision, plan=self._summarised(components, conversation, decision.plan))
        for summary in decision.upcoming:
            self._summaries.prepare(components, conversation, summary)

        plan = decision.plan
        marks = [] if policy.algorithm == "off" else ledger.breakpoints(plan, steady=policy.algorithm == "auto")
        # Thinking that was signed under an earlier cut needs the same care when the messages go whole.
        changed = marks or plan.changes(conversation) or (ledger.balance.cut and request.signed)
        changes = rewrite(conversation, plan, marks) if changed else None
        if changes and marks:
            marks_only = not (plan.changes(conversation) or ledger.balance.cut)
            changes = replace(changes, mark=ledger.mark, mark_ttl=ledger.mark_ttl, marks_only=marks_only)
        return Pruned(request, options, conversation, decision, changes, ledger, lineage, asks)

    def _summarised(self, components: Components, conversation: Conversation, plan: Plan) -> Plan:
        """With the texts of its summaries, and their true sizes."""
        notes = []
        total = plan.tokens
        for note in plan.notes:
            if note.summary:
                summary = self._summaries.write(components, conversation, note.summary)
                size = SUMMARY_FRAME + tokens.count(summary.entities) + tokens.count(summary.text)
                total += size - note.tokens
                note = replace(note, summary=summary, tokens=size)
            notes.append(note)
        return replace(plan, notes=tuple(notes), tokens=total)

    def _measure(self, request: Request, analyses: list[Analysis] | None) -> Conversation:
        messages = request.messages
        schemas = request.schemas
        sizes = [analysis.size for analysis in analyses] if analyses else self._analyser.sizes(messages)
        overhead = self._schemas.fill(schemas, lambda gaps: [tokens.schema_size(schemas[i]) for i in gaps])
        return Conversation(messages, sizes, tokens.PER_REPLY + sum(overhead))


def _is_worth_remembering(request: Request, policy: Policy, ledger: Ledger) -> bool:
    conversation = ledger.conversation
    cache = ledger.model.cache
    if len(conversation) == conversation.head:
        return False
    if cache:
        return request.stored or conversation.total >= cache.minimum / 2
    return request.stored or (policy.algorithm == "auto" and conversation.total >= REMEMBERED_WITHOUT_CACHE)


def _context(request: Request, options: Options, ledger: Ledger, features: Features, asks: tuple[Ask, ...]) -> Context:
    conversation = ledger.conversation
    room = options.model.room(request.output)
    capacity = options.model.capacity(request.output)
    budget = options.budget or UNLIMITED
    if conversation.total > budget:
        budget = int(budget * BUDGET_MARGIN)
    return Context(
        conversation,
        features,
        options.policy,
        ledger,
        ceiling=budget if capacity is None else min(capacity, budget),
        may_cut_question=options.model.truncates,
        room=UNLIMITED if room is None else room,
        state=ledger.previous.state if ledger.previous else PolicyState(),
        can_ask=options.answers_asks and options.policy.ask and request.can_ask,
        asks=asks,
        compacts=request.compacts,
    )


def _may_rank(context: Context) -> bool:
    conversation = context.conversation
    is_long = conversation.total > min(context.limit, context.policy.min_history)
    return is_long and context.policy.algorithm in ("auto", "dycp") and len(conversation.turns) > 1


def _must_stay_whole(request: Request, options: Options, context: Context) -> bool:
    """A client that goes on from a stored response by its id has only what the provider was sent."""
    if not request.stored or context.asks or context.conversation.total > context.limit:
        return False
    # A repeated opening message is no proof that the client resends its history.
    resends = context.previous is not None and context.previous.length > context.conversation.head + 1
    return not (resends and options.prunes_stored)


def _share_without_winnow(pruned: Pruned) -> float:
    """How much of this call would have been made anyway. Whatever is read again is put down to its having been cut."""
    if pruned.asks or pruned.plan.rereads:
        return 0.0
    return max(0.0, 1 - pruned.decision.state.reread / pruned.conversation.total)


def _settled(pruned: Pruned, usage: Usage | None) -> tuple[Bill, Previous]:
    """A call's bill, and the call as the next one will see it."""
    ledger = pruned.ledger
    bill, balance = ledger.settle(pruned.plan, pruned.marked, usage)
    if bill.cost_without:
        bill = replace(bill, cost_without=bill.cost_without * _share_without_winnow(pruned))
    if pruned.asks:
        balance = replace(balance, direct=ledger.balance.direct)
    ancestors = ledger.previous.ancestors if ledger.previous else ()
    length = len(pruned.conversation)
    return bill, Previous(pruned.options.time, balance, pruned.decision.state, pruned.plan, length, ancestors=ancestors)


def _ledger(request: Request, options: Options, conversation: Conversation) -> Ledger:
    model = options.model.for_request(request.cache_ttl, request.marks_cache)
    return Ledger(conversation, model, client_marks=request.marks_cache, service_tier=request.service_tier)
