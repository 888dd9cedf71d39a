"""`auto`: hold the forwarded prefix steady, add what the question needs, and cut only when a cut pays."""

from dataclasses import replace

from gateway.conversation import Plan
from gateway.models.model import PromptCache
from gateway.policies.auto.cut import Cut
from gateway.policies.auto.draft import Draft
from gateway.policies.auto.recall import Needs
from gateway.policies.base import Job
from gateway.policies.selection import Selection
from gateway.state.plans import Precedent

# A cut that leaves more than this share of a request saves too little to risk the answer for.
WORTHWHILE = 0.75
# A cut is paid for from savings already made, plus this share of what the conversation would have cost: just under 5%.
ADVANCE = 0.048


def auto(job: Job) -> Plan:
    conversation, ledger = job.conversation, job.ledger
    fits = conversation.total <= job.limit
    if fits and conversation.total < job.policy.min_history:
        return Plan.whole(conversation, "short")
    base = Selection(job)
    if fits and conversation.total - base.tokens < job.policy.min_history:
        return Plan.whole(conversation, "short")
    needs = Needs(job, base.room)
    if fits and needs.everything:
        return Plan.whole(conversation, "the question is about the whole conversation")

    cache, before = ledger.model.cache, ledger.precedent
    if ledger.cold or not (cache and before and before.plan):
        plan, reason = _cut_at_once(job, base, needs, ledger.cold or "the client trimmed its history")
    elif held := _hold(job, base, needs, before, before.plan):
        plan, reason = _weigh(job, cache, held, Cut(job, base, needs), needs, before.length)
    else:
        plan, reason = _cut_at_once(job, base, needs, "the earlier plan no longer serves")
    return replace(plan, reason=reason, scores=needs.scores)


def _cut_at_once(job: Job, base: Selection, needs: Needs, why: str) -> tuple[Plan, str]:
    plan, total = Cut(job, base, needs).plan(), job.conversation.total
    if total <= job.limit and plan.tokens > WORTHWHILE * total:
        return Plan.whole(job.conversation, ""), "a cut would save little"
    return plan, f"cut: {why}"


def _hold(job: Job, base: Selection, needs: Needs, before: Precedent, plan: Plan) -> Plan | None:
    """The previous plan, all that is new, and what the question needs besides. None if that does not fit."""
    # The digest and the standing instructions are lost with their host, when the client has rewritten that.
    if len(plan.kept) < before.length and not any(note.digest for note in plan.notes):
        return None
    selection = base.copy()
    if not selection.add([*plan.kept, *range(before.length, len(job.conversation))], "held", cuts=plan.excerpts):
        return None
    draft = Draft(job, selection, needs.outline.observations, plan.notes)
    draft.recall(needs.wants if needs.outline.task >= before.length else needs.repeated, needs.outline.task)
    return draft.plan() if draft.complete and draft.room >= 0 else None


def _weigh(job: Job, cache: PromptCache, held: Plan, cut: Cut, needs: Needs, new: int) -> tuple[Plan, str]:
    """The cost rule: cut once the tokens that a cut would drop have cost as much to read as the cut would to write."""
    ledger, estimate = job.ledger, cut.estimate()
    balance, holding, cutting = ledger.balance, ledger.cost(held), ledger.cost(estimate)
    # Had the cut been made earlier, this turn would have read less, but written again what the question needs.
    again = cut.recalled - sum(note.tokens for note in held.notes if note.host >= new)
    rent = cache.read * (held.tokens - estimate.tokens) - (cache.write - cache.read) * max(again, 0)
    ledger.rent = max(0, balance.rent + rent)
    # Once a chat no longer goes whole, its next question may need a large recall before anything has been saved.
    changed = held.changes(job.conversation)
    reserve = 0 if changed or needs.outline.is_agent else cache.write * job.policy.recall_tokens
    # An agent recalls next to nothing, and has been paying to read its history since long before it could be cut.
    overdue = needs.outline.is_agent and not balance.cut
    if cutting - holding > ledger.rent and not overdue:
        return held, "held: a cut would not pay yet"
    if estimate.tokens > WORTHWHILE * held.tokens and (cutting >= holding or not changed):
        return held, "held: a cut would save little"
    risked = cutting + reserve
    if risked > holding and balance.spent + risked > (1 + ADVANCE) * (balance.direct + ledger.direct):
        return held, "held: savings would not cover a cut"
    ledger.rent = 0
    return cut.plan(), "cut: it pays"
