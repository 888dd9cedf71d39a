"""Builds the lexicon from tiktoken's vocabulary and WordLlama's weights, and writes it to standard output."""

import io
import os
import sys

import numpy as np
import Stemmer
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from gateway.config.files import packaged
from gateway.search.lexicon import DIMENSIONS, NO_TERM, Lexicon
from gateway.search.tokens import encoding

_BATCH = 8192


def build() -> Lexicon:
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
    halves = directions[:, : DIMENSIONS // 2]
    half_scales = np.maximum(np.einsum("ij,ij->i", halves, halves, dtype=np.float32), 1) ** -0.5
    return Lexicon(np.array([terms[stem] for stem in stems], np.int32), directions, weights, half_scales)


def _embed(words: list[str]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    tokenizer = Tokenizer.from_file(str(packaged("wordllama", "tokenizers", "l2_supercat_tokenizer_config.json")))
    table = load_file(packaged("wordllama", "weights", "l2_supercat_256.safetensors"))["embedding.weight"]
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


if __name__ == "__main__":
    np.savez(archive := io.BytesIO(), **vars(build()))
    try:
        sys.stdout.buffer.write(archive.getbuffer())
    except BrokenPipeError:
        # A gateway that was stopped meanwhile wants no traceback on its terminal.
        os._exit(1)
