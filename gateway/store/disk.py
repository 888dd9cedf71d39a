"""The store on one machine: diskcache, size-capped, and never unpickling."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import MODE_RAW


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """diskcache unpickles any row that says it is a pickle, so whoever can write the folder could run code."""

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes | None:
        return value if mode == MODE_RAW and isinstance(value, bytes) else None

    def get(self, key: Any, raw: bool) -> Any:
        return key if raw else None


class DiskStore:
    def __init__(self, folder: Path, max_size: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._cache = diskcache.Cache(folder, disk=_BytesOnly, size_limit=max_size, disk_min_file_size=2**30)
        self._writer = ThreadPoolExecutor(1, "store")

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(self._cache.get, keys))

    def put(self, items: Mapping[str, bytes], ttl: float | None = None) -> None:
        self._writer.submit(self._write, items, ttl)

    def _write(self, items: Mapping[str, bytes], ttl: float | None) -> None:
        with self._cache.transact():
            for key, value in items.items():
                self._cache.set(key, value, ttl)

    def close(self) -> None:
        self._writer.shutdown()
        self._cache.close()
