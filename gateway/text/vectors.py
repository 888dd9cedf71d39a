"""Passage vectors, computed once for each encoder and content."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import digest
from gateway.store.base import Store
from gateway.store.memory import Cached
from gateway.text.interfaces import Encoder
from gateway.text.once import Locks

# A history is stored this many passages at a time, so the request after one that ran out of time takes up its work.
_STRETCH = 128


class CachedEncoder:
    def __init__(self, encoder: Encoder, store: Store) -> None:
        self.name, self._encoder = encoder.name, encoder
        self._vectors, self._computing = Cached(store, "vector1"), Locks()

    def passages(self, texts: Sequence[str]) -> NDArray[np.float32]:
        rows = [row for at in range(0, len(texts), _STRETCH) for row in self._stretch(texts[at : at + _STRETCH])]
        return np.frombuffer(b"".join(rows), "<f4").reshape(len(texts), -1)

    def query(self, text: str) -> NDArray[np.float32]:
        return self._encoder.query(text)

    def _stretch(self, texts: Sequence[str]) -> list[bytes]:
        def compute(gaps: list[int]) -> list[bytes]:
            return [row.tobytes() for row in self._encoder.passages([texts[i] for i in gaps]).astype("<f4")]

        keys = tuple(digest(self.name.encode(), text.encode()) for text in texts)
        with self._computing[keys]:
            return self._vectors.fill(keys, compute)
