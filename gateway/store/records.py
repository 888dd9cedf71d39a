"""Typed values that change, kept in the store for restarts and other workers."""

from typing import Generic, TypeVar

import msgspec

from gateway.store.base import Store
from gateway.store.memory import Memo

V = TypeVar("V")


class Records(Generic[V]):
    def __init__(self, store: Store, kind: str, shape: type[V], ttl: float, capacity: int = 2**22) -> None:
        self._store, self._kind, self._ttl = store, kind, ttl
        self._decoder = msgspec.msgpack.Decoder(shape)
        self._memo: Memo[bytes, bytes] = Memo(capacity, len)

    def get(self, key: bytes) -> V | None:
        record = self._memo.get(key) or self._store.get([f"{self._kind}:{key.hex()}"])[0]
        try:
            return self._decoder.decode(record) if record else None
        except msgspec.DecodeError:
            return None

    def put(self, key: bytes, value: V) -> None:
        record = msgspec.msgpack.encode(value)
        self._memo.put(key, record)
        self._store.put({f"{self._kind}:{key.hex()}": record}, self._ttl)
