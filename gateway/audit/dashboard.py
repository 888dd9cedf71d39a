"""The dashboard's page and its figures. Everything here blocks."""

import base64
import hashlib
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from gateway.audit.failures import failure
from gateway.audit.queries import MODES, Criteria, LogTable, Row

MOST_GROUPS = 20
PAGE_LENGTH = 25
MOST_BARS = 60
# The log is kept in memory while someone is looking, and for this long afterwards.
IDLE_SECONDS = 600
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)
_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("common.js", "charts.js", "overview.js", "request.js", "main.js")


@cache
def page() -> tuple[str, str]:
    """One document, and the Content-Security-Policy under which only its own script and style can run."""
    style = (_PAGE / "style.css").read_text("utf-8")
    script = "\n".join((_PAGE / name).read_text("utf-8") for name in _SCRIPTS)
    document = (_PAGE / "index.html").read_text("utf-8")
    document = document.replace("<style>", f"<style>{style}").replace("</script>", f"{script}</script>")
    policy = (
        f"default-src 'none'; script-src {_hashed(script)}; style-src {_hashed(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    return document, policy


class Dashboard:
    """Answers the page's questions about one audit folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A query takes every core, so open tabs take turns.
        self._lock = threading.Lock()
        self._log: LogTable | None = None
        self._release_timer: threading.Timer | None = None

    def overview(self, criteria: Criteria, by: str, worst_first: bool, offset: int) -> Row:
        """`offset` is how many seconds the reader's time zone is ahead of UTC."""
        now = datetime.now(UTC).timestamp()
        with self._current(criteria.since) as log:
            report = log.report(criteria, by, MOST_GROUPS, worst_first)
            modes = {mode: log.brief(replace(criteria, mode=mode)) for mode in MODES}
            oldest = min(brief["oldest"] or now for brief in modes.values())
            start = criteria.since.timestamp() if criteria.since else oldest
            step = _step(now - start)
            return {
                "time": now,
                "total": report.total,
                "groups": report.groups,
                "more_groups": report.more_groups,
                "modes": modes,
                "failures": [_with_failure(row) for row in log.failures(criteria)],
                "streak": _with_failure(log.streak(criteria)),
                "unreadable_lines": log.unreadable_lines(),
                "timeline": {
                    "first": (start + offset) // step * step - offset,
                    "last": (now + offset) // step * step - offset,
                    "step": step,
                    "rows": log.series(criteria, step, offset),
                },
            }

    def requests(self, criteria: Criteria, kind: str | None, words: str, page: int) -> Row:
        """The first page is 1."""
        now = datetime.now(UTC).timestamp()
        rows = range((page - 1) * PAGE_LENGTH, page * PAGE_LENGTH)
        with self._current(criteria.since) as log:
            count, found = log.requests(criteria, kind, words, rows)
        return {"time": now, "count": count, "skipped": rows.start, "rows": [_with_failure(row) for row in found]}

    @contextmanager
    def _current(self, since: datetime | None) -> Iterator[LogTable]:
        with self._lock:
            if self._release_timer:
                self._release_timer.cancel()
            self._release_timer = threading.Timer(IDLE_SECONDS, self._release)
            self._release_timer.daemon = True
            self._release_timer.start()
            self._log = self._log or LogTable([self._folder])
            self._log.load(since)
            self._log.compact()
            yield self._log

    def _release(self) -> None:
        with self._lock:
            if self._log:
                self._log.close()
            self._log = None


@cache
def dashboard_of(folder: Path) -> Dashboard:
    return Dashboard(folder)


def _with_failure(row: Row) -> Row:
    return {**row, "failure": failure(row["status"], row["error"], row["blame"])}


def _step(span: float) -> int:
    """Seconds to a bar."""
    least = span / MOST_BARS
    day = _STEPS[-1]
    return next((step for step in _STEPS if step >= least), math.ceil(least / day) * day)


def _hashed(source: str) -> str:
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
