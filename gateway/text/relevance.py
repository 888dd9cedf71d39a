"""How well each of many texts answers one question."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gateway.text.analysis import COUNT_BITS, MAX_COUNT, Analysis
from gateway.text.lexicon import DIMENSIONS, NO_TERM, Lexicon

Scores = NDArray[np.float32]


def standardised(scores: Scores) -> Scores:
    """z-scores. Equal scores are all average."""
    spread = scores.std() if len(scores) else 0
    return (scores - scores.mean()) / spread if spread > 1e-6 else np.zeros_like(scores)


def vectors(analyses: Sequence[Analysis]) -> NDArray[np.float32]:
    return np.frombuffer(b"".join([a.vector for a in analyses]), np.int8).reshape(-1, DIMENSIONS).astype(np.float32)


def relevance(lexicon: Lexicon, texts: Sequence[Analysis], question: Analysis, dense: Scores | None = None) -> Scores:
    """BM25 and embeddings. `dense` stands in for the static embeddings' cosines."""
    postings = np.frombuffer(b"".join([text.postings for text in texts]), np.uint32)
    owner = np.repeat(np.arange(len(texts)), [len(text.postings) // 4 for text in texts])
    asked = np.frombuffer(question.postings, np.uint32) >> COUNT_BITS
    hits = np.flatnonzero(np.isin(postings >> COUNT_BITS, asked[asked != NO_TERM]))
    _, term, frequency = np.unique(postings[hits] >> COUNT_BITS, return_inverse=True, return_counts=True)
    rarity = np.log(1 + (len(texts) - frequency + 0.5) / (frequency + 0.5))
    sizes, counts = np.array([text.size for text in texts]), postings[hits] & MAX_COUNT
    gains = rarity[term] * counts / (counts + 0.3 + 0.9 * sizes[owner[hits]] / sizes.mean())
    lexical = np.bincount(owner[hits], gains, len(texts)).astype(np.float32)
    dense = vectors(texts) @ vectors([question])[0] if dense is None else dense
    return standardised(standardised(lexical) + standardised(dense))
