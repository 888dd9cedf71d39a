"""KadaneDial, from the DYCP paper: the spans of turns whose relevance stays above the rest."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from gateway.text.relevance import Scores, standardised


def kadane_dial(scores: Scores, tau: float, theta: float) -> Iterator[range]:
    """The best span always, then the best of what is left for as long as its gain reaches `theta`."""
    gains: list[float] = (standardised(scores).astype(np.float64) - tau).tolist()
    # Taking a span leaves a stretch on either side of it, and only those two need searching again.
    stretches = [_best_span(gains, 0, len(gains))] if gains else []
    while stretches:
        _, start, stop, first, last = heapq.heappop(stretches)
        yield range(start, stop)
        for side in ((first, start), (stop, last)):
            if side[0] < side[1] and -(best := _best_span(gains, *side))[0] >= theta:
                heapq.heappush(stretches, best)


def _best_span(gains: Sequence[float], first: int, last: int) -> tuple[float, int, int, int, int]:
    """Kadane's algorithm on `gains[first:last]`. The span's gain is negated, to order a heap."""
    best, span, running, start = -np.inf, (first, first), 0.0, first
    for index in range(first, last):
        if running <= 0:
            running, start = 0.0, index
        running += gains[index]
        if running > best:
            best, span = running, (start, index + 1)
    return -best, *span, first, last
