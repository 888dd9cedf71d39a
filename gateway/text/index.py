"""The analysed texts of one conversation as arrays, and how the terms of a question occur in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gateway.text.analysis import IN_LABEL, MAX_COUNT, TERM_SHIFT, Analysis, headers
from gateway.text.lexicon import NO_TERM, Lexicon

Floats = NDArray[np.float32]

# Terms whose vectors have a smaller cosine than this are unrelated.
NEAR = 0.25
# A long question is searched by this many of its terms, the most telling.
MAX_TERMS = 24
# WordLlama gives words that carry content about this weight or more.
CONTENT_WEIGHT = 10
_RARE_TERM = 6


@dataclass(frozen=True)
class Matches:
    """A row for each term of a question, and in the matrices a column for each text."""

    weights: Floats
    """How telling the term is, by its own weight and by its rarity here. They sum to 1."""
    exact: Floats
    labelled: Floats
    """For each text, how much of the question is in its label."""
    nearest: Floats
    """The cosine with the text's nearest term, less `NEAR`."""
    mass: Floats
    """Like a count of the term, with near terms counted in part."""
    cosines: Floats
    """With the text's own vector."""
    dense: Floats
    """For each text, its vector's cosine with the whole question's."""


def rarity(frequency: NDArray[np.integer], texts: int) -> Floats:
    """BM25's inverse document frequency."""
    return np.asarray(np.log1p((texts - frequency + 0.5) / (np.maximum(frequency, 1) + 0.5)), np.float32)


class Index:
    def __init__(self, lexicon: Lexicon, texts: Sequence[Analysis]) -> None:
        head = headers(texts)
        self._lexicon, self._postings = lexicon, np.frombuffer(b"".join([text.postings for text in texts]), np.uint32)
        self.sizes, self.cues = head["size"].astype(np.float32), head["cues"]
        self.vectors: Floats = head["vector"] * np.float32(1 / 127)
        self._owners = np.repeat(np.arange(len(texts), dtype=np.int32), head["postings"])
        terms = (self._postings >> TERM_SHIFT).astype(np.intp)
        present, self._slot_of = np.zeros(len(lexicon.weights), bool), np.zeros(len(lexicon.weights), np.intp)
        present[terms] = True
        self._vocabulary = np.flatnonzero(present)
        self._slot_of[self._vocabulary] = np.arange(len(self._vocabulary))
        self._slots = self._slot_of[terms]
        self._frequency = np.bincount(self._slots)
        self._frequency[NO_TERM] = 0

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def novelty(self) -> Floats:
        """For each text, about how many content words it is the first to use."""
        first = np.empty(len(self._vocabulary), np.int32)
        first[self._slots[::-1]] = self._owners[::-1]
        weights = np.minimum(self._lexicon.weights[self._vocabulary] / (2 * CONTENT_WEIGHT), 1)
        return np.bincount(first, weights, len(self)).astype(np.float32)

    @cached_property
    def _directions(self) -> Floats:
        return self._lexicon.vectors(self._vocabulary)

    def match(self, question: Analysis) -> Matches:
        asked = np.frombuffer(question.postings, np.uint32)[1:]
        terms = asked >> TERM_SHIFT
        own, slots = self._lexicon.weights[terms], self._slot_of[terms]
        weights = own * rarity(self._frequency[slots], len(self))
        rows = np.argsort(-weights)[:MAX_TERMS]
        asked, own, slots, weights = asked[rows], own[rows], slots[rows], weights[rows]
        directions = self._lexicon.vectors(terms[rows]) * np.float32(1 / 127)

        cosines = (self._directions @ directions.T) * np.float32(1 / 127)
        # A word that says little is matched only as it stands.
        cosines[:, own < CONTENT_WEIGHT / 2] = 0
        cosines[slots, np.arange(len(slots))] = slots != NO_TERM
        hits = np.flatnonzero(np.take((cosines > NEAR).any(axis=1), self._slots))
        near = cosines[self._slots[hits]] - np.float32(NEAR)
        hit, row = np.nonzero(near > 0)
        near, postings, cells = near[hit, row], self._postings[hits[hit]], row * len(self) + self._owners[hits[hit]]
        same = self._slots[hits[hit]] == slots[row]

        exact, labelled, nearest, mass = np.zeros((4, len(slots), len(self)), np.float32)
        exact.ravel()[cells[same]] = 1
        labelled.ravel()[cells[same]] = postings[same] & IN_LABEL > 0
        np.maximum.at(nearest.ravel(), cells, near)
        np.add.at(mass.ravel(), cells, near * near * np.sqrt(postings & MAX_COUNT, dtype=np.float32))

        # A speaker's name or a date says where to look, not what for. In the question's own label it says neither.
        in_labels, own_label = labelled.sum(axis=1) / np.maximum(exact.sum(axis=1), 1), asked & IN_LABEL > 0
        weights = weights * (1 - np.float32(0.7) * in_labels) * (1 - in_labels * own_label) + np.float32(1e-6)
        weights /= weights.sum()
        cosines, whole = directions @ self.vectors.T, weights * np.sqrt(own)
        dense = whole @ cosines / max(np.linalg.norm(whole @ directions), np.float32(1e-6))
        return Matches(weights, exact, (np.sqrt(own) * ~own_label) @ labelled, nearest, mass, cosines, dense)

    def sharing_rare_terms(self, texts: Sequence[int], others: Sequence[int]) -> NDArray[np.bool_]:
        """For each of `texts`, which of `others` have a content word of it that few texts have."""
        telling = (self._frequency <= _RARE_TERM) & (self._lexicon.weights[self._vocabulary] >= CONTENT_WEIGHT)
        bounds = self._owners.searchsorted(
            np.array([(text, text + 1) for text in (*texts, *others)], np.int32)
        ).tolist()
        terms = [set((own := self._slots[start:stop])[telling[own]].tolist()) for start, stop in bounds]
        return np.array([[not a.isdisjoint(b) for b in terms[len(texts) :]] for a in terms[: len(texts)]])
