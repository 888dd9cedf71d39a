"""DYCP: the spans of turns that are relevant to this question, in their original order."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from gateway.conversation import Plan
from gateway.policies.base import Context, Decision
from gateway.policies.recent import recent
from gateway.policies.selection import Selection
from gateway.search.ranker import Scores, standardised


def dycp(context: Context) -> Decision:
    conversation = context.conversation
    policy = context.policy
    history = conversation.turns[:-1]
    if conversation.total <= min(context.limit, policy.min_history):
        return Decision(Plan.whole(conversation, "short"))
    if not history:
        return recent(context)
    selection = Selection(context)
    scores = context.features.turn_scores()
    for span in kadane_dial(scores, policy.tau, policy.theta):
        if not selection.add(range(history[span[0]].start, history[span[-1]].stop), "relevant"):
            for turn in sorted(span, key=lambda turn: -scores[turn]):
                selection.add(history[turn], "relevant")
    by_message = np.zeros(len(conversation), np.float32)
    by_message[history[0].start : history[-1].stop] = np.repeat(scores, list(map(len, history)))
    return Decision(selection.plan("relevant spans", scores=by_message))


def kadane_dial(scores: Scores, tau: float, theta: float) -> Iterator[range]:
    """The best span always, then the best of what is left for as long as its gain reaches `theta`."""
    gains: list[float] = (standardised(scores).astype(np.float64) - tau).tolist()
    # Taking a span leaves a stretch on either side of it, and only those two need searching again.
    stretches = [_best_span(gains, 0, len(gains))] if gains else []
    while stretches:
        _, start, stop, first, last = heapq.heappop(stretches)
        yield range(start, stop)
        for side_start, side_stop in ((first, start), (stop, last)):
            if side_start >= side_stop:
                continue
            best = _best_span(gains, side_start, side_stop)
            gain = -best[0]
            if gain >= theta:
                heapq.heappush(stretches, best)


def _best_span(gains: Sequence[float], first: int, last: int) -> tuple[float, int, int, int, int]:
    """Kadane's algorithm on `gains[first:last]`. The span's gain is negated, to order a heap."""
    best = -np.inf
    span = (first, first)
    running = 0.0
    start = first
    for index in range(first, last):
        if running <= 0:
            running = 0.0
            start = index
        running += gains[index]
        if running > best:
            best = running
            span = (start, index + 1)
    return -best, *span, first, last
