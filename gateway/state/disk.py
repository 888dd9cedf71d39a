"""The store on one machine: a SQLite file, size-capped, that is made anew if it is damaged or deleted.

A history has thousands of keys, so each read and each write is one statement for any number of them.
"""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from gateway import jsonio
from gateway.errors import StoreError

# Seconds. Readers never wait for a writer, only for a recovery or a foreign lock, and may be on the event loop.
READ_TIMEOUT = 0.05
WRITE_TIMEOUT = 2.0
# A full cache is cut back to this share of its cap, so that the next write need not cut it again.
LOW_WATER = 0.95

# A file of any other version is replaced.
_VERSION = 2
_SCHEMA = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    CREATE TABLE Cache (key TEXT PRIMARY KEY, expires REAL, value BLOB);
    CREATE INDEX Expiry ON Cache (expires);
    PRAGMA user_version = {_VERSION};
"""
_WRITER_SETTINGS = "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
_LIVE = "typeof(value) = 'blob' AND expires > :now"
_READ = f"SELECT key, value FROM Cache WHERE key IN (SELECT value FROM json_each(:keys)) AND {_LIVE}"
_SIZES = f"SELECT CAST(key AS TEXT), length(value) FROM Cache WHERE {_LIVE}"
# `executemany` would take the interpreter's lock from the requests again for every row.
_WRITE = """
    INSERT OR REPLACE INTO Cache (key, expires, value)
    SELECT key, :now + json_extract(value, '$[0]'),
           substr(:blob, json_extract(value, '$[1]'), json_extract(value, '$[2]'))
    FROM json_each(:index)
"""
_EXPIRE = "DELETE FROM Cache WHERE expires <= :now"
# A row that is written gets the highest rowid, so the lowest are the oldest.
_EVICT = "DELETE FROM Cache WHERE rowid IN (SELECT rowid FROM Cache ORDER BY rowid LIMIT :count)"
_FILE_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
# These errors say nothing against the file itself.
_PASSING = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")
_INDEX_BYTES = 2**15


class DiskBackend:
    """A file is known by its inode, so that one which has been replaced is noticed."""

    local = True

    def __init__(self, folder: Path, max_size: int) -> None:
        self.place = str(folder)
        self._max_size = max_size
        self._file = folder / "cache.db"
        self._log = folder / "cache.db-wal"
        self._index = folder / "cache.db-shm"
        self._readers = threading.local()
        self._writer: sqlite3.Connection | None = None
        self._writer_inode: int | None = None
        self._damaged_inode: int | None = None

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        found = dict(self._select(_READ, keys=jsonio.dumps(keys).decode()))
        return list(map(found.get, keys))

    def sizes(self) -> Iterable[tuple[str, int]]:
        return self._select(_SIZES)

    def write(self, entries: Mapping[str, tuple[bytes, float]]) -> None:
        index = {}
        start = 1
        for key, (value, ttl) in entries.items():
            index[key] = (ttl, start, len(value))
            start += len(value)
        blob = b"".join([value for value, _ in entries.values()])
        with self._watched():
            connection = self._open()
            now = time.time()
            connection.execute(_WRITE, {"now": now, "index": jsonio.dumps(index).decode(), "blob": blob})
            connection.execute(_EXPIRE, {"now": now})
            self._evict(connection)
            if not entries:
                # When idle: SQLite's own log still holds what was deleted.
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def clear(self) -> None:
        """Whoever has the files open sees that they are gone, and starts new ones."""
        with self._watched():
            for path in (self._log, self._index, self._file):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._writer:
            with suppress(sqlite3.Error):
                self._writer.close()
        self._writer = None
        self._writer_inode = None

    def _evict(self, connection: sqlite3.Connection) -> None:
        while (size := _scalar(connection, _FILE_SIZE)) > self._max_size:
            rows = _scalar(connection, "SELECT count(*) FROM Cache")
            if not rows:
                return
            surplus = 1 - LOW_WATER * self._max_size / size
            connection.execute(_EVICT, {"count": math.ceil(rows * surplus)})

    def _select(self, query: str, **values: str) -> list[Any]:
        reader = self._readers
        with self._watched() as inode:
            if inode is None:
                return []
            if getattr(reader, "inode", None) != inode:
                reader.connection = self._connect(READ_TIMEOUT)
                if not _is_current(reader.connection):
                    reader.connection.close()
                    reader.inode = None
                    return []
                reader.inode = inode
            rows: list[Any] = reader.connection.execute(query, {"now": time.time(), **values}).fetchall()
            return rows

    def _open(self) -> sqlite3.Connection:
        if self._writer and self._inode() == self._writer_inode != self._damaged_inode:
            return self._writer
        folder = self._file.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        # Workers that start together must not each replace the others' file.
        with FileLock(folder / "cache.lock", WRITE_TIMEOUT):
            if not self._is_usable():
                self.clear()
                self._create()
            self.close()
            self._damaged_inode = None
            self._writer = self._connect(WRITE_TIMEOUT)
            self._writer.executescript(_WRITER_SETTINGS)
            self._writer_inode = self._inode()
        return self._writer

    def _is_usable(self) -> bool:
        if self._inode() in (None, self._damaged_inode):
            return False
        with closing(self._connect(WRITE_TIMEOUT)) as connection:
            return _is_current(connection)

    def _create(self) -> None:
        """Under another name at first, so that no reader finds it half made."""
        draft = self._file.with_name("new.db")
        draft.unlink(missing_ok=True)
        with closing(sqlite3.connect(draft)) as connection:
            connection.executescript(_SCHEMA)
        draft.replace(self._file)

    def _connect(self, timeout: float) -> sqlite3.Connection:
        uri = f"{self._file.absolute().as_uri()}?mode=rw"
        return sqlite3.connect(uri, timeout, isolation_level=None, uri=True)

    def _inode(self) -> int | None:
        try:
            return self._file.stat().st_ino
        except FileNotFoundError:
            return None

    @contextmanager
    def _watched(self) -> Iterator[int | None]:
        """Gives the file's inode. If the file proves damaged, the next write replaces it."""
        inode = None
        try:
            inode = self._inode()
            with suppress(FileNotFoundError):
                # SQLite always maps its index, and rebuilds one that is wrong but not one that is short.
                if self._writer and self._index.stat().st_size < _INDEX_BYTES:
                    os.truncate(self._index, _INDEX_BYTES)
            yield inode
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            passing = isinstance(error, OSError) or getattr(error, "sqlite_errorname", "").startswith(_PASSING)
            if not passing:
                self._damaged_inode = inode
            raise StoreError(f"The cache in {self.place} cannot be used ({error}).") from None


def _scalar(connection: sqlite3.Connection, query: str) -> int:
    value: int = connection.execute(query).fetchall()[0][0]
    return value


def _is_current(connection: sqlite3.Connection) -> bool:
    return _scalar(connection, "PRAGMA user_version") == _VERSION
