"""The store: a backend made safe to use from a request. Writes wait in memory, and a fault is only a miss."""

import asyncio
import logging
import threading
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

from gateway.config.settings import StoreSettings
from gateway.errors import ConfigError, StoreError
from gateway.state.disk import DiskBackend


class Store(Protocol):
    """Bytes under string keys. A key starts with its kind and the version of its format, as in `plan1:`.

    No method raises: a store that is failing has nothing, and keeps nothing.
    """

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def put(self, items: Mapping[str, bytes], ttl: float | None = None) -> None:
        """May return before the items are written."""

    def delete(self, keys: Sequence[str]) -> None:
        """May return before the keys are removed."""

    def close(self) -> None: ...


class _Write(NamedTuple):
    value: bytes
    ttl: float
    """Zero deletes the key."""

    @property
    def current(self) -> bytes | None:
        return self.value if self.ttl else None


class Backend(Protocol):
    """Every method blocks, and raises StoreError if it cannot do its work."""

    place: str
    """For people to read, so without any password."""
    local: bool
    """A small read takes microseconds, and never waits for a writer."""

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        """From any thread."""

    def write(self, entries: Mapping[str, tuple[bytes, float]]) -> None:
        """Each value with the seconds that it is to last, where zero deletes the key. From one thread.

        With no entries, it still mends what it can and shows that the backend works.
        """

    def sizes(self) -> Iterable[tuple[str, int]]:
        """Each key, and the length of its value."""

    def clear(self) -> None: ...

    def close(self) -> None: ...


logger = logging.getLogger("winnow")

# What is derived from a message says something about it, so nothing is kept for ever.
DEFAULT_TTL = 30 * 86_400
# A transaction costs as much as some tens of entries, so writes gather for this many seconds.
LINGER = 0.05
# While the backend fails it is tried this often, by the writer alone: no request waits to find out.
RETRY = 1.0
# An idle writer wakes this often to remove what has expired.
TIDY = 60.0
# Bytes that may wait to be written. What comes beyond them is not kept.
MAX_PENDING = 2**25
# Seconds that an answer waits for what it has put to reach the other workers.
SHARE_TIMEOUT = 0.25

_CHECKSUM = 4


class BufferedStore:
    def __init__(self, backend: Backend, workers: bool = False) -> None:
        """`workers` says that other processes on this machine serve the same clients."""
        self._shared = workers or not backend.local
        self.local = backend.local
        self.failing = False
        self._backend = backend
        self._closing = False
        self._pending: dict[str, _Write] = {}
        self._writing: dict[str, _Write] = {}
        self._weight = 0
        self._written: Future[None] = Future()
        self._lock = threading.Lock()
        self._work = threading.Event()
        self._hurry = threading.Event()
        self._writer = threading.Thread(target=self._run, name="store", daemon=True)
        self._writer.start()

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        pending = self._pending
        writing = self._writing
        unwritten = [pending.get(key) or writing.get(key) for key in keys]
        records: Sequence[bytes | None] = [None] * len(keys)
        if not (self.failing or all(unwritten)):
            try:
                records = self._backend.read(keys)
            except StoreError as error:
                self._fail(error)
                self._work.set()
        found = zip(keys, unwritten, records, strict=True)
        return [
            (entry.value if entry.ttl else None) if entry else _verified(key, record) for key, entry, record in found
        ]

    def put(self, items: Mapping[str, bytes], ttl: float | None = None) -> None:
        with self._lock:
            for key, value in items.items():
                if self._weight < MAX_PENDING:
                    self._pending[key] = _Write(value, ttl or DEFAULT_TTL)
                    self._weight += len(key) + len(value)
        if not self._work.is_set():
            self._work.set()

    def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            self._pending.update(dict.fromkeys(keys, _Write(b"", 0)))
        self._work.set()

    def flush(self) -> Future[None]:
        """Writes at once what has been put. The future is done when that is over, even if it failed."""
        written = self._written
        self._hurry.set()
        self._work.set()
        return written

    async def share(self) -> None:
        """Returns once any worker or replica can read what has been put, or the backend has had its chance."""
        if self._shared and not self.failing:
            with suppress(TimeoutError):
                async with asyncio.timeout(SHARE_TIMEOUT):
                    await asyncio.shield(asyncio.wrap_future(self.flush()))

    def close(self) -> None:
        self._closing = True
        self.flush()
        self._writer.join(5 * RETRY)

    def _run(self) -> None:
        while not self._write():
            self._work.wait(0 if self.failing else TIDY)
            self._hurry.wait(RETRY if self.failing else LINGER)
        self._backend.close()

    def _write(self) -> bool:
        """True after the last write."""
        self._work.clear()
        self._hurry.clear()
        with self._lock:
            last = self._closing
            written = self._written
            self._writing = self._pending
            self._pending = {}
            self._written = Future()
            self._weight = 0
        try:
            sealed = {key: (value + _checksum(key, value), ttl) for key, (value, ttl) in self._writing.items()}
            self._backend.write(sealed)
            if self.failing:
                logger.warning("The cache in %s works again.", self._backend.place)
            self.failing = False
        except StoreError as error:
            self._fail(error)
        self._writing = {}
        written.set_result(None)
        return last

    def _fail(self, error: StoreError) -> None:
        if not self.failing:
            self.failing = True
            logger.warning("%s Requests go on without it until it is back.", error)


def open_backend(settings: StoreSettings, home: Path) -> Backend:
    if not settings.redis_url:
        return DiskBackend(home / "cache", settings.max_size)
    if not find_spec("redis"):
        raise ConfigError("A Redis store needs the `redis` extra: pip install 'winnow-gateway[redis]'")
    from gateway.state.redis import RedisBackend

    return RedisBackend(settings.redis_url)


def open_store(settings: StoreSettings, home: Path, workers: bool = False) -> BufferedStore:
    return BufferedStore(open_backend(settings, home), workers)


def _checksum(key: str, value: bytes) -> bytes:
    """SQLite does not notice damage inside a value, and a damaged value would be read again on every turn."""
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(_CHECKSUM)


def _verified(key: str, record: bytes | None) -> bytes | None:
    if not record:
        return None
    value = record[:-_CHECKSUM]
    return value if record.endswith(_checksum(key, value)) else None
