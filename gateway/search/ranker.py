"""How likely each text is to hold what a question needs: a logistic model over lexical and embedding signals."""

from dataclasses import dataclass

import numpy as np

from gateway.search.cues import Cue
from gateway.search.index import NEAR, Floats, Index, Matches, rarity

Scores = Floats

# Fitted by bench/fit_weights.py on LoCoMo, LongMemEval and PrefEval.
WEIGHTS = {
    "bias": -4.3,
    "bm25": 0.06,
    "dense_gap": 2.14,
    "topical": 0.44,
    "around": 1.69,
    "around_gap": 3.39,
    "section_gap": 2.0,
    "lead": 1.81,
    "rare_lead": 0.5,
    "answers_match": 0.21,
    "length": -0.81,
    "long": -1.34,
    "long_match": 0.12,
    "person": 1.51,
    "person_match": 0.32,
    "novelty": 0.8,
    "question": -0.45,
}

# A text counts towards a term's frequency if it has a term this much nearer than `NEAR`.
_COUNTED = 0.2
LONG_MESSAGE = 120
# Where nothing matches better than this, the best of a bad lot does not set the standard.
_FAIR_COVERAGE = 0.25
_FAIR_MATCH = 5.0


@dataclass(frozen=True)
class Relevance:
    odds: Scores
    """Log-odds that the text is needed."""
    match: Scores
    """A z-score of how well it matches, whatever its length and its author."""
    coverage: Scores
    """The share of the question that it has words for."""
    content: float = 1.0
    """As in `Matches`."""

    @property
    def fit(self) -> Scores:
        """Its coverage plus its match, each as a share of the best text's: at most 2. Length counts for nothing."""
        coverage = self.coverage / max(self.coverage.max(), _FAIR_COVERAGE)
        match = self.match.clip(0) / max(self.match.max(), _FAIR_MATCH)
        fit: Scores = (coverage + match) * np.float32(self.content)
        return fit


def standardised(scores: Scores) -> Scores:
    """z-scores. Equal scores are all average."""
    centred = scores - scores.sum() / max(len(scores), 1)
    spread = float(centred @ centred / max(len(scores), 1)) ** 0.5
    return centred / spread if spread > 1e-6 else np.zeros_like(scores)


def by_encoder(cosines: Scores, light: Relevance | None) -> Relevance:
    """From a bi-encoder's cosines, alone or with the light signals. Either can make a text likely."""
    match = standardised(cosines)
    odds = 1.5 * match - 7
    coverage = np.clip(match / 5, 0, 1)
    if light is None:
        return Relevance(odds, match, coverage.astype(np.float32))
    both = standardised(match + light.match)
    return Relevance(np.logaddexp(odds, light.odds), both, np.maximum(coverage, light.coverage))


def _widened(rows: Floats, step: int) -> Floats:
    """Each column becomes the greatest of itself and those `step` to either side."""
    wide = rows.copy()
    np.maximum(wide[:, step:], rows[:, :-step], out=wide[:, step:])
    np.maximum(wide[:, :-step], rows[:, step:], out=wide[:, :-step])
    return wide


def signals(index: Index, found: Matches) -> dict[str, Floats]:
    weights = found.weights
    sizes = index.sizes
    cues = index.cues
    # BM25, where a near term counts for part of an exact one, in the text and in the document frequency.
    rare = weights * rarity((found.nearest > _COUNTED).sum(axis=1), len(index))
    saturated = found.mass / (found.mass + (0.1 + sizes * (0.3 * len(index) / sizes.sum())))
    bm25 = standardised(rare @ saturated)
    dense = standardised(found.dense)
    match = standardised(bm25 + dense)
    # An answer is often split from the words that name it, a message or a few turns away.
    close = _widened(_widened(found.nearest, 1), 1)
    around = weights @ close
    section = weights @ _widened(_widened(close, 3), 3)
    centred = found.cosines - found.cosines.sum(axis=1, keepdims=True) / len(index)
    spreads = 4 * np.sqrt(np.vecdot(centred, centred) / len(index))[:, None] + 1e-6
    topical = weights @ np.maximum(np.minimum(centred / spreads, 1), found.exact)

    def cued(cue: int) -> Floats:
        return np.asarray(cues & cue > 0, np.float32)

    user = cued(Cue.USER)
    asks = cued(Cue.QUESTION)
    length = np.log(sizes)
    good = np.maximum(match, 0)
    # Where one side writes briefly and the other at length, the brief one is a person telling facts to an assistant.
    users = max(float(user.sum()), 1)
    others = max(len(index) - users, 1)
    users_mean_size = float(sizes @ user + 1) / users
    others_mean_size = float(sizes @ (1 - user) + 1) / others
    person = user * min(max(np.log(others_mean_size / users_mean_size), 0), 1)
    return {
        "bias": np.ones_like(sizes),
        "bm25": bm25,
        "dense_gap": found.dense - found.dense.max(),
        "topical": standardised(topical),
        "around": around,
        "around_gap": around - around.max(),
        "section_gap": section - section.max(),
        "lead": found.labelled[0] / max(found.labelled[0].max(), 1e-6),
        "rare_lead": found.labelled[1] / max(found.labelled[1].max(), 3),
        "answers_match": np.concatenate([np.zeros(1, np.float32), (good * asks)[:-1]]),
        "length": length,
        "long": np.maximum(length - np.float32(np.log(LONG_MESSAGE)), 0),
        "long_match": np.minimum(match, 3) * (length - 3.5),
        "person": person,
        "person_match": person * good,
        "novelty": np.log1p(index.novelty),
        "question": asks,
    }


def relevance(index: Index, found: Matches) -> Relevance:
    values = signals(index, found)
    weights = np.array(list(WEIGHTS.values()), np.float32)
    odds = weights @ np.array([values[name] for name in WEIGHTS], np.float32)
    match = standardised(values["bm25"] + standardised(found.dense))
    return Relevance(odds, match, found.weights @ found.nearest / (1 - NEAR), found.content)
