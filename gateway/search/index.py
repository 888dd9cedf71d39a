"""The analysed texts of one conversation as arrays, and how the terms of a question occur in them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.search.lexicon import DIMENSIONS, NO_TERM, Lexicon

# A posting is a term in the high bits, a bit for "in the label", and how often the message has it in the low ones.
TERM_SHIFT = 8
IN_LABEL = 128
MAX_COUNT = 127
HEADER = np.dtype([("size", "<u4"), ("cues", "<u4"), ("postings", "<u4"), ("vector", "i1", DIMENSIONS)])
_SIZE = struct.Struct("<I")


class Analysis(NamedTuple):
    size: int
    header: bytes
    """One `HEADER`. Its vector has length 127."""
    postings: bytes
    """uint32, by term. Never empty: every message has NO_TERM."""

    @classmethod
    def unpack(cls, record: bytes) -> "Analysis":
        return cls(_SIZE.unpack_from(record)[0], record[: HEADER.itemsize], record[HEADER.itemsize :])


def headers(analyses: Sequence[Analysis]) -> NDArray[np.void]:
    return np.frombuffer(b"".join([analysis.header for analysis in analyses]), HEADER)


def vectors(analyses: Sequence[Analysis]) -> NDArray[np.float32]:
    return headers(analyses)["vector"].astype(np.float32)


Floats = NDArray[np.float32]

# Terms whose vectors have a smaller cosine than this are unrelated.
NEAR = 0.25
# A long question is searched by this many of its terms, the most telling.
MAX_TERMS = 24
# WordLlama gives words that carry content about this weight or more.
CONTENT_WEIGHT = 10
# A word that weighs less than this is matched only as it stands.
_STOP_WEIGHT = 5


@dataclass(frozen=True)
class Matches:
    """A row for each term of a question, and in the matrices a column for each text."""

    weights: Floats
    """How telling the term is, by its own weight and by its rarity here. They sum to 1."""
    exact: Floats
    labelled: Floats
    """For each text, how much of the question is in its label: by the terms' own weight, and by their rarity there."""
    nearest: Floats
    """The cosine with the text's nearest term, less `NEAR`."""
    mass: Floats
    """Like a count of the term, with near terms counted in part."""
    cosines: Floats
    """With the text's own vector."""
    dense: Floats
    """For each text, its vector's cosine with the whole question's."""
    content: float
    """From 0 to 1: how near its weightiest term comes to one that carries content, as "why" does not."""


def rarity(frequency: NDArray[np.integer], texts: int) -> Floats:
    """BM25's inverse document frequency."""
    return np.asarray(np.log1p((texts - frequency + 0.5) / (np.maximum(frequency, 1) + 0.5)), np.float32)


class Index:
    """Never changes. Made from `earlier`, an index of its first texts, it costs only what is new."""

    def __init__(self, lexicon: Lexicon, texts: Sequence[Analysis], earlier: "Index | None" = None) -> None:
        self._lexicon = lexicon
        self.texts = texts
        known = earlier._shared_with(texts) if earlier else 0
        head = headers(texts[known:])
        self.sizes: Floats = head["size"].astype(np.float32)
        self.cues: NDArray[np.uint32] = head["cues"].copy()
        self.vectors: Floats = head["vector"] * np.float32(1 / 127)
        self._postings = np.frombuffer(b"".join([text.postings for text in texts[known:]]), np.uint32)
        self._terms = (self._postings >> TERM_SHIFT).astype(np.intp)
        self._owners = np.arange(known, len(texts), dtype=np.int32).repeat(head["postings"])
        self._frequency: NDArray[np.int32] = (
            earlier._frequency.copy() if earlier and known else np.zeros(len(lexicon.weights), np.int32)
        )

        unmet = np.flatnonzero((self._frequency[self._terms] == 0) & (self._terms != NO_TERM))
        vocabulary, first = np.unique(self._terms[unmet], return_index=True)
        np.add.at(self._frequency, self._terms, np.int32(1))
        self._frequency[NO_TERM] = 0
        weights = np.minimum(lexicon.weights[vocabulary] / (2 * CONTENT_WEIGHT), 1)
        self.novelty: Floats = np.bincount(self._owners[unmet[first]] - known, weights, len(head)).astype(np.float32)
        """For each text, about how many content words it is the first to use."""
        self._vocabulary: NDArray[np.intp] = vocabulary
        if earlier and known:
            self._follow(earlier, known)

    def _shared_with(self, texts: Sequence[Analysis]) -> int:
        """How many of these texts open `texts`: all, or none. A last one with no terms may have been replaced."""
        last_has_no_terms = len(self.texts[-1].postings) == self._postings.itemsize
        known = len(self) - 1 if last_has_no_terms else len(self)
        return known if self.texts[:known] == texts[:known] else 0

    def _follow(self, earlier: "Index", known: int) -> None:
        postings = len(earlier._postings) - (len(earlier) - known)
        for names, length in (
            (("sizes", "cues", "vectors", "novelty"), known),
            (("_postings", "_terms", "_owners"), postings),
        ):
            for name in names:
                setattr(self, name, np.concatenate([getattr(earlier, name)[:length], getattr(self, name)]))
        self._vocabulary = np.concatenate([earlier._vocabulary, self._vocabulary])

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def bytes(self) -> int:
        """About how much memory it holds."""
        return self._frequency.nbytes + 20 * len(self._postings) + 4 * DIMENSIONS * len(self)

    def match(self, question: Analysis) -> Matches:
        asked = np.frombuffer(question.postings, np.uint32)[1:]
        terms = (asked >> TERM_SHIFT).astype(np.intp)
        own = self._lexicon.weights[terms]
        weights = own * rarity(self._frequency[terms], len(self))
        order = (-weights).argsort()[:MAX_TERMS]
        terms = terms[order]
        own = own[order]
        weights = weights[order]
        exact, labelled, nearest, mass = self._occurrences(terms, np.flatnonzero(own >= _STOP_WEIGHT))

        # A term that mostly stands in leads, such as a speaker's name or a date, says where to look, not what for.
        leads = labelled.sum(axis=1)
        in_leads = leads / np.maximum(exact.sum(axis=1), 1)
        rarity_in_leads = np.log(len(self) / np.maximum(leads, 1))
        labelled = (np.array([np.sqrt(own), rarity_in_leads]) * in_leads) @ labelled
        weights = weights * (1 - 0.7 * in_leads) + 1e-6
        weights /= weights.sum()
        directions = self._lexicon.vectors(terms) * np.float32(1 / 127)
        cosines = (self.vectors @ directions.T.copy()).T.copy()
        whole = weights * np.sqrt(own)
        summed = whole @ directions
        dense = whole @ cosines / max(float(summed @ summed) ** 0.5, 1e-6)
        return Matches(
            weights, exact, labelled, nearest, mass, cosines, dense, min(1.0, own.max(initial=0) / CONTENT_WEIGHT)
        )

    def _occurrences(self, terms: NDArray[np.intp], content: NDArray[np.intp]) -> Floats:
        """Where `terms` occur, and terms near those of them at the places `content`."""
        cosines = self._lexicon.cosines(self._vocabulary, terms[content]).ravel()
        pairs = (cosines > NEAR).nonzero()[0]
        width = max(len(content), 1)
        others = self._vocabulary[pairs // width]
        rows = content[pairs % width]
        # A table of the few terms that matter, by the question's terms. Its first row is for all the rest.
        places = np.zeros(len(self._frequency), np.min_scalar_type(len(others) + len(terms)))
        places[others] = np.arange(1, len(others) + 1)
        places[terms] = np.arange(len(others) + 1, len(others) + 1 + len(terms))
        table = np.zeros((len(others) + 1 + len(terms), len(terms)), np.float32)
        table[places[others], rows] = cosines[pairs] - NEAR
        table[places[terms], np.arange(len(terms))] = 1 - NEAR

        place = places.take(self._terms)
        hits = (place > 0).nonzero()[0]
        place = place[hits]
        near = table.take(place, axis=0).ravel()
        cells = (near > 0).nonzero()[0]
        hit, row = np.divmod(cells, max(len(terms), 1))
        near = near[cells]
        same = place[hit] == row + (len(others) + 1)
        hits = hits[hit]
        postings = self._postings[hits]
        cells = row * len(self) + self._owners[hits]
        found = np.zeros((4, len(terms) * len(self)), np.float32)
        found[0, cells[same]] = 1
        found[1, cells[same]] = postings[same] & IN_LABEL > 0
        np.maximum.at(found[2], cells, near)
        np.add.at(found[3], cells, near * near * np.sqrt(postings & MAX_COUNT, dtype=np.float32))
        return found.reshape(4, len(terms), len(self))
