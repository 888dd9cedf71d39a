"""How near an answer is to the reference, and how sure a mean of such scores is."""

import re
import string
from collections import Counter

import numpy as np

RESAMPLES = 10_000
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def f1(answer, reference):
    """SQuAD's: over words, without case, punctuation or articles."""
    given, wanted = (
        [word for word in text.lower().translate(_PUNCTUATION).split() if word not in ("a", "an", "the")]
        for text in (answer, reference)
    )
    return _f_measure((Counter(given) & Counter(wanted)).total(), given, wanted)


def rouge_l(answer, reference):
    """The F-measure of the longest common subsequence of words, without stemming."""
    given, wanted = (re.findall(r"[^\W_]+", text.lower()) for text in (answer, reference))
    row = [0] * (len(wanted) + 1)
    for word in given:
        above, row = row, [0]
        for place, other in enumerate(wanted):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[place]))
    return _f_measure(row[-1], given, wanted)


def _f_measure(common, given, wanted):
    return 200 * common / (len(given) + len(wanted)) if common else 0.0


def interval(values, over=None, groups=None):
    """The mean of `values`, or its ratio to the mean of `over`, with a 95% bootstrap interval.

    Both are resampled together, so a comparison is paired. Values of one group are drawn as one.
    """
    group = np.unique(range(len(values)) if groups is None else groups, return_inverse=True)[1]
    top, bottom = np.bincount(group, values), np.bincount(group, over)
    draws = np.random.default_rng(0).integers(len(top), size=(RESAMPLES, len(top)))
    low, high = np.percentile(top[draws].sum(axis=1) / bottom[draws].sum(axis=1).clip(min=1e-9), [2.5, 97.5])
    return top.sum() / max(bottom.sum(), 1e-9), low, high


def shown(estimate, form=".1f"):
    mean, low, high = estimate
    return f"{mean:{form}} ({low:{form}} to {high:{form}})"
