"""Writing the audit log. Nothing here raises, and nothing waits for a reader."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from io import FileIO
from pathlib import Path
from queue import SimpleQueue

from gateway import jsonio
from gateway.audit.metrics import Metrics
from gateway.audit.record import FOLDER, Record
from gateway.audit.wording import console_line
from gateway.config.settings import AuditSettings

logger = logging.getLogger("winnow")

STDOUT = 1
STDERR = 2
CONSOLE_PAUSE = 0.05
DAY = 86_400
FILE_BYTES = 64 * 10**6
# Under a small `max_size`, files are smaller too, so that making room deletes only a part of the log.
FEWEST_FILES = 8
SWEEP_SECONDS = 600
BACKLOG_BYTES = 2**24
DRAIN_SECONDS = 2
# Only what Winnow wrote is ever deleted.
_OWN_FILES = "????????T??????Z-????????.jsonl"


class Files:
    """A worker's own files: a new one each UTC day, or when one is full. Unbuffered, so a kill loses nothing."""

    def __init__(self, folder: Path, retention: float, max_size: int) -> None:
        self._folder = folder
        self._retention = retention
        self._max_size = max_size
        self._file_bytes = min(FILE_BYTES, max_size // FEWEST_FILES)
        self._file: FileIO | None = None
        self._day = 0.0
        # The file ends in a part of a line.
        self._torn = False
        self._failing = False
        self._closed = False
        self._untidy = threading.Event()
        self._tidier = threading.Thread(target=self._keep_tidy, name="audit retention", daemon=True)
        self._tidier.start()

    def write(self, line: bytes) -> bool:
        try:
            file = self._current()
            data = b"\n" + line if self._torn else line
            written = file.write(data)
            self._torn = written < len(data)
            if self._torn:
                # A full disk takes what fits and reports no error until the next write.
                written += file.write(data[written:])
                self._torn = written < len(data)
        except OSError as error:
            if not self._failing:
                logger.warning("Audit records are being lost: %s: %s.", self._folder, error.strerror)
            self._failing = True
            return False
        self._failing = False
        return not self._torn

    def close(self) -> None:
        self._closed = True
        self._untidy.set()
        self._release()
        self._tidier.join(DRAIN_SECONDS)

    def _current(self) -> FileIO:
        now = time.time()
        if self._file:
            state = os.fstat(self._file.fileno())
            # A file with no links was deleted, by an operator or by another worker's retention.
            if state.st_nlink and state.st_size < self._file_bytes and now // DAY == self._day:
                return self._file
        self._release()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(now))}-{secrets.token_hex(4)}.jsonl"
        self._file = FileIO(self._folder / name, "a", opener=lambda path, flags: os.open(path, flags, 0o600))
        self._day = now // DAY
        self._torn = False
        self._untidy.set()
        return self._file

    def _release(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None

    def _keep_tidy(self) -> None:
        while not self._closed:
            # Another worker may be deleting the same files; the next sweep finishes the job.
            with suppress(OSError):
                self._sweep()
            self._untidy.wait(SWEEP_SECONDS)
            self._untidy.clear()

    def _sweep(self) -> None:
        states = {path: path.stat() for path in self._folder.glob(_OWN_FILES)}
        newest_first = sorted(states, key=lambda path: states[path].st_mtime_ns, reverse=True)
        room = self._max_size - self._file_bytes
        oldest = time.time() - self._retention
        for path in newest_first:
            room -= states[path].st_size
            crowded_out = room < 0 and path != newest_first[0]
            if crowded_out or states[path].st_mtime < oldest:
                path.unlink(missing_ok=True)


class Stream:
    """Standard output or error, written by a thread: a pipe that nobody reads must not stop the gateway."""

    def __init__(
        self,
        descriptor: int,
        on_loss: Callable[[int], None] = lambda lines: None,
        lock: AbstractContextManager[object] | None = None,
        pause: float = 0.0,
    ) -> None:
        """`on_loss` hears of lines that were taken and could not be written. `pause` gathers lines into one write."""
        self._descriptor = descriptor
        self._on_loss = on_loss
        self._lock = lock or nullcontext()
        self._pause = pause
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        # In bytes. Each has one thread that writes to it.
        self._taken = 0
        self._done = 0
        self._thread = threading.Thread(target=self._drain, name="audit stream", daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> bool:
        if self._taken - self._done > BACKLOG_BYTES:
            return False
        self._taken += len(line)
        self._lines.put(line)
        return True

    def close(self) -> None:
        self._lines.put(b"")
        self._thread.join(DRAIN_SECONDS)

    def _drain(self) -> None:
        while True:
            lines = [self._lines.get()]
            lines += [self._lines.get() for _ in range(self._lines.qsize())]
            data = b"".join(lines)
            self._send(data)
            self._done += len(data)
            if b"" in lines:
                return
            time.sleep(self._pause)

    def _send(self, data: bytes) -> None:
        try:
            with self._lock:
                while data:
                    written = os.write(self._descriptor, data)
                    data = data[written:]
        except OSError:
            self._on_loss(data.count(b"\n"))


class AuditLog:
    def __init__(self, settings: AuditSettings, home: Path) -> None:
        self.folder = home / FOLDER
        self.metrics = Metrics()
        self.store_text = settings.store_text
        self._console = Stream(STDERR, pause=CONSOLE_PAUSE) if settings.console else None
        # Each outlet, with the records it has lost since its last line. Its next line reports them.
        self._outlets: dict[Files | Stream, int] = {}
        if settings.output != "stdout":
            self._outlets[Files(self.folder, settings.retention, settings.max_size)] = 0
        if settings.output != "files":
            self._outlets[self._stdout(home)] = 0

    def write(self, entry: Record, routed: bool = True) -> None:
        """Called on the event loop, once for each request. Never raises. `routed` says that its model has a route."""
        self._store(entry)
        if self._console:
            self._console.write(console_line(entry).encode())
        # Shared counters are files, and opening one can fail.
        with suppress(OSError):
            self.metrics.count(entry, routed)

    def lose(self, request_id: str, error: Exception) -> None:
        """Counts a request whose record could not be made."""
        logger.warning("The audit record of %s could not be made (%s).", request_id, type(error).__name__)
        for outlet in self._outlets:
            self._lose(outlet)

    def close(self) -> None:
        for outlet in (*self._outlets, self._console):
            if outlet:
                outlet.close()

    def _store(self, entry: Record) -> None:
        for outlet, lost in self._outlets.items():
            entry.lost = lost
            if outlet.write(jsonio.dumps(entry) + b"\n"):
                self._outlets[outlet] = 0
            else:
                self._lose(outlet)

    def _lose(self, outlet: Files | Stream) -> None:
        self._outlets[outlet] += 1
        self.metrics.lost.inc()

    def _stdout(self, home: Path) -> Stream:
        from filelock import FileLock

        # Workers share the pipe, which keeps only writes of up to 4 kB in one piece.
        return Stream(STDOUT, self.metrics.lost.inc, FileLock(home / "stdout.lock"))
