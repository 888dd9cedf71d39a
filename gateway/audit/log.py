"""Writing the audit log."""

import logging
from contextlib import suppress
from pathlib import Path

from gateway import jsonio
from gateway.audit.metrics import Metrics
from gateway.audit.outlets import Files, Stream
from gateway.audit.reading import FOLDER
from gateway.audit.record import Record
from gateway.audit.wording import console_line
from gateway.config.settings import AuditSettings

logger = logging.getLogger("winnow")

STDOUT, STDERR = 1, 2
CONSOLE_PAUSE = 0.05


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
        for outlet, entry.lost in self._outlets.items():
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
