"""Where lines go. Neither outlet raises, and neither waits for a reader."""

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

logger = logging.getLogger("winnow")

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
        self._folder, self._retention, self._max_size = folder, retention, max_size
        self._file_bytes = min(FILE_BYTES, max_size // FEWEST_FILES)
        self._file: FileIO | None = None
        self._day, self._torn, self._failing, self._closed = 0.0, False, False, False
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
        self._day, self._torn = now // DAY, False
        self._untidy.set()
        return self._file

    def _release(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()

    def _keep_tidy(self) -> None:
        while not self._closed:
            # Another worker may be deleting the same files; the next sweep finishes the job.
            with suppress(OSError):
                self._sweep()
            self._untidy.wait(SWEEP_SECONDS)
            self._untidy.clear()

    def _sweep(self) -> None:
        files = [(path.stat(), path) for path in self._folder.glob(_OWN_FILES)]
        room, oldest = self._max_size - self._file_bytes, time.time() - self._retention
        for place, (state, path) in enumerate(sorted(files, key=lambda file: -file[0].st_mtime_ns)):
            room -= state.st_size
            if state.st_mtime < oldest or (room < 0 and place):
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
        self._descriptor, self._on_loss, self._lock, self._pause = descriptor, on_loss, lock or nullcontext(), pause
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._taken = self._done = 0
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
            lines = [self._lines.get(), *(self._lines.get() for _ in range(self._lines.qsize()))]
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
                    data = data[os.write(self._descriptor, data) :]
        except OSError:
            self._on_loss(data.count(b"\n"))
