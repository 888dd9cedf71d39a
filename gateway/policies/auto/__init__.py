"""`auto`: abridge what is bulky and old, mark it, and hold the forwarded prefix steady until a cut pays.

1. Every message arrives whole, or abridged under its number, or inside a marked range of numbers.
2. All forwarded text comes from this request. What is stored is positions and hashes.
3. A message's kind is told by its form, and a wrong guess costs savings, never content.
4. A tool's text never gains a user's authority, and an assistant's message is never altered in its place.
5. Between cuts, each request extends the one before byte for byte.

`classify` says what each message is. `outline` and `working_set` say what may be abridged, and `recall` what is wanted
back. `cut` makes a plan of those in a `draft`, and `economics` says when. `tuning` holds every threshold.
"""

from dataclasses import replace
from itertools import chain, count

from gateway.conversation import Note, Plan, Summary
from gateway.policies import notes
from gateway.policies.auto import tuning
from gateway.policies.auto.classify import Mask, listed, traits_of
from gateway.policies.auto.cut import Cut
from gateway.policies.auto.draft import Draft
from gateway.policies.auto.economics import best_start, is_covered, saves_enough
from gateway.policies.auto.outline import allowance
from gateway.policies.auto.recall import asked_for, ranked, recall_allowance, spare_tokens, with_room_for_the_best
from gateway.policies.auto.working_set import read_again
from gateway.policies.base import Context, Decision
from gateway.policies.selection import Selection
from gateway.search.question import asks_for_everything
from gateway.state.plans import PolicyState

TAG = "recall"
MOST_ASKS = 2
# For a range, where the policy names a model to write them.
_ENTITY_TOKENS = 100
_SUMMARY_TOKENS = 200


def auto(context: Context) -> Decision:
    conversation = context.conversation
    policy = context.policy
    fits = conversation.total <= context.limit
    if fits and conversation.total < policy.min_history:
        return Decision(Plan.whole(conversation, "short"), context.state)
    required = Selection(context)
    earlier = context.previous.plan if context.previous else None
    if fits and conversation.total - required.tokens < policy.min_history and not (earlier and earlier.notes):
        return Decision(Plan.whole(conversation, "short"), context.state)

    rereads, asked = _newly_wanted(context)
    if fits and 2 * conversation.size(asked) > conversation.history:
        # That is no want of particular messages, so it is not remembered as one.
        return Decision(Plan.whole(conversation, "whole: the model asked for most of it"), _wanting(context, [], []))
    state = _wanting(context, rereads, asked)
    if fits and len(context.asks) >= MOST_ASKS:
        return Decision(Plan.whole(conversation, "whole: the model asked twice"), state)
    everything = context.compacts or _is_about_everything(context)
    if fits and everything and not context.compacts and "t" not in conversation.shape:
        return Decision(Plan.whole(conversation, "the question is about the whole conversation"), state)
    may_ask = context.can_ask and not everything and len(context.asks) < MOST_ASKS
    context = replace(context, state=state, can_ask=may_ask)
    plan, state = _hold_or_cut(context, required, [*rereads, *asked], everything)
    if plan.tag and not may_ask:
        plan = _withdrawn(context, plan)
    return Decision(replace(plan, rereads=len(rereads), scores=context.features.scores), _tallied(context, state, plan))


def _newly_wanted(context: Context) -> tuple[list[int], list[int]]:
    """The results that this request reads again, and the messages that the model has just asked for."""
    previous = context.previous
    if not (previous and previous.plan):
        return [], []
    rereads = read_again(context.conversation, previous.plan, previous.length)
    asked = asked_for(context, context.asks[-1], previous.plan.whole_messages()) if context.asks else []
    return rereads, asked


def _wanting(context: Context, rereads: list[int], asked: list[int]) -> PolicyState:
    """Those are wanted from now on."""
    state = context.state
    if not (rereads or context.asks):
        return state
    newest_first = dict.fromkeys([*asked, *rereads, *reversed(state.wanted)])
    return replace(
        state,
        wanted=tuple(reversed(newest_first)),
        asks=state.asks + 1 if context.asks else state.asks,
        fetched=state.fetched + context.conversation.size(rereads),
        reread=state.reread + context.conversation.size(rereads),
    )


def _is_about_everything(context: Context) -> bool:
    conversation = context.conversation
    is_newest = conversation.shape.rstrip("s").endswith("u")
    return is_newest and asks_for_everything(conversation.messages[conversation.question].content)


def _care(context: Context) -> float:
    steps = context.state.asks if context.can_ask else context.state.asks + 1
    return min(1 + tuning.CARE_STEP * steps, tuning.MOST_CARE)


def _hold_or_cut(
    context: Context, required: Selection, urgent: list[int], everything: bool
) -> tuple[Plan, PolicyState]:
    conversation = context.conversation
    ledger = context.ledger
    state = context.state
    previous = context.previous
    reviewed = replace(state, reviewed=conversation.total)

    def cut() -> Cut:
        return Cut(_leaving_room(context), required, urgent, _care(context), _free_tag(context), everything)

    # Within one request the plan is held even without a cache, so that the model keeps what it had.
    cold = "" if context.asks else ledger.cold
    held = None
    if previous and previous.plan and not cold:
        held = _held(context, previous.plan, previous.length, urgent, everything)
    if not (held and previous):
        was_cached = previous.plan if previous and not ledger.cold else None
        plan = cut().plan(f"cut: {cold or 'the earlier plan no longer serves'}", was_cached)
        if conversation.total <= context.limit and not saves_enough(conversation.total, plan.tokens):
            return Plan.whole(conversation, "a cut would save little"), reviewed
        return _described(context, plan), reviewed

    cache = ledger.model.cache
    is_due = abs(conversation.total - state.reviewed) >= tuning.REVIEW_EVERY
    is_due = is_due or ("t" in conversation.shape and conversation.shape.replace("s", "").endswith("au"))
    if not (cache and is_due) or everything or context.asks:
        return held, state
    candidate = cut()
    start = best_start(context, cache, held, candidate, previous.length)
    if start is None:
        return held, reviewed
    plan = candidate.plan("cut: it pays", held, start)
    if plan.tokens < held.tokens and is_covered(context, cache, held, plan, candidate):
        return _described(context, plan), reviewed
    return replace(held, reason="held: savings would not cover a cut"), reviewed


def _held(context: Context, plan: Plan, new: int, urgent: list[int], everything: bool) -> Plan | None:
    """The earlier plan, the messages from `new` on, and whatever else is wanted. None if only a cut can give that."""
    conversation = context.conversation
    reason = "held: the model asked" if context.asks else "held: a cut would not pay yet"
    if len(plan.kept) == new and not (plan.notes or plan.excerpts or plan.stubs):
        return Plan.whole(conversation, reason) if conversation.total <= context.limit else None
    if plan.tag and any(plan.tag in traits.tags for traits in traits_of(conversation, new)):
        return None
    limit = context.limit - (notes.WITHDRAWAL_TOKENS if plan.tag and not context.can_ask else 0)
    draft = Draft(context, plan.stubs, limit)
    if not (draft.hold(plan, new) and draft.place(range(new, len(conversation)), "held")):
        return None
    hidden = draft.hidden()
    if not all(draft.bring_back(index) for index in urgent if hidden[index]):
        return None
    hidden[urgent] = False
    for index in filter(hidden.__getitem__, reversed(context.state.wanted)):
        draft.bring_back(index)
        hidden[index] = False
    # A client that rewrites its newest message would take these away with it on every turn.
    if new < conversation.question and conversation.shape[new] == "u":
        draft.settle_recall(new)
    if everything:
        for index in listed(hidden):
            if conversation.shape[index] != "t":
                draft.recall_words(index)
    elif conversation.question >= new:
        hidden[list(plan.stubs)] = False
        if hidden.any() and not _recall(context, draft, plan, hidden):
            return None
    return draft.plan(reason, plan.tag, explains=False)


def _recall(context: Context, draft: Draft, held: Plan, hidden: Mask) -> bool:
    """For a new question. False if the limit leaves no room for what it needs."""
    care = _care(context)
    outlined = sum(note.tokens for note in held.notes if note.kind == "outline")
    lists_every_turn = any(note.labelled for note in held.notes if note.kind == "outline")
    within = recall_allowance(context, allowance(context, lists_every_turn) - outlined, care)
    groups = ranked(context, hidden, within, care, spare_tokens(context, held.tokens, lists_every_turn))
    within = with_room_for_the_best(context, groups, within)
    if within > draft.room and context.conversation.size(chain.from_iterable(groups)) > draft.room:
        return False
    draft.recall(groups, within, in_place=False)
    return True


def _free_tag(context: Context) -> str:
    """The tag for an invitation: one that the conversation does not use itself."""
    if not context.can_ask:
        return ""
    used = frozenset[str]().union(*[traits.tags for traits in traits_of(context.conversation)])
    names = (TAG if number == 1 else f"{TAG}_{number}" for number in count(1))
    return next(name for name in names if name not in used)


def _wants_summary(context: Context) -> bool:
    return not (context.policy.summariser.light and context.policy.entities.light)


def _leaving_room(context: Context) -> Context:
    if not _wants_summary(context):
        return context
    budget = max(1, context.limit - notes.SUMMARY_FRAME - _ENTITY_TOKENS - _SUMMARY_TOKENS)
    return replace(context, policy=context.policy.model_copy(update={"budget": budget}))


def _described(context: Context, plan: Plan) -> Plan:
    """With ACM's entities and summary for the longest range that is left out, if the policy has a model for those."""
    if not _wants_summary(context) or any(note.summary for note in plan.notes):
        return plan
    ranges = [run for note in plan.notes for run in notes.left_out(note.covers, (*note.quoted, *note.labelled))]
    if not ranges:
        return plan
    first, last = max(ranges, key=lambda run: run[1] - run[0])
    summary = Summary((first, last + 1), (first, last + 1), _ENTITY_TOKENS, _SUMMARY_TOKENS)
    added = notes.summary_note(context.conversation, plan.kept, summary)
    tokens = plan.tokens + sum(note.tokens for note in added)
    return replace(plan, notes=(*added, *plan.notes), tokens=tokens) if tokens <= context.limit else plan


def _withdrawn(context: Context, plan: Plan) -> Plan:
    """With a line at the end that takes the invitation back, so that the cache still holds."""
    conversation = context.conversation
    hosts = (i for i in reversed(plan.kept) if conversation.shape[i] in "ut" and conversation.messages[i].editable)
    line = Note("withdrawal", next(hosts), notes.WITHDRAWAL_TOKENS, after=True)
    if line in plan.notes:
        return replace(plan, withdrawn=True)
    return replace(plan, notes=(*plan.notes, line), tokens=plan.tokens + line.tokens, withdrawn=True)


def _tallied(context: Context, state: PolicyState, plan: Plan) -> PolicyState:
    """Counts what being cut has cost this request."""
    if not plan.notes:
        return state
    previous = context.previous
    held = previous.plan.notes if previous and previous.plan else ()
    # A new recall is the last note, or the one before a withdrawal.
    added = set(plan.notes[-2:]).difference(held[-2:])
    recalled = sum(note.tokens for note in added if note.kind == "recall")
    since_cut = 0 if plan.reason.startswith("cut") else state.since_cut + 1
    return replace(state, requests=state.requests + 1, fetched=state.fetched + recalled, since_cut=since_cut)
