"""From a token to the term it spells and that term's static embedding.

Text is tokenised once, to count it. This table lets the same ids serve for search: " Painting" and "painted" are one
term, whose vector is WordLlama's for the word. Building it takes a few seconds, so it is kept on disk.
"""

import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import Stemmer
from numpy.typing import NDArray

from gateway.text.packaged import packaged
from gateway.text.tokens import encoding

VERSION = 1
DIMENSIONS = 256
BRIEF = 128
# Punctuation, white space and broken characters share this term, which matches nothing.
NO_TERM = 0
_BATCH = 8192


@dataclass(frozen=True)
class Lexicon:
    term: NDArray[np.int32]
    """For each token."""
    directions: NDArray[np.int8]
    """For each term, a vector of length 127."""
    weights: NDArray[np.float32]
    """For each term, the length that WordLlama gives it: small for words that say little."""

    def vectors(self, terms: NDArray[np.integer]) -> NDArray[np.float32]:
        """Of length 127."""
        return self.directions.take(terms, axis=0).astype(np.float32)

    def brief_vectors(self, terms: NDArray[np.integer]) -> NDArray[np.float32]:
        """Of length 1. WordLlama is trained so that its first dimensions can stand for all."""
        vectors = self.directions[terms, :BRIEF].astype(np.float32)
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors) + 1e-6)[:, None]
        return vectors


def load_lexicon(folder: Path) -> Lexicon:
    path = folder / f"lexicon-{VERSION}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as saved:
        return Lexicon(saved["term"], saved["directions"], saved["weights"])
    lexicon, draft = _build(), path.with_suffix(f".{os.getpid()}.npz")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            np.savez(draft, term=lexicon.term, directions=lexicon.directions, weights=lexicon.weights)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return lexicon


def _build() -> Lexicon:
    tokens = encoding().decode_tokens_bytes(range(len(encoding().token_byte_values())))
    spellings = ["".join(filter(str.isalnum, token.decode(errors="ignore"))) for token in tokens]
    stems = Stemmer.Stemmer("english", 0).stemWords([spelling.casefold() for spelling in spellings])
    terms, words = {"": NO_TERM}, ["."]
    for stem, spelling in zip(stems, spellings, strict=True):
        # Lower ids are commoner tokens, so a term is embedded in its commonest spelling.
        if stem not in terms:
            terms[stem] = len(terms)
            words.append(spelling)
    directions, weights = _embed(words)
    directions[NO_TERM], weights[NO_TERM] = 0, 0
    return Lexicon(np.array([terms[stem] for stem in stems], np.int32), directions, weights)


def _embed(words: list[str]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(packaged("wordllama", "tokenizers", "l2_supercat_tokenizer_config.json")))
    table = load_file(packaged("wordllama", "weights", "l2_supercat_256.safetensors"))["embedding.weight"]
    table = table[:, :DIMENSIONS].astype(np.float32)
    directions, weights = np.empty((len(words), DIMENSIONS), np.int8), np.empty(len(words), np.float32)
    for start in range(0, len(words), _BATCH):
        pieces = [e.ids for e in tokenizer.encode_batch_fast(words[start : start + _BATCH], add_special_tokens=False)]
        sums, counts = np.zeros((len(pieces), DIMENSIONS), np.float32), np.array(list(map(len, pieces)))
        for place in range(counts.max()):
            rows = np.flatnonzero(counts > place)
            sums[rows] += table[[pieces[row][place] for row in rows.tolist()]]
        lengths = np.linalg.norm(sums, axis=1)
        directions[start : start + _BATCH] = np.rint(sums * (127 / lengths[:, None]))
        weights[start : start + _BATCH] = lengths / np.sqrt(counts)
    return directions, weights
