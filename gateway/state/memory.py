"""What this process has seen lately, alone or in front of the store."""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar, cast
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gateway import cancellation
from gateway.state.store import Store

K = TypeVar("K")
V = TypeVar("V")

# What Python spends on an entry besides its payload, in bytes.
_ENTRY = 300
_NONCE = 12


class Allowance:
    """Bytes that several memos share, so that memory does not depend on how the traffic is divided among them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.weight = 0
        self.memos: list[Memo[Any, Any]] = []


class Memo(Generic[K, V]):
    """Holds at most about twice `capacity` bytes, in two generations.

    A hit in the young generation is one dictionary read with no bookkeeping, which an LRU list cannot offer, and a
    request looks up every message of its history. Threads may share it: a race costs at most a recomputation.
    """

    def __init__(self, capacity: int | Allowance, weigh: Callable[[V], int]) -> None:
        self._allowance = Allowance(capacity) if isinstance(capacity, int) else capacity
        self._weigh = weigh
        self._young: dict[K, V] = {}
        self._old: dict[K, V] = {}
        self._allowance.memos.append(self)

    def get(self, key: K) -> V | None:
        value = self._young.get(key)
        if value is None:
            value = self._old.get(key)
            if value is not None:
                self.put(key, value)
        return value

    def put(self, key: K, value: V) -> None:
        allowance = self._allowance
        if allowance.weight > allowance.capacity:
            allowance.weight = 0
            for memo in allowance.memos:
                memo._old = memo._young
                memo._young = {}
        self._young[key] = value
        allowance.weight += self._weigh(value) + _ENTRY

    def gaps(self, keys: Sequence[K]) -> list[int]:
        """The positions of the unknown keys."""
        young = self._young
        old = self._old
        return [position for position, key in enumerate(keys) if key not in young and key not in old]

    def fill(self, keys: Sequence[K], compute: Callable[[list[int]], Iterable[V]]) -> list[V]:
        """The value of each key. `compute` is given the positions of the unknown ones, each key once.

        Each value is remembered as it comes, so work that is stopped and begun again is not done twice.
        """
        values = list(map(self._young.get, keys))
        gaps = [position for position, value in enumerate(values) if value is None]
        found: dict[K, V | None] = {}
        unknown = []
        for position in gaps:
            key = keys[position]
            if key not in found:
                found[key] = self.get(key)
                if found[key] is None:
                    unknown.append(position)
        if unknown:
            for position, value in zip(unknown, compute(unknown), strict=True):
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
    """Values computed once from content: looked for in memory, then in the store.

    A key is a digest of the content, and must be stored nowhere. In the store, each value is encrypted under its key,
    so only someone who has the content can read what was computed from it.
    """

    def __init__(self, store: Store, kind: str, capacity: int = 2**24, ttl: float | None = None) -> None:
        self._store = store
        self._kind = kind
        self._ttl = ttl
        self._memo: Memo[bytes, bytes] = Memo(capacity, len)

    def fill(
        self, keys: Sequence[bytes], compute: Callable[[list[int]], Sequence[bytes]], look: bool = True
    ) -> list[bytes]:
        """Without `look` the store is only written to: for values that are computed sooner than they are found."""

        def fetch(positions: list[int]) -> list[bytes]:
            cancellation.check()
            slots = {position: _Slot(self._kind, keys[position]) for position in positions}
            values: dict[int, bytes | None] = dict.fromkeys(positions)
            if look:
                records = self._store.get([slot.name for slot in slots.values()])
                for position, record in zip(positions, records, strict=True):
                    values[position] = slots[position].decrypted(record)
            missing = [position for position, value in values.items() if value is None]
            if missing:
                fresh = dict(zip(missing, compute(missing), strict=True))
                encrypted = {slots[position].name: slots[position].encrypted(fresh[position]) for position in missing}
                self._store.put(encrypted, self._ttl)
                values.update(fresh)
            return cast("list[bytes]", list(values.values()))

        return self._memo.fill(keys, compute if isinstance(self._store, NoStore) else fetch)


class _Slot:
    """Where a value lies in the store, and the secret that it is encrypted with. Neither can be had from the other."""

    def __init__(self, kind: str, key: bytes) -> None:
        derived = hashlib.sha256(kind.encode() + key).digest()
        self.name = f"{kind}:{derived[:16].hex()}"
        self._secret = derived[16:]

    def encrypted(self, value: bytes) -> bytes:
        nonce = os.urandom(_NONCE)
        return nonce + AESGCM(self._secret).encrypt(nonce, value, None)

    def decrypted(self, record: bytes | None) -> bytes | None:
        if record is None:
            return None
        try:
            return AESGCM(self._secret).decrypt(record[:_NONCE], record[_NONCE:], None)
        except (InvalidTag, ValueError):
            return None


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
