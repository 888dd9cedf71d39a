"""Sums over the audit log, by DuckDB. Everything here blocks, and importing it takes a tenth of a second."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import duckdb

from gateway.audit.reading import log_files
from gateway.audit.record import VERSION
from gateway.errors import InvalidRequest

Row = dict[str, Any]

GROUPS = {"model": "model", "policy": "policy", "client": "client", "day": "time::DATE::VARCHAR"}
PERCENTILES = (50, 95, 99)

# The JSON reader is built in. Nothing is downloaded, and nothing spills into the working folder.
_SETTINGS: Row = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
_COLUMNS = {
    **dict.fromkeys(("request_id", "client", "model", "policy", "error", "fallback"), "VARCHAR"),
    **dict.fromkeys(("v", "status", "lost", "tokens_in", "tokens_out", "prompt_tokens", "cached_tokens"), "BIGINT"),
    **dict.fromkeys(("overhead_ms", "ttft_ms", "cost", "cost_without"), "DOUBLE"),
    **dict.fromkeys(("shadow", "measured"), "BOOLEAN"),
    "time": "TIMESTAMP",
}
_FROM_FILES = f"""
    read_json($files, columns = {_COLUMNS}, format = 'newline_delimited', ignore_errors = true,
              hive_partitioning = false)"""
_FROM_NOTHING = f"""
    (SELECT {", ".join(f"NULL::{kind} AS {name}" for name, kind in _COLUMNS.items())} FROM unnest($files::VARCHAR[]))"""
# A torn line comes as a row of nulls. `served` is Record.served. A shadowed request really went whole, at full price.
_RECORDS = f"""
    SELECT *, coalesce(v = {VERSION} AND time IS NOT NULL, false) AS readable,
           status < 300 OR ttft_ms IS NOT NULL OR cost IS NOT NULL AS served,
           if(shadow, tokens_in, tokens_out) AS sent, if(shadow, cost_without, cost) AS paid
    FROM %s WHERE NOT readable OR time >= $since"""
# A call that is only passed through has no tokens, and is left out of times and prices.
# An aggregate's FILTER would read better than these conditionals, and makes a large report a third slower.
_FIGURES = {
    "requests": "count(*)",
    "tokens_in": "coalesce(sum(if(served, tokens_in, 0)), 0)",
    "tokens_out": "coalesce(sum(if(served, sent, 0)), 0)",
    "tokens_saved": "coalesce(sum(if(served, tokens_in - sent, 0)), 0)",
    "cost": "sum(paid)",
    "cost_without": "sum(cost_without)",
    "cost_saved": "sum(cost_without - paid)",
    "cost_measured": "sum(if(measured, paid, paid * 0))",
    "cost_estimated": "sum(if(measured, paid * 0, paid))",
    "measured_requests": "count(if(measured, paid, NULL))",
    "estimated_requests": "count(if(measured, NULL, paid))",
    "unpriced_requests": "count(if(served AND tokens_in > 0 AND paid IS NULL, 1, NULL))",
    "cache_hit_share": "sum(cached_tokens) / nullif(sum(if(cached_tokens IS NULL, 0, prompt_tokens)), 0)",
    "errors": "count(if(status >= 400 AND status != 499, 1, NULL))",
    "cancelled": "count(if(status = 499, 1, NULL))",
    "fallbacks": "count(fallback)",
    "shadow_requests": "count(if(shadow AND served, 1, NULL))",
    "shadow_tokens_in": "coalesce(sum(if(shadow AND served, tokens_in, 0)), 0)",
    "shadow_tokens_saved": "coalesce(sum(if(shadow AND served, tokens_in - tokens_out, 0)), 0)",
    "shadow_cost_without": "sum(if(shadow, cost_without, NULL))",
    "shadow_cost_saved": "sum(if(shadow, cost_without - cost, NULL))",
    "lost_records": "coalesce(sum(lost), 0)",
    "ttft": f"quantile_cont(if(tokens_in > 0, ttft_ms, NULL), {[p / 100 for p in PERCENTILES]})",
    "overhead": f"quantile_cont(if(served AND tokens_in > 0, overhead_ms, NULL), {[p / 100 for p in PERCENTILES]})",
}
_SELECTED = ", ".join(f'{sql} AS "{name}"' for name, sql in _FIGURES.items())


@dataclass(frozen=True)
class Report:
    total: Row
    groups: list[Row]
    """Each has its value under `key`."""
    unreadable_lines: int


class Records:
    """The records of some files, since some time."""

    def __init__(self, database: duckdb.DuckDBPyConnection, places: Sequence[Path], since: datetime | None) -> None:
        self._database, self._places, self._since, self._held = database, places, since, False

    def hold(self) -> None:
        """Reads the files once, for several queries."""
        self._scan("CREATE TABLE records AS {}")
        self._held = True

    def query(self, sql: str) -> list[Row]:
        """`sql` reads `records`. It is always Winnow's own text: paths and times are parameters."""
        cursor = self._database.execute(sql) if self._held else self._scan("WITH records AS ({}) " + sql)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def report(self, key: str) -> Report:
        """In all, and by the expression `key`."""
        rows = self.query(
            f"""SELECT readable, grouping(key) AS whole, key, {_SELECTED} FROM (SELECT *, {key} AS key FROM records)
                GROUP BY GROUPING SETS ((readable), (readable, key)) ORDER BY key"""
        )
        totals = {row["readable"]: row for row in rows if row["whole"]}
        groups = [{"key": row["key"], **_figures(row)} for row in rows if row["readable"] and not row["whole"]]
        total = totals.get(True) or self.query(f"SELECT {_SELECTED} FROM records WHERE false")[0]
        return Report(_figures(total), groups, totals[False]["requests"] if False in totals else 0)

    def _scan(self, template: str) -> duckdb.DuckDBPyConnection:
        since = self._since.astimezone(UTC).replace(tzinfo=None) if self._since else datetime.min
        while True:
            files = log_files(self._places, self._since)
            sql = template.format(_RECORDS % (_FROM_FILES if files else _FROM_NOTHING))
            try:
                # DuckDB takes every path for a pattern.
                return self._database.execute(sql, {"files": [glob.escape(str(f)) for f in files], "since": since})
            except duckdb.Error as error:
                # If retention deleted a file meanwhile, the rest are read again.
                if all(file.exists() for file in files):
                    raise InvalidRequest(f"the audit log cannot be read: {str(error).splitlines()[0]}") from None


@contextmanager
def open_records(places: Sequence[Path], since: datetime | None = None) -> Iterator[Records]:
    with duckdb.connect(config=_SETTINGS) as database:
        database.execute("SET enable_progress_bar = false")
        yield Records(database, places, since)


def _figures(row: Row) -> Row:
    figures: Row = {name: round(value, 10) if isinstance(value := row[name], float) else value for name in _FIGURES}
    for name in ("ttft", "overhead"):
        for percentile, value in zip(PERCENTILES, figures.pop(name) or [None] * len(PERCENTILES), strict=True):
            figures[f"{name}_p{percentile}_ms"] = value and round(value, 2)
    return figures
