"""Conversations turn by turn through a policy, with the bill that a provider would send."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from gateway.apis.base import Request, WireMessage
from gateway.config.files import parse_tokens
from gateway.config.policy import Policy, load_policy
from gateway.config.routes import Target, resolve
from gateway.config.settings import Config, home
from gateway.engine import Engine, Options, Pruned
from gateway.errors import ContextOverflow
from gateway.models.known import known_model
from gateway.models.model import Model, Usage
from gateway.pruner import Pruner
from gateway.replay.billing import Density, Logged, Provider, forwarded_text, lines_in, replaced_lines, reread
from gateway.replay.transcripts import SavedRequest, Transcript
from gateway.search import tokens

DEFAULT_GAP = 30.0
# An agent that has read twice and still cannot see the text is taken to edit without it.
MOST_REREADS = 2

# So many usually include a few large results, which show the model's density.
_OPENING_REQUESTS = 12
_OFF = Policy(name="off", algorithm="off")
_PER_MILLION = 1e6


@dataclass(frozen=True)
class Destination:
    """A model, with its route and the budget that applies to it."""

    target: Target
    budget: int | None

    @classmethod
    def of(cls, config: Config, model: str, budget: str | None) -> "Destination":
        """Planning needs no route: a model's limits and prices may be known without one."""
        target = resolve(config.routes, model) or Target(name=model, model=model)
        limits = [limit for limit in (target.budget, parse_tokens(budget, "--budget")) if limit]
        return cls(target, min(limits, default=None))

    @cached_property
    def model(self) -> Model:
        return known_model(self.target)

    def options(self, policy: Policy, time: float, answers_asks: bool = True) -> Options:
        scope = self.target.name.encode(errors="replace")
        return Options(policy, self.model, self.budget, scope, time, answers_asks)


def named_policy(config: Config, reference: str) -> Policy:
    """One that the configuration knows, or a file."""
    return config.policies.get(reference.strip().lower()) or load_policy(reference, Path())


def calls_upstream(policy: Policy) -> bool:
    return "remote" in (policy.encoder.kind, policy.summariser.kind)


@contextmanager
def forgetful_pruner(config: Config, policies: Collection[Policy]) -> Iterator[Pruner]:
    """It keeps plans and embeddings in memory only, so a run leaves no trace of the conversations."""
    with ExitStack() as stack:
        remote = None
        if any(map(calls_upstream, policies)):
            # The HTTP client takes longer to import than most files take to prune.
            from gateway.proxy.transports.dispatch import remote_models

            remote = stack.enter_context(remote_models(config))
        pruner = Pruner(None, home() / "cache", remote)
        for policy in policies:
            pruner.load(policy)
        yield pruner


@dataclass(frozen=True)
class Turn:
    """A saved request, ready to be planned."""

    saved: SavedRequest
    request: Request
    """With a stand-in for the agent's own prompt, where the log leaves that out."""
    destination: Destination
    time: float
    continues: bool
    """Its messages extend those of the turn before."""
    scope: bytes
    """Keeps its conversation's plans apart, so that no result depends on what else was replayed."""

    def options(self, policy: Policy) -> Options:
        options = self.destination.options(policy, self.time)
        options = replace(options, scope=options.scope + self.scope)
        cache = options.model.cache
        usage = self.saved.usage
        if cache is None or (usage and usage.cached is not None):
            return options
        # Nothing will show whether a prefix outlasted its pause, so it lasts just as long as the provider promises.
        return replace(options, model=replace(options.model, cache=replace(cache, max_ttl=None)))


@dataclass
class PolicyOutcome:
    """The totals of one policy. A request that it refused, or that has no price, is on neither side of the bill."""

    policy: str
    requests: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost: float | None = None
    """Of the input."""
    cost_without: float | None = None
    output_cost: float = 0.0
    output_cost_without: float = 0.0
    unpriced_requests: int = 0
    too_long: int = 0
    """Refused by Winnow, or sent although the model cannot take them."""
    edits: int = 0
    blind_edits: int = 0
    """Made while some of the text to be replaced was not in the prompt."""
    rereads: int = 0

    def add(self, other: "PolicyOutcome") -> None:
        for total in fields(self)[1:]:
            more = getattr(other, total.name)
            if more is not None:
                setattr(self, total.name, (getattr(self, total.name) or 0) + more)

    @property
    def bill(self) -> float | None:
        return None if self.cost is None else self.cost + self.output_cost

    @property
    def bill_without(self) -> float | None:
        return None if self.cost_without is None else self.cost_without + self.output_cost_without

    @property
    def saved(self) -> float | None:
        if self.bill is None or self.bill_without is None:
            return None
        return self.bill_without - self.bill

    @property
    def saved_share(self) -> float | None:
        if self.saved is None or not self.bill_without:
            return None
        return self.saved / self.bill_without

    @property
    def edits_in_view(self) -> float | None:
        return 1 - self.blind_edits / self.edits if self.edits else None


@dataclass(frozen=True)
class _Direct:
    """A turn as it went without Winnow."""

    tokens: int
    cost: float | None
    output_tokens: int
    output_cost: float
    logged: Logged | None
    edited_lines: set[str]
    """Those lines of the history that the reply's edits replace."""


def turns(
    engine: Engine, transcript: Transcript, destination_of: Callable[[SavedRequest], Destination], gap: float | None
) -> Iterator[Turn]:
    """`gap` stands in for the file's own times."""
    step = DEFAULT_GAP if gap is None else gap
    time = _start(transcript, step) if gap is None else 0.0
    prompt: list[WireMessage] | None = None
    before: Sequence[bytes] = ()
    scope = uuid4().bytes
    for saved in transcript.requests:
        destination = destination_of(saved)
        request = saved.parse()
        if prompt is None:
            prompt = _unlogged_prompt(engine, transcript, destination) if transcript.agent else []
        if gap is not None and saved.usage:
            # What the cache had depended on the real pauses.
            saved = replace(saved, usage=Usage(saved.usage.prompt, None, None, {}))
        time = saved.time if saved.time is not None and gap is None else time + step
        continues = saved.messages[: len(before)] == before
        before = saved.messages
        request = replace(request, messages=[*prompt, *request.messages])
        yield Turn(saved, request, destination, time, continues, scope)


def _start(transcript: Transcript, step: float) -> float:
    """Such that the requests with no time lead up to the first that has one."""
    timed = ((index, saved.time) for index, saved in enumerate(transcript.requests) if saved.time is not None)
    index, time = next(timed, (0, 0.0))
    return time - step * (index + 1)


def _unlogged_prompt(engine: Engine, transcript: Transcript, destination: Destination) -> list[WireMessage]:
    """A system message as long as what the provider counted beyond the log. No policy can save on it."""
    density = Density()
    counts = []
    for saved in transcript.requests[:_OPENING_REQUESTS]:
        if saved.usage:
            logged = engine.plan(saved.parse(), destination.options(_OFF, time=0)).conversation.total
            density.observe(logged, saved.usage.prompt)
            counts.append((logged, saved.usage.prompt))
    if not counts:
        return []
    logged, reported = counts[0]
    missing = round(reported / density.estimate(destination.model.scale)) - logged
    return [WireMessage.of("system", " the" * missing)] if missing > 0 else []


@dataclass
class _Run:
    """One conversation under one policy."""

    engine: Engine
    policy: Policy
    provider: Provider = field(default_factory=Provider)
    rereads: list[tuple[int, list[WireMessage]]] = field(default_factory=list)
    """The rounds that the agent would have added, each with its place among the logged messages."""

    def add(self, turn: Turn, direct: _Direct, outcome: PolicyOutcome) -> None:
        if not turn.continues:
            self.rereads.clear()
        outcome.requests += 1
        try:
            pruned = self._call(turn, direct.logged, outcome)
        except ContextOverflow:
            outcome.too_long += 1
            return
        capacity = turn.destination.model.capacity(turn.request.output)
        if capacity is not None and pruned.plan.tokens > capacity:
            outcome.too_long += 1
        outcome.tokens_in += direct.tokens
        if direct.cost is None:
            outcome.unpriced_requests += 1
        else:
            outcome.cost_without = (outcome.cost_without or 0) + direct.cost
        outcome.output_cost_without += direct.output_cost
        if direct.edited_lines:
            outcome.edits += 1
            pruned = self._read_again(turn, direct, pruned, outcome)
        outcome.output_cost += _output_cost(turn, direct.output_tokens, _prompt_tokens(pruned, direct.logged))

    def _call(self, turn: Turn, logged: Logged | None, outcome: PolicyOutcome) -> Pruned:
        messages = list(turn.request.messages)
        for place, added in reversed(self.rereads):
            messages[place:place] = added
        request = replace(turn.request, messages=messages)
        pruned = self.engine.plan(request, turn.options(self.policy))
        usage = self.provider.count(pruned, logged) if logged else None
        cost = self.engine.settle(pruned, usage).cost
        outcome.tokens_out += pruned.plan.tokens
        if cost is not None:
            outcome.cost = (outcome.cost or 0) + cost
        return pruned

    def _read_again(self, turn: Turn, direct: _Direct, pruned: Pruned, outcome: PolicyOutcome) -> Pruned:
        """The agent reads what its edit needs and cannot see. Each read is a further call, and stays in the history."""
        missing = _out_of_view(pruned, direct.edited_lines)
        if missing:
            outcome.blind_edits += 1
        for _ in range(MOST_REREADS):
            if not missing:
                break
            call, result = reread(pruned.conversation, missing, f"reread_{len(self.rereads)}")
            self.rereads.append((len(turn.request.messages), [call, result]))
            try:
                pruned = self._call(turn, _warm(direct.logged), outcome)
            except ContextOverflow:
                self.rereads.pop()
                break
            outcome.rereads += 1
            outcome.output_cost += _output_cost(turn, tokens.size(call), _prompt_tokens(pruned, direct.logged))
            missing = _out_of_view(pruned, missing)
        return pruned


def replay(engine: Engine, conversation: Iterable[Turn], policies: Sequence[Policy]) -> list[PolicyOutcome]:
    """Turn by turn for all the policies, so that a message is analysed once and is still in memory for the next."""
    density = Density()
    runs = [_Run(engine, policy) for policy in policies]
    outcomes = [PolicyOutcome(policy.name) for policy in policies]
    for turn in conversation:
        direct = _direct(engine, turn, density)
        for run, outcome in zip(runs, outcomes, strict=True):
            # A repeated request only brings the plans to where they stood.
            run.add(turn, direct, PolicyOutcome(outcome.policy) if turn.saved.repeated else outcome)
    return outcomes


def _direct(engine: Engine, turn: Turn, density: Density) -> _Direct:
    saved = turn.saved
    scale = turn.destination.model.scale
    options = turn.options(_OFF)
    whole = engine.plan(turn.request, replace(options, scope=options.scope + b" direct"))
    total = whole.conversation.total
    logged = None
    if saved.usage:
        density.observe(total, saved.usage.prompt)
        logged = Logged(saved.usage, total, density.estimate(scale))
    reply = saved.parse_reply()
    output = saved.output_tokens
    if output is None:
        output = round(sum(map(tokens.size, reply)) * scale)
    lines = replaced_lines(reply)
    if lines:
        lines = lines_in(forwarded_text(turn.request.messages, None), lines)
    cost = engine.settle(whole, saved.usage).cost
    return _Direct(total, cost, output, _output_cost(turn, output, _prompt_tokens(whole, logged)), logged, lines)


def _out_of_view(pruned: Pruned, lines: set[str]) -> set[str]:
    if pruned.rewrite is None:
        return set()
    return lines - lines_in(forwarded_text(pruned.request.messages, pruned.rewrite), lines)


def _warm(logged: Logged | None) -> Logged | None:
    """For a call straight after another, which the cache still has unless the client does without one."""
    if logged is None or logged.usage.cached is None:
        return logged
    usage = logged.usage
    if usage.written is None:
        return replace(logged, usage=replace(usage, cached=usage.prompt))
    stored = logged.usage.cached + usage.written
    return replace(logged, usage=replace(usage, cached=stored, written=0, written_long=None))


def _prompt_tokens(pruned: Pruned, logged: Logged | None) -> float:
    """As the provider counts them."""
    return logged.size_of(pruned) if logged else pruned.plan.tokens * pruned.options.model.scale


def _output_cost(turn: Turn, output: int, prompt: float) -> float:
    model = turn.destination.model
    if model.price is None or model.output_price is None:
        return 0.0
    return output * model.output_price * model.rate(prompt, turn.request.service_tier).output / _PER_MILLION
