"""What is kept of a text, as bytes that many texts' arrays can be joined from."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.text.lexicon import DIMENSIONS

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
