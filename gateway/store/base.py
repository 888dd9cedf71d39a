"""The store as its users see it, and the places where it can keep things."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol


class Store(Protocol):
    """Bytes under string keys. A key starts with its kind and the version of its format, as in `plan1:`.

    No method raises: a store that is failing has nothing, and keeps nothing.
    """

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def put(self, items: Mapping[str, bytes], ttl: float | None = None) -> None:
        """May return before the items are written."""

    def close(self) -> None: ...


class Entry(NamedTuple):
    value: bytes
    ttl: float


class Backend(Protocol):
    """Every method blocks, and raises StoreError if it cannot do its work."""

    place: str
    """For people to read, so without any password."""
    local: bool
    """A small read takes microseconds, and never waits for a writer."""

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        """From any thread."""

    def write(self, entries: Mapping[str, Entry]) -> None:
        """From one thread. With no entries, it still mends what it can and shows that the backend works."""

    def sizes(self) -> Iterable[tuple[str, int]]:
        """Each key, and the length of its value."""

    def clear(self) -> None: ...

    def close(self) -> None: ...
