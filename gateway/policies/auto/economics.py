"""The cost rule: when a cut pays, and how much of the cached prefix it should leave alone.

Tokens that a cut would drop pay rent, since each request reads them from the cache. A cut costs the writing of all
that follows its first change. So cut where the rent paid so far most exceeds that cost. This is the rule for renting
or buying skis: it never pays more than twice the least, however long the conversation turns out to be.
"""

import numpy as np

from gateway.conversation import Plan
from gateway.models.model import PromptCache
from gateway.policies.auto import tuning
from gateway.policies.auto.classify import Counts, Kind, Mask
from gateway.policies.auto.cut import Cut
from gateway.policies.auto.recall import need
from gateway.policies.base import Context
from gateway.search.question import own_words

# So many of the newest user messages show how often this conversation looks things up.
_SAMPLE = 16
# The share of its allowance that a look-up writes, since some of what it needs is already held (LoCoMo).
_RECALLED_SHARE = 0.6
_NEARLY_FREE = 0.01


def saves_enough(before: int, after: float) -> bool:
    """A cut that saves less is not worth any risk to the answer."""
    return before - after >= max(tuning.LEAST_SAVING, tuning.LEAST_SAVING_SHARE * before)


def best_start(context: Context, cache: PromptCache, held: Plan, cut: Cut, new: int) -> int | None:
    """The message from which a cut pays best, or None if none pays yet. Those from `new` on are not yet cached."""
    conversation = context.conversation
    in_place = np.array(held.sizes(conversation))
    forwarded = in_place.copy()
    dropped = np.maximum(in_place - cut.sizes, 0)
    rent = dropped * _idle(cut)
    for note in held.notes:
        forwarded[note.host] += note.tokens
        if note.kind == "recall" and note.host < new:
            unwanted = note.tokens - conversation.size(set(note.quoted).intersection(context.state.wanted))
            dropped[note.host] += unwanted
            rent[note.host] += unwanted * (cut.messages.now - cut.messages.requests[note.host])
    forwarded[new:] = 0

    savings = _from_each(dropped)
    if not saves_enough(held.tokens, held.tokens - savings[0]):
        return None
    uncached = _from_each(forwarded)
    if cache.at_breakpoints:
        # Such a cache has no entry in the middle of the history.
        uncached[:] = uncached[conversation.head]
    rewriting = (cache.write - cache.read) * (uncached - savings) - cache.read * savings
    profit = cache.read * _from_each(rent) * _net_share(context, cache, held, cut, int(savings[0])) - rewriting
    worthwhile = savings >= max(tuning.LEAST_SAVING, tuning.LEAST_SAVING_SHARE * held.tokens)
    profit[~(worthwhile & _may_start(context, held, cut))] = -np.inf
    start = int(profit.argmax())
    return start if profit[start] >= 0 else None


def is_covered(context: Context, cache: PromptCache, held: Plan, plan: Plan, cut: Cut) -> bool:
    """Whether the savings so far, and a small advance, would pay for the cut if the conversation ended with it."""
    ledger = context.ledger
    cost = ledger.cost(plan)
    if not held.changes(context.conversation) and cut.outline.folded.any() and not cut.working.expired:
        # Once a chat no longer goes whole, its next question may need a large recall before anything has been saved.
        cost += cache.write * cut.recall_tokens
    if cost <= ledger.cost(held):
        return True
    # With no price the cost is the user's wait, and no advance is taken on that.
    advance = tuning.ADVANCE if ledger.model.price or cache.read > _NEARLY_FREE else 0
    return ledger.balance.spent + cost <= (1 + advance) * (ledger.balance.direct + ledger.direct)


def _from_each(values: np.ndarray) -> np.ndarray:
    """For each place, the sum from there to the end."""
    return np.cumsum(values[::-1])[::-1]


def _idle(cut: Cut) -> Counts:
    """For how many requests each message could have been abridged."""
    messages = cut.messages
    idle: Counts = messages.requests[cut.outline.recent] - messages.requests
    for edit in cut.working.finished:
        idle[edit.start] = messages.now - messages.requests[edit.start] - tuning.FINISHED_AGE
    for index in cut.working.expired:
        idle[index] = messages.now - cut.working.expiry[index]
    return np.maximum(idle, 1)


def _net_share(context: Context, cache: PromptCache, held: Plan, cut: Cut, dropped: int) -> float:
    """What a cut really saves on each request, as a share of the rent.

    It is less by what recalls, asks and re-reads cost, and more if the cut takes the prompt under a price tier.
    """
    ledger = context.ledger
    remaining = held.tokens - dropped
    cheaper = remaining * (ledger.rate(held.tokens) / ledger.rate(remaining) - 1)
    abridged = context.conversation.total - remaining
    toll = cache.write * _fetched_per_request(context, cut)
    return max(0, 1 - toll / max(cache.read * abridged, 1)) + cheaper / dropped


def _fetched_per_request(context: Context, cut: Cut) -> float:
    """As seen since the first cut, or before that as the latest questions suggest."""
    state = context.state
    if state.requests >= _SAMPLE:
        return state.fetched / state.requests
    if cut.outline.lists_every_turn:
        return 0
    conversation = context.conversation
    needs = [need(own_words(conversation.messages[index].content)) for index in conversation.indexes("u")[-_SAMPLE:]]
    return _RECALLED_SHARE * cut.recall_tokens * sum(needs) / len(needs)


def _may_start(context: Context, held: Plan, cut: Cut) -> Mask:
    """An outline is held whole or not at all, and the first cut must start where its explanation can go."""
    allowed = np.ones(len(context.conversation), bool)
    explained = len(allowed)
    for note in held.notes:
        ends = [note.host, *(index for start, stop in note.covers for index in (start, stop - 1))]
        allowed[min(ends) + 1 : max(ends) + 1] = False
        if note.explains:
            explained = note.host
    allowed[: explained + 1] &= cut.messages.among(Kind.TYPED, Kind.PASTE)[: explained + 1]
    allowed[0] = True
    return allowed
