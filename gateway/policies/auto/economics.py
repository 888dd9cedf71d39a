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
from gateway.policies.auto.outline import PROSE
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
    cached, dropped, rent = _by_message(context, held, cut, new)
    savings = _from_each(dropped)
    if savings.max() < tuning.LEAST_SAVING:
        return None
    uncached = _from_each(cached)
    if cache.at_breakpoints:
        # Such a cache is not relied on for an entry in the middle of the history.
        uncached[:] = uncached[context.conversation.head]
    rewriting = (cache.write - cache.read) * (uncached - savings) - cache.read * savings
    paid = cache.read * _from_each(rent) * _net_share(context, cache, held, cut, int(savings.max()))
    is_task_end = cut.has_question and cut.working.expired
    profit = paid - rewriting * (tuning.TASK_END if is_task_end else 1)

    allowed = _may_start(context, held, cut) & (savings >= tuning.LEAST_SAVING)
    if not held.changes(context.conversation):
        allowed &= savings >= tuning.LEAST_SAVING_SHARE * held.tokens
    if context.ledger.rate(held.tokens) == context.ledger.rate(held.tokens - savings.max()):
        allowed &= rewriting <= _affordable(context, cache, held, cut) + _payback(cache, cut) * savings
    profit[~allowed] = -np.inf
    start = int(profit.argmax())
    return start if profit[start] >= 0 else None


def is_covered(context: Context, cache: PromptCache, held: Plan, plan: Plan, cut: Cut) -> bool:
    """The last check of a cut, on its true cost."""
    extra = context.ledger.cost(plan) - context.ledger.cost(held)
    return extra <= _affordable(context, cache, held, cut) + _payback(cache, cut) * (held.tokens - plan.tokens)


def _by_message(context: Context, held: Plan, cut: Cut, new: int) -> tuple[Counts, Counts, Counts]:
    """The tokens that the cache holds, those that a cut would drop, and how often those have been read in vain."""
    conversation = context.conversation
    messages = cut.messages
    cached = np.array(held.sizes(conversation))
    dropped = np.maximum(cached - cut.sizes, 0)
    idle = _idle(cut)
    if held.notes:
        rounds = ~messages.among(*PROSE)
        idle[rounds] = idle[rounds].clip(max=context.state.since_cut)
    rent = dropped * idle
    returning = (cached == 0) & ~cut.folded
    dropped[returning] = -cut.sizes[returning]
    for note in held.notes:
        cached[note.host] += note.tokens
        if note.kind == "recall" and note.host < new:
            unwanted = note.tokens - conversation.size(set(note.quoted).intersection(context.state.wanted))
            dropped[note.host] += unwanted
            rent[note.host] += unwanted * (messages.now - messages.requests[note.host])
    cached[new:] = 0
    return cached, dropped, rent


def _affordable(context: Context, cache: PromptCache, held: Plan, cut: Cut) -> float:
    """What a cut may cost beyond holding: the savings so far and a small advance, so that no bill ends much higher."""
    ledger = context.ledger
    # With no price the cost is the user's wait, and no advance is taken on that.
    advance = tuning.ADVANCE if ledger.model.price or cache.read > _NEARLY_FREE else 0
    affordable = (1 + advance) * (ledger.balance.direct + ledger.direct) - ledger.balance.spent - ledger.cost(held)
    if not cut.working.expired:
        # A chat's next question may need a recall before anything has been saved.
        recall = tuning.USUAL_RECALL if cut.outline.lists_every_turn else cut.recall_tokens
        affordable -= cache.write * recall
    return max(affordable, 0)


def _payback(cache: PromptCache, cut: Cut) -> float:
    """What each dropped token can be trusted to save. An agent's run seldom ends within a few requests."""
    if not cut.working.expired:
        return 0
    requests_per_task = cut.messages.now / max(len(cut.messages.tasks), 1)
    return min(tuning.PAYBACK, requests_per_task) * cache.read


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
