from collections.abc import Mapping, Sequence
from typing import Protocol


class Store(Protocol):
    """Bytes under string keys. A key starts with its kind and the version of its format, as in `plan1:`."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def put(self, items: Mapping[str, bytes], ttl: float | None = None) -> None:
        """May return before the items are written."""

    def close(self) -> None: ...
