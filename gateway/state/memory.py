"""What this process has seen lately."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar, cast
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache

from gateway.state.store import Store

K = TypeVar("K")
V = TypeVar("V")

# What Python spends on an entry besides its payload, in bytes.
_ENTRY = 300


class Allowance:
    """Bytes that several memos share, so that memory does not depend on how the traffic is divided among them."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.weight = capacity, 0
        self.memos: list[Memo[Any, Any]] = []


class Memo(Generic[K, V]):
    """Holds at most about twice `capacity` bytes, in two generations.

    A hit in the young generation is one dictionary read with no bookkeeping, which an LRU list cannot offer, and a
    request looks up every message of its history. Threads may share it: a race costs at most a recomputation.
    """

    def __init__(self, capacity: int | Allowance, weigh: Callable[[V], int]) -> None:
        self._allowance, self._weigh = Allowance(capacity) if isinstance(capacity, int) else capacity, weigh
        self._young: dict[K, V] = {}
        self._old: dict[K, V] = {}
        self._allowance.memos.append(self)

    def get(self, key: K) -> V | None:
        value = self._young.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: K, value: V) -> None:
        allowance = self._allowance
        if allowance.weight > allowance.capacity:
            allowance.weight = 0
            for memo in allowance.memos:
                memo._old, memo._young = memo._young, {}
        self._young[key] = value
        allowance.weight += self._weigh(value) + _ENTRY

    def gaps(self, keys: Sequence[K]) -> list[int]:
        """The positions of the unknown keys."""
        young, old = self._young, self._old
        return [position for position, key in enumerate(keys) if key not in young and key not in old]

    def fill(self, keys: Sequence[K], compute: Callable[[list[int]], Sequence[V]]) -> list[V]:
        """The value of each key. `compute` is given the positions of the unknown ones, each key once."""
        values = list(map(self._young.get, keys))
        gaps = [position for position, value in enumerate(values) if value is None]
        if gaps:
            found = {keys[position]: self.get(keys[position]) for position in gaps}
            unknown = {keys[position]: position for position in reversed(gaps) if found[keys[position]] is None}
            positions = sorted(unknown.values())
            for position, value in zip(positions, compute(positions) if positions else (), strict=True):
                found[keys[position]] = value
                self.put(keys[position], value)
            for position in gaps:
                values[position] = found[keys[position]]
        return cast("list[V]", values)


class Recent(Generic[K, V]):
    """The most recently used values, in at most `capacity` bytes. The newest stays whatever its size."""

    def __init__(self, capacity: int, weigh: Callable[[V], int]) -> None:
        self._values: LRUCache[K, V] = LRUCache(capacity, lambda value: min(weigh(value), capacity))
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._values[key] = value

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._values.pop(key, None)


class Cached:
    """Values computed once from content: looked for in memory, then in the store."""

    def __init__(self, store: Store, kind: str, capacity: int = 2**24, ttl: float | None = None) -> None:
        self._store, self._kind, self._ttl = store, kind, ttl
        self._memo: Memo[bytes, bytes] = Memo(capacity, len)

    def fill(
        self, keys: Sequence[bytes], compute: Callable[[list[int]], Sequence[bytes]], look: bool = True
    ) -> list[bytes]:
        """Without `look` the store is only written to: for values that are computed sooner than they are found."""

        def fetch(positions: list[int]) -> list[bytes]:
            names = {position: f"{self._kind}:{keys[position].hex()}" for position in positions}
            stored = self._store.get(list(names.values())) if look else [None] * len(names)
            values = dict(zip(positions, stored, strict=True))
            if missing := [position for position, value in values.items() if value is None]:
                fresh = dict(zip(missing, compute(missing), strict=True))
                self._store.put({names[position]: value for position, value in fresh.items()}, self._ttl)
                values.update(fresh)
            return cast("list[bytes]", list(values.values()))

        return self._memo.fill(keys, fetch)


class NoStore:
    """For runs that should leave nothing behind."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [None] * len(keys)

    def put(self, items: object, ttl: float | None = None) -> None:
        pass

    def delete(self, keys: Sequence[str]) -> None:
        pass

    def close(self) -> None:
        pass


class Locks:
    """A lock for each key, for as long as a thread holds or awaits it. The second to come finds the first's result."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()

    def __getitem__(self, key: Hashable) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(key, threading.Lock())


class RecordStore(Generic[V]):
    """Values of one type under digests: looked for in memory, then in the store."""

    def __init__(self, store: Store, kind: str, shape: type[V], ttl: float, capacity: int) -> None:
        self._store = store
        self._kind = kind
        self._ttl = ttl
        self._decoder = msgspec.msgpack.Decoder(shape)
        self._recent: Recent[bytes, bytes] = Recent(capacity, lambda record: len(record) + _ENTRY)

    def get(self, key: bytes) -> V | None:
        record = self._recent.get(key) or self._store.get([self._name(key)])[0]
        try:
            return self._decoder.decode(record) if record else None
        except msgspec.DecodeError:
            return None

    def put(self, key: bytes, value: V) -> None:
        record = msgspec.msgpack.encode(value)
        self._recent.put(key, record)
        self._store.put({self._name(key): record}, self._ttl)

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._recent.pop(key)
        self._store.delete([self._name(key) for key in keys])

    def _name(self, key: bytes) -> str:
        return f"{self._kind}:{key.hex()}"
