"""Conversations turn by turn through a policy, with the bill that a provider would send."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gateway.audit.wording import UNKNOWN, counted, dollars, money_saved, percent, table
from gateway.config.policy import Policy
from gateway.config.settings import Config
from gateway.conversation import Message, digest
from gateway.errors import ContextOverflow, InvalidRequest
from gateway.pruner import Pruner
from gateway.replay.terms import Terms, calls_upstream, named_policy
from gateway.replay.transcripts import Entry

# A request is known again in a later one by this many messages before its last, which a client may rewrite.
_ANCHOR = 8
DEFAULT_GAP = 30.0
DEFAULT_POLICIES = ("auto", "dycp", "acm", "recent")


@dataclass(frozen=True, slots=True)
class Turn:
    """The request that an entry's first `length` messages made."""

    entry: Entry
    length: int
    time: float
    terms: Terms


@dataclass
class Outcome:
    """Of one policy. Requests that it refused, or that have no price, are left out of both sides of the bill."""

    policy: str
    requests: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost: float | None = None
    cost_without: float | None = None
    unpriced_requests: int = 0
    too_long: int = 0
    """Refused by Winnow, or sent although the model cannot take them."""

    def add(self, pruner: Pruner, policy: Policy, turn: Turn) -> None:
        request = replace(turn.entry.request, messages=turn.entry.request.messages[: turn.length])
        self.requests += 1
        try:
            pruned = pruner.plan(request, turn.terms.options(policy, turn.time))
        except ContextOverflow:
            self.too_long += 1
            return
        bill, room = pruner.settle(pruned, None), turn.terms.model.room(request.output)
        self.too_long += room is not None and pruned.plan.tokens > room
        self.tokens_in += pruned.conversation.total
        self.tokens_out += pruned.plan.tokens
        if bill.cost is None or bill.cost_without is None:
            self.unpriced_requests += 1
        else:
            self.cost, self.cost_without = (self.cost or 0) + bill.cost, (self.cost_without or 0) + bill.cost_without


def chosen_policies(config: Config, asked: Sequence[str], terms: Iterable[Terms]) -> list[Policy]:
    """`off` comes first, as what the others are compared with."""
    routes_own = [each.target.policy for each in terms if not calls_upstream(config.policy(each.target.policy))]
    policies = [named_policy(config, name) for name in ("off", *(asked or (*routes_own, *DEFAULT_POLICIES)))]
    for policy in filter(calls_upstream, policies):
        raise InvalidRequest(f"policy '{policy.name}' uses a remote model, and replay sends nothing; choose another")
    return list({policy.fingerprint: policy for policy in policies}.values())


def turns(entries: Iterable[tuple[Entry, Terms]], gap: float | None) -> Iterator[Turn]:
    """Each request once. In a log every request repeats those before it, and those are not sent again.

    `gap` overrides the files' own times.
    """
    replayed: set[bytes] = set()
    step = DEFAULT_GAP if gap is None else gap
    for entry, terms in entries:
        messages = entry.request.messages
        lengths = _lengths(messages)
        earlier = range(len(lengths) - 2, -1, -1) if replayed else ()
        first = next((n + 1 for n in earlier if _anchor(messages, lengths[n]) in replayed), 0)
        sent, times = (entry.time(), entry.times) if gap is None else (None, ())
        time = step * first if sent is None else sent - step * (len(lengths) - first)
        for length in lengths[first:]:
            time = (times and times[length - 1]) or time + step
            yield Turn(entry, length, time, terms)
        replayed.add(_anchor(messages, lengths[-1]))


def _lengths(messages: Sequence[Message]) -> list[int]:
    """A request was sent before each reply, and after the last message if that is none."""
    roles = [*(message.role for message in messages), "assistant"]
    opening = next((i for i, role in enumerate(roles) if role in ("user", "tool")), len(roles))
    return [i for i in range(opening + 1, len(roles)) if roles[i] == "assistant" != roles[i - 1]] or [len(messages)]


def _anchor(messages: Sequence[Message], length: int) -> bytes:
    """Blind to system messages, which some clients change in every request."""
    before = [
        message.key for message in messages[max(0, length - 1 - _ANCHOR) : length - 1] if message.role != "system"
    ]
    return digest(*before or [messages[length - 1].key])


def as_text(outcomes: Sequence[Outcome], terms: Iterable[Terms]) -> str:
    first, headings = outcomes[0], ("policy", "tokens sent", "saved", "bill", "saved", "too long")
    heading = [counted(first.requests, "request"), *map(_described, terms)]
    notes = ["Bills are estimates, of input only and net of prompt caching."]
    if any(outcome.too_long for outcome in outcomes):
        notes.append("Too long: requests that do not fit the model's window, or cannot be cut to the budget.")
    if first.unpriced_requests:
        notes.append(f"The price of {counted(first.unpriced_requests, 'request')} is {UNKNOWN}: name another --model.")
    return "\n\n".join(
        [table([[line] for line in heading], "<"), table([headings, *map(_row, outcomes)], "<>>>>>"), "\n".join(notes)]
    )


def _described(terms: Terms) -> str:
    model = terms.model
    parts = [f"price {UNKNOWN}" if model.price is None else f"${model.price:g} a million input tokens"]
    if model.price:
        parts.append(f"cached reads at {model.cache.read:.2g} of that" if model.cache else "no prompt cache")
    limit = model.max_input or model.window
    parts.append(f"window {limit:,}" if limit else f"window {UNKNOWN}")
    return f"{terms.target.name}: {', '.join(parts)}{f', budget {terms.budget:,}' if terms.budget else ''}"


def _row(outcome: Outcome) -> tuple[str, ...]:
    cost, without = outcome.cost, outcome.cost_without
    saved = money_saved(None if cost is None or without is None else without - cost, without)
    tokens = f"{outcome.tokens_out:,}", percent(outcome.tokens_in - outcome.tokens_out, outcome.tokens_in)
    return outcome.policy, *tokens, dollars(cost, estimated=True), saved, f"{outcome.too_long:,}"
