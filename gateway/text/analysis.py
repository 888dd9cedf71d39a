"""What is computed once for a message and kept: its size, its terms and its embedding."""

import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Message
from gateway.store.base import Store
from gateway.store.memory import Cached, Memo
from gateway.text import lexicon, tokens
from gateway.text.lexicon import DIMENSIONS, NO_TERM, Lexicon, load_lexicon

# A posting is a term in the high bits and how often the message has it in the low ones.
COUNT_BITS = 8
MAX_COUNT = 2**COUNT_BITS - 1
_KIND = f"static1.{lexicon.VERSION}"
_HEADER = struct.Struct("<I")


@dataclass(frozen=True, slots=True)
class Analysis:
    size: int
    vector: bytes
    """int8, of length 127."""
    postings: bytes
    """uint32, by term. Never empty: every message has NO_TERM."""

    @classmethod
    def unpack(cls, record: bytes) -> "Analysis":
        split = _HEADER.size + DIMENSIONS
        return cls(_HEADER.unpack_from(record)[0], record[_HEADER.size : split], record[split:])


class Analyser:
    def __init__(self, store: Store, folder: Path) -> None:
        self._folder, self._loading = folder, threading.Lock()
        self._lexicon: Lexicon | None = None
        self._records = Cached(store, _KIND, capacity=0)
        self._analyses: Memo[bytes, Analysis] = Memo(2**24, lambda a: len(a.postings) + DIMENSIONS)
        self._sizes: Memo[bytes, int] = Memo(2**23, lambda size: 0)

    @property
    def lexicon(self) -> Lexicon:
        with self._loading:
            self._lexicon = self._lexicon or load_lexicon(self._folder)
        return self._lexicon

    def sizes(self, messages: Sequence[Message]) -> list[int]:
        """For a conversation that will not be searched."""
        return self._sizes.fill([m.key for m in messages], lambda gaps: [tokens.size(messages[i]) for i in gaps])

    def analyse(self, messages: Sequence[Message]) -> list[Analysis]:
        def fetch(gaps: list[int]) -> list[Analysis]:
            new = [messages[i] for i in gaps]
            records = self._records.fill([m.key for m in new], lambda unseen: self._compute([new[i] for i in unseen]))
            return list(map(Analysis.unpack, records))

        return self._analyses.fill([message.key for message in messages], fetch)

    def describe(self, texts: Sequence[str]) -> list[Analysis]:
        """For text that is no message, such as a question's own words or a passage. Nothing is kept."""
        return list(map(Analysis.unpack, self._compute([Message.of("user", text) for text in texts])))

    def _compute(self, messages: Sequence[Message]) -> list[bytes]:
        ids = [tokens.encode(message.text) for message in messages]
        postings, bounds = _postings(self.lexicon, ids)
        terms = postings >> COUNT_BITS
        weights = self.lexicon.weights[terms] * np.sqrt(postings & MAX_COUNT, dtype=np.float32)
        spans = list(map(slice, bounds, bounds[1:]))
        sums = np.array([weights[span] @ self.lexicon.vectors(terms[span]) for span in spans])
        vectors = np.rint(sums * (127 / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1))).astype(np.int8)
        return [
            _HEADER.pack(len(own) + tokens.beside_text(message)) + vector.tobytes() + postings[span].tobytes()
            for message, own, vector, span in zip(messages, ids, vectors, spans, strict=True)
        ]


def _postings(words: Lexicon, ids: Sequence[NDArray[np.uint32]]) -> tuple[NDArray[np.uint32], list[int]]:
    """Of all the texts in one sort, and where each text's begin."""
    owners = np.arange(len(ids) + 1, dtype=np.int64) << 32
    pairs = np.repeat(owners[:-1], list(map(len, ids))) | words.term[np.concatenate(ids)]
    pairs, counts = np.unique(np.concatenate([pairs, owners[:-1] | NO_TERM]), return_counts=True)
    postings = (pairs << COUNT_BITS | np.minimum(counts, MAX_COUNT)).astype(np.uint32)
    return postings, np.searchsorted(pairs, owners).tolist()
