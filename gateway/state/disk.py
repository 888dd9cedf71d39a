"""The store on one machine: a diskcache folder, size-capped, that is made anew if it is damaged or deleted.

diskcache takes a transaction and several statements for each key, and a history has thousands. So it keeps the schema,
the counts and the clean-up, while its table is read and written here, in one statement for any number of keys.
"""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import DBNAME, MODE_RAW

from gateway import jsonio
from gateway.errors import StoreError
from gateway.state.store import Entry

# Seconds. Readers never wait for a writer, only for a recovery or a foreign lock, and may be on the event loop.
READ_TIMEOUT = 0.05
WRITE_TIMEOUT = 2.0
# A full cache is cut back to this share of its cap, so that the next write need not cut it again.
LOW_WATER = 0.95

_LIVE = f"raw = 1 AND mode = {MODE_RAW} AND typeof(value) = 'blob' AND expire_time > :now"
_READ = f"SELECT key, value FROM Cache WHERE key IN (SELECT value FROM json_each(:keys)) AND {_LIVE}"
_SIZES = f"SELECT CAST(key AS TEXT), length(value) FROM Cache WHERE {_LIVE}"
# `executemany` would take the interpreter's lock from the requests again for every row.
_WRITE = f"""
    INSERT INTO Cache (key, raw, mode, store_time, expire_time, value)
    SELECT key, 1, {MODE_RAW}, :now, :now + json_extract(value, '$[0]'),
           substr(:blob, json_extract(value, '$[1]'), json_extract(value, '$[2]'))
    FROM json_each(:index) WHERE true
    ON CONFLICT (key, raw) DO UPDATE
    SET mode = excluded.mode, store_time = :now, expire_time = excluded.expire_time, value = excluded.value
"""
_EXPIRE = "DELETE FROM Cache WHERE expire_time < :now"
_EVICT = "DELETE FROM Cache WHERE rowid IN (SELECT rowid FROM Cache ORDER BY store_time LIMIT :count)"
# These say nothing against the file itself.
_PASSING = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")
# A mapped file that shrinks kills the process that reads it.
_PRAGMAS = {"sqlite_mmap_size": 0, "sqlite_secure_delete": 1}
_INDEX_BYTES = 2**15


class _Inert(diskcache.Disk):  # type: ignore[misc]
    """A row can tell diskcache to unpickle it or to delete any file, so whoever can write the folder could too."""

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> None:
        return None

    def get(self, key: Any, raw: bool) -> None:
        return None

    def remove(self, file_path: str) -> None:
        pass


class DiskBackend:
    local = True

    def __init__(self, folder: Path, max_size: int) -> None:
        self.place, self._max_size = str(folder), max_size
        self._file, self._log, self._index = (folder / f"{DBNAME}{suffix}" for suffix in ("", "-wal", "-shm"))
        self._readers = threading.local()
        self._cache: Any = None
        self._opened: int | None = None
        self._damaged: int | None = None

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        found = dict(self._select(_READ, keys=jsonio.dumps(keys).decode()))
        return list(map(found.get, keys))

    def sizes(self) -> Iterable[tuple[str, int]]:
        return self._select(_SIZES)

    def write(self, entries: Mapping[str, Entry]) -> None:
        starts = accumulate((len(entry.value) for entry in entries.values()), initial=1)
        index = {
            key: (ttl, start, len(value)) for (key, (value, ttl)), start in zip(entries.items(), starts, strict=False)
        }
        blob = b"".join([entry.value for entry in entries.values()])
        with self._watched():
            cache = self._open()
            cache._sql(_WRITE, {"now": time.time(), "index": jsonio.dumps(index).decode(), "blob": blob})
            cache._sql(_EXPIRE, {"now": time.time()})
            while (volume := cache.volume()) > self._max_size:
                excess = math.ceil(len(cache) * (1 - LOW_WATER * self._max_size / volume))
                if not cache._sql(_EVICT, {"count": excess}).rowcount:
                    break
            if not entries:
                # When idle: SQLite's own log still holds what was deleted.
                cache._sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def clear(self) -> None:
        """Whoever has the files open sees that they are gone, and starts new ones."""
        try:
            for path in (self._log, self._index, self._file):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        cache, self._cache, self._opened = self._cache, None, None
        if cache is not None:
            with suppress(sqlite3.Error):
                cache.close()

    def _select(self, query: str, **values: str) -> list[Any]:
        reader = self._readers
        with self._watched() as identity:
            if identity is None:
                return []
            if getattr(reader, "identity", None) != identity:
                # Not diskcache's own connection, whose opening waits a minute for a lock.
                reader.connection = sqlite3.connect(f"{self._file.absolute().as_uri()}?mode=rw", READ_TIMEOUT, uri=True)
                reader.identity = identity
            try:
                rows: list[Any] = reader.connection.execute(query, {"now": time.time(), **values}).fetchall()
            except sqlite3.OperationalError:
                if identity == self._opened:
                    raise
                return []  # The writer is still making it.
            return rows

    def _open(self) -> Any:
        identity = self._identity()
        if identity is None or identity != self._opened or identity == self._damaged:
            if identity in (None, self._damaged):
                self.clear()
            self.close()
            self._damaged, folder = None, self._file.parent
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
            self._cache = diskcache.Cache(folder, WRITE_TIMEOUT, _Inert, size_limit=self._max_size, **_PRAGMAS)
            self._opened = self._identity()
        return self._cache

    def _identity(self) -> int | None:
        try:
            return self._file.stat().st_ino
        except FileNotFoundError:
            return None

    @contextmanager
    def _watched(self) -> Iterator[int | None]:
        """Gives the identity of the file. If the file proves damaged, the next write replaces it."""
        identity = None
        try:
            identity = self._identity()
            with suppress(FileNotFoundError):
                # SQLite always maps its index, and rebuilds one that is wrong but not one that is short.
                if self._opened and self._index.stat().st_size < _INDEX_BYTES:
                    os.truncate(self._index, _INDEX_BYTES)
            yield identity
        except OSError as error:
            raise self._failure(error) from None
        except StoreError:
            raise
        except Exception as error:
            # diskcache takes its settings from the file, so damage can raise anything.
            if not getattr(error, "sqlite_errorname", "").startswith(_PASSING):
                self._damaged = identity
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> StoreError:
        return StoreError(f"The cache in {self.place} cannot be used ({error}).")
