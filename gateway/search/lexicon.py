"""From a token to the term it spells and that term's static embedding.

Text is tokenised once, to count it. This table lets the same ids serve for search: " Painting" and "painted" are one
term, whose vector is WordLlama's for the word. Building it takes a few seconds, so it is kept on disk.
"""

import io
import os
import subprocess
import sys
import zipfile
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gateway.config.files import packaged
from gateway.conversation import digest
from gateway.search.tokens import encoding

VERSION = 1
DIMENSIONS = 256
# Punctuation, white space and broken characters share this term, which matches nothing.
NO_TERM = 0
_BLOCK = 768
_BUILT_FROM = ("wordllama", "pystemmer", "tokenizers")

_BATCH = 8192


@dataclass(frozen=True)
class Lexicon:
    term: NDArray[np.int32]
    """For each token."""
    directions: NDArray[np.int8]
    """For each term, a vector of length 127."""
    weights: NDArray[np.float32]
    """For each term, the length that WordLlama gives it: small for words that say little."""
    half_scales: NDArray[np.float32]
    """For each term, what gives the first half of its vector length 1."""

    def vectors(self, terms: NDArray[np.integer]) -> NDArray[np.float32]:
        """Of length 127."""
        return self.directions.take(terms, axis=0).astype(np.float32)

    def cosines(self, terms: NDArray[np.integer], others: NDArray[np.integer]) -> NDArray[np.float32]:
        """A row for each of `terms`. By the first half of the dimensions, which WordLlama trains to stand for all."""
        halves = self.directions.reshape(-1, DIMENSIONS // 2)
        columns = np.multiply(halves.take(2 * others, axis=0).T, self.half_scales[others], order="C")
        cosines = np.empty((len(terms), len(others)), np.float32)
        # In blocks that stay in the processor's cache.
        for start in range(0, len(terms), _BLOCK):
            rows = halves.take(2 * terms[start : start + _BLOCK], axis=0).astype(np.float32)
            np.matmul(rows, columns, out=cosines[start : start + _BLOCK])
        cosines *= self.half_scales.take(terms)[:, None]
        return cosines


@cache
def fingerprint() -> str:
    """Changes with the format, and with the packages whose data and rules the lexicon is built from."""
    versions = [version(package).encode() for package in _BUILT_FROM]
    return f"{VERSION}-{digest(*versions).hex()[:8]}"


def load_lexicon(folder: Path) -> Lexicon:
    path = folder / f"lexicon-{fingerprint()}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return _read(path)
    # In a process of its own, which neither competes with requests for the interpreter nor leaves 80 MB behind.
    command = [sys.executable, "-m", __name__]
    root = Path(__file__).parents[2]
    archive = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout
    draft = path.with_suffix(f".{os.getpid()}.npz")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(archive)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return _read(io.BytesIO(archive))


def _read(source: Path | io.BytesIO) -> Lexicon:
    with np.load(source) as saved:
        return Lexicon(*(saved[field.name] for field in fields(Lexicon)))


def build() -> Lexicon:
    """From tiktoken's vocabulary and WordLlama's weights. Only the process that builds imports what reads them."""
    import Stemmer

    tokens = encoding().decode_tokens_bytes(range(len(encoding().token_byte_values())))
    spellings = ["".join(filter(str.isalnum, token.decode(errors="ignore"))) for token in tokens]
    stems = Stemmer.Stemmer("english", 0).stemWords([spelling.casefold() for spelling in spellings])
    terms = {"": NO_TERM}
    words = ["."]
    for stem, spelling in zip(stems, spellings, strict=True):
        # Lower ids are commoner tokens, so a term is embedded in its commonest spelling.
        if stem not in terms:
            terms[stem] = len(terms)
            words.append(spelling)
    directions, weights = _embed(words)
    directions[NO_TERM] = 0
    weights[NO_TERM] = 0
    halves = directions[:, : DIMENSIONS // 2]
    half_scales = np.maximum(np.einsum("ij,ij->i", halves, halves, dtype=np.float32), 1) ** -0.5
    return Lexicon(np.array([terms[stem] for stem in stems], np.int32), directions, weights, half_scales)


def _embed(words: list[str]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(packaged("wordllama", "tokenizers", "l2_supercat_tokenizer_config.json")))
    table = load_file(packaged("wordllama", "weights", "l2_supercat_256.safetensors"))["embedding.weight"]
    directions = np.empty((len(words), DIMENSIONS), np.int8)
    weights = np.empty(len(words), np.float32)
    for start in range(0, len(words), _BATCH):
        pieces = [e.ids for e in tokenizer.encode_batch_fast(words[start : start + _BATCH], add_special_tokens=False)]
        sums = np.zeros((len(pieces), DIMENSIONS), np.float32)
        counts = np.array(list(map(len, pieces)))
        for place in range(counts.max()):
            rows = np.flatnonzero(counts > place)
            sums[rows] += table[[pieces[row][place] for row in rows.tolist()]]
        lengths = np.linalg.norm(sums, axis=1)
        directions[start : start + _BATCH] = np.rint(sums * (127 / lengths[:, None]))
        weights[start : start + _BATCH] = lengths / np.sqrt(counts)
    return directions, weights


if __name__ == "__main__":
    archive = io.BytesIO()
    np.savez(archive, **vars(build()))
    try:
        sys.stdout.buffer.write(archive.getbuffer())
    except BrokenPipeError:
        # A gateway that was stopped meanwhile wants no traceback on its terminal.
        os._exit(1)
