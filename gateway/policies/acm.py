"""ACM's Algorithm 1: entities of the oldest turns (EEC), a summary of older ones (SMC), the newest unmodified (UNC)."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gateway.conversation import Conversation, Plan, Span, Summary
from gateway.policies.base import Context, Decision
from gateway.policies.notes import SUMMARY_FRAME, summary_note
from gateway.policies.selection import Selection

# Where a policy gives no SM_limit, it is this share of MS_max.
SUMMARY_SHARE = 0.1


@dataclass(frozen=True)
class Window:
    """The algorithm's parameters. Turns are numbered from 0."""

    ms_max: int
    sm_limit: int
    threshold: float
    sm_turns: int
    """The most turns that a summary of SM_limit tokens can cover."""

    def adjust(self, base: int, turns: Sequence[int]) -> tuple[int, range]:
        """Dynamic Context Window Adjustment, for a context that exceeds MS_max.

        `base` is the tokens of Context_B and Q_n, and `turns` those of each turn. Gives p, the first unmodified turn,
        and every p that leaves the summary its room and UNC its threshold.
        """
        # Negated, to rise: unc[p] is minus the tokens of UNC from turn p on, of which the paper makes Context_B a part.
        unc = list(accumulate(turns, initial=-base - sum(turns)))
        # Line 8: the oldest turns are summarised, until the rest fit beside the summary.
        fitting = min(bisect_left(unc, self.sm_limit + SUMMARY_FRAME - self.ms_max), len(turns))
        # Lines 11 to 20: UNC lends its oldest turn's tokens to EEC for as long as it stays at the threshold or above.
        lent = max(fitting, bisect_right(unc, -self.threshold * self.ms_max) - 1)
        # Line 10: it does so only once the summary has outgrown its limit.
        return lent if fitting > self.sm_turns else fitting, range(fitting, lent + 1)

    def summarised(self, p: int) -> range:
        """Line 16: SMC has the turns from m to p, and EEC those before."""
        return range(max(0, p - self.sm_turns), p)

    @property
    def stride(self) -> int:
        """Half of what UNC may lend. A steady plan gives one half to EEC, and lets UNC grow into the other."""
        return max(0, int((1 - self.threshold) * self.ms_max) - self.sm_limit - SUMMARY_FRAME) // 2


def acm(context: Context) -> Decision:
    conversation = context.conversation
    policy = context.policy
    ms_max = context.limit
    sm_limit = policy.summary_tokens or int(ms_max * SUMMARY_SHARE)
    window = Window(ms_max, sm_limit, policy.threshold, max(1, sm_limit // policy.summary_tokens_per_turn))
    if conversation.total <= ms_max:
        whole = Plan.whole(conversation, "fits")
        if conversation.total <= policy.threshold * ms_max or policy.summariser.light:
            return Decision(whole)
        turns = _sizes(conversation, ())
        _, allowed = window.adjust(ms_max - sum(turns), turns)
        return Decision(whole, upcoming=_upcoming(context, window, allowed[-1]))

    selection = Selection(context)
    p, allowed = window.adjust(selection.tokens, _sizes(conversation, selection.kept))
    # The paper moves p for every question, which would defeat a prompt cache and need a new summary each time.
    steady = [turn for turn in _milestones(context, window) if turn in allowed]
    if steady:
        p = steady[-1]
    if not selection.add(range(_span(conversation, range(p, p))[0], len(conversation)), "recent"):
        p = bisect_left(conversation.starts, selection.add_newest("recent", selection.room - sm_limit - SUMMARY_FRAME))
    room = selection.room - SUMMARY_FRAME
    if room <= 0:
        return Decision(selection.plan("over the limit"))

    smc = _span(conversation, window.summarised(p))
    eec = (conversation.head, smc[0])
    summary_tokens = min(sm_limit, room)
    entity_tokens = min(room - summary_tokens, window.stride if steady else room)
    notes = summary_note(conversation, selection.kept, Summary(eec, smc, entity_tokens, summary_tokens))
    upcoming = _upcoming(context, window, p) if steady and not policy.summariser.light else ()
    return Decision(selection.plan("over the limit", notes), upcoming=upcoming)


def _sizes(conversation: Conversation, kept: Iterable[int]) -> list[int]:
    """Of each turn, less what is kept in any case, up to the last turn that has something left."""
    sizes = list(conversation.tokens)
    for index in kept:
        sizes[index] = 0
    turns = [sum(sizes[turn.start : turn.stop]) for turn in conversation.turns]
    while turns and not turns[-1]:
        turns.pop()
    return turns


def _milestones(context: Context, window: Window) -> list[int]:
    """The first turn of each stride of the history: the same turns for every question, so nothing need be stored."""
    stride = window.stride
    if not stride or (context.policy.summariser.light and not context.ledger.model.cache):
        return []
    strides = [before // stride for before in accumulate(_sizes(context.conversation, ())[:-1], initial=0)]
    return [turn for turn in range(1, len(strides)) if strides[turn] > strides[turn - 1]]


def _upcoming(context: Context, window: Window, p: int) -> tuple[Summary, ...]:
    """The summaries for the milestones on either side of turn p."""
    milestones = _milestones(context, window)
    after = bisect_right(milestones, p)
    neighbours = milestones[max(0, after - 1) : after + 1]
    spans = [_span(context.conversation, window.summarised(turn)) for turn in neighbours]
    return tuple(Summary((0, 0), span, 0, window.sm_limit) for span in spans)


def _span(conversation: Conversation, turns: range) -> Span:
    """The messages of those turns."""
    starts = [*conversation.starts, len(conversation)]
    return starts[turns.start], starts[turns.stop]
