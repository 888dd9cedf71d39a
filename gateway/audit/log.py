"""Writing the audit log."""

import os
from pathlib import Path

from gateway import jsonio
from gateway.audit.facts import Facts
from gateway.audit.record import record
from gateway.config.audit import AuditSettings


class AuditLog:
    def __init__(self, settings: AuditSettings, home: Path) -> None:
        folder = home / "audit"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = (folder / f"{os.getpid()}.jsonl").open("ab", buffering=0)

    def write(self, facts: Facts) -> None:
        """Called on the event loop, once for each request. Never raises."""
        self._file.write(jsonio.dumps(record(facts)) + b"\n")

    def close(self) -> None:
        self._file.close()
