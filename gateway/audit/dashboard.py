"""The dashboard's page and its figures. Everything here blocks."""

import base64
import hashlib
import threading
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from gateway.audit.queries import GROUPS, open_records

MOST_MODELS = 20
RECENT = 25
MOST_BARS = 60
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)
_PAGE = Path(__file__).with_name("page")
# A query takes every core, and memory in proportion to the log, so open tabs take turns.
_ONE_AT_A_TIME = threading.Lock()


@cache
def page() -> tuple[str, str]:
    """One document, and the Content-Security-Policy under which only its own script and style can run."""
    html, style, charts, main = (
        (_PAGE / name).read_text("utf-8") for name in ("index.html", "style.css", "charts.js", "main.js")
    )
    script = charts + main
    document = html.replace("<style>", f"<style>{style}").replace("</script>", f"{script}</script>")
    return document, (
        f"default-src 'none'; script-src {_hashed(script)}; style-src {_hashed(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )


def overview(folder: Path, hours: int | None) -> dict[str, Any]:
    since = datetime.now(UTC) - timedelta(hours=hours) if hours else None
    with _ONE_AT_A_TIME, open_records([folder], since) as records:
        records.hold()
        models = records.report(GROUPS["model"])
        span = records.query("SELECT epoch(max(time) - min(time)) AS span FROM records WHERE readable")[0]["span"]
        step = _step(span or 0)
        series = records.report(f"epoch_ms(time) // {step * 1000} * {step}")
        recent = records.query(
            f"""SELECT request_id, epoch_ms(time) / 1000 AS time, model, policy, status, error, fallback, shadow,
                       served, tokens_in, tokens_out, cost, measured, ttft_ms
                FROM records WHERE readable ORDER BY records.time DESC LIMIT {RECENT}"""
        )
    return {
        "total": models.total,
        "unreadable_lines": models.unreadable_lines,
        "models": sorted(models.groups, key=lambda row: -row["requests"])[:MOST_MODELS],
        "more_models": max(0, len(models.groups) - MOST_MODELS),
        "step": step,
        "series": series.groups,
        "recent": recent,
    }


def _step(span: float) -> int:
    """Seconds to a bar."""
    least, day = span / (MOST_BARS - 1), _STEPS[-1]
    return next((step for step in _STEPS if step >= least), int(least // day + 1) * day)


def _hashed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
