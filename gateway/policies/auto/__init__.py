"""`auto`: hold the forwarded prefix steady, add what the question needs, and cut only when a cut pays."""

from dataclasses import replace

from gateway.conversation import Plan
from gateway.models.model import PromptCache
from gateway.policies.auto.cut import Cut
from gateway.policies.auto.draft import Draft
from gateway.policies.auto.recall import Needs
from gateway.policies.base import Context, Decision
from gateway.policies.selection import Selection
from gateway.state.plans import PolicyState, Precedent

# A cut that leaves more than this share of a request saves too little to risk the answer for.
WORTHWHILE = 0.75
# A cut is paid for from savings already made, plus this share of what the conversation would have cost: just under 5%.
ADVANCE = 0.048


def auto(context: Context) -> Decision:
    conversation, ledger = context.conversation, context.ledger
    fits = conversation.total <= context.limit
    if fits and conversation.total < context.policy.min_history:
        return Decision(Plan.whole(conversation, "short"))
    base = Selection(context)
    if fits and conversation.total - base.tokens < context.policy.min_history:
        return Decision(Plan.whole(conversation, "short"))
    needs = Needs(context, base.room)
    if fits and needs.everything:
        return Decision(Plan.whole(conversation, "the question is about the whole conversation"))

    rent = 0.0
    cache, before = ledger.model.cache, ledger.precedent
    if ledger.cold or not (cache and before and before.plan):
        plan, reason = _cut_at_once(context, base, needs, ledger.cold or "the client trimmed its history")
    elif held := _hold(context, base, needs, before, before.plan):
        plan, reason, rent = _weigh(context, cache, held, Cut(context, base, needs), needs, before)
    else:
        plan, reason = _cut_at_once(context, base, needs, "the earlier plan no longer serves")
    return Decision(replace(plan, reason=reason, scores=needs.scores), PolicyState(rent))


def _cut_at_once(context: Context, base: Selection, needs: Needs, why: str) -> tuple[Plan, str]:
    plan, total = Cut(context, base, needs).plan(), context.conversation.total
    if total <= context.limit and plan.tokens > WORTHWHILE * total:
        return Plan.whole(context.conversation, ""), "a cut would save little"
    return plan, f"cut: {why}"


def _hold(context: Context, base: Selection, needs: Needs, before: Precedent, plan: Plan) -> Plan | None:
    """The previous plan, all that is new, and what the question needs besides. None if that does not fit."""
    # The digest and the standing instructions are lost with their host, when the client has rewritten that.
    if len(plan.kept) < before.length and not any(note.digest for note in plan.notes):
        return None
    selection = base.copy()
    if not selection.add([*plan.kept, *range(before.length, len(context.conversation))], "held", cuts=plan.excerpts):
        return None
    draft = Draft(context, selection, needs.outline.observations, plan.notes)
    draft.recall(needs.wants if needs.outline.task >= before.length else needs.repeated, needs.outline.task)
    return draft.plan() if draft.complete and draft.room >= 0 else None


def _weigh(
    context: Context, cache: PromptCache, held: Plan, cut: Cut, needs: Needs, before: Precedent
) -> tuple[Plan, str, float]:
    """The cost rule: cut once the tokens that a cut would drop have cost as much to read as the cut would to write."""
    ledger, estimate = context.ledger, cut.estimate()
    balance, holding, cutting = ledger.balance, ledger.cost(held), ledger.cost(estimate)
    # Had the cut been made earlier, this turn would have read less, but written again what the question needs.
    again = cut.recalled - sum(note.tokens for note in held.notes if note.host >= before.length)
    rent = cache.read * (held.tokens - estimate.tokens) - (cache.write - cache.read) * max(again, 0)
    rent = max(0, before.account.state.rent + rent)
    # Once a chat no longer goes whole, its next question may need a large recall before anything has been saved.
    changed = held.changes(context.conversation)
    reserve = 0 if changed or needs.outline.is_agent else cache.write * context.policy.recall_tokens
    # An agent recalls next to nothing, and has been paying to read its history since long before it could be cut.
    overdue = needs.outline.is_agent and not balance.cut
    if cutting - holding > rent and not overdue:
        return held, "held: a cut would not pay yet", rent
    if estimate.tokens > WORTHWHILE * held.tokens and (cutting >= holding or not changed):
        return held, "held: a cut would save little", rent
    risked = cutting + reserve
    if risked > holding and balance.spent + risked > (1 + ADVANCE) * (balance.direct + ledger.direct):
        return held, "held: savings would not cover a cut", rent
    return cut.plan(), "cut: it pays", 0
