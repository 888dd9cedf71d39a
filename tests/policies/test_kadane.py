import random
from statistics import fmean, pstdev

import numpy as np
import pytest

from gateway.policies.dycp import kadane_dial


def spans(scores, tau=0.6, theta=1.0):
    return list(kadane_dial(np.array(scores, np.float32), tau, theta))


def brute_force(scores, tau, theta):
    """Tries every span that is still free, again and again."""
    mean, spread = fmean(scores), pstdev(scores)
    gains = [(score - mean) / spread - tau for score in scores]
    free = [range(start, stop) for stop in range(len(scores) + 1) for start in range(stop)]
    taken = []
    while free:
        best = max(free, key=lambda span: sum(gains[span.start : span.stop]))
        if taken and sum(gains[best.start : best.stop]) < theta:
            break
        taken.append(best)
        free = [span for span in free if span.stop <= best.start or span.start >= best.stop]
    return taken


@pytest.mark.parametrize(("tau", "theta"), [(0.6, 1.0), (0.0, 0.3), (0.3, 0.0), (1.2, 0.5), (-0.4, 1.0), (0.6, -0.5)])
def test_it_picks_the_same_spans_in_the_same_order_as_brute_force(tau, theta):
    dice = random.Random(0)
    for _ in range(150):
        scores = [dice.gauss(0, 1) ** dice.choice([1, 2]) for _ in range(dice.randint(3, 30))]
        assert spans(scores, tau, theta) == brute_force(scores, tau, theta)


def test_a_span_bridges_a_weak_turn_between_two_strong_ones():
    assert spans([0, 0, 0, 0, 9, 1, 9, 0, 0, 0, 0, 0]) == [range(4, 7)]


def test_spans_that_score_the_same_are_all_kept():
    assert spans([0, 0, 9, 0, 0, 0, 0, 0, 9, 0, 0, 0]) == [range(2, 3), range(8, 9)]


def test_the_best_span_is_kept_even_when_it_falls_short_of_theta():
    assert spans([1, 2, 3, 2, 1], theta=100) == [range(2, 3)]


@pytest.mark.parametrize("score", [0, 0.37, -5])
def test_equal_scores_give_one_turn(score):
    assert list(map(len, spans([score] * 9))) == [1]


def test_one_turn_is_kept():
    assert spans([0.2]) == [range(1)]


def test_no_history_gives_no_span():
    assert spans([]) == []
