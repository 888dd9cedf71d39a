"""Sums and searches over the audit log, by DuckDB. Everything here blocks, and importing it takes a tenth of a second.

The SQL is always Winnow's own text. Paths, times and whatever a user typed are parameters.
"""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import duckdb

from gateway.audit.record import LEAST_LOSS, VERSION, log_files
from gateway.errors import InvalidRequest

Row = dict[str, Any]
Mode = Literal["live", "shadow"]

MODES: tuple[Mode, ...] = ("live", "shadow")
PERCENTILES = (50, 95, 99)

# The JSON reader is built in. Nothing is downloaded, and nothing spills into the working folder.
_SETTINGS: Row = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
_COLUMNS = {
    **dict.fromkeys(("request_id", "client", "session", "model", "policy", "error", "blame", "fallback"), "VARCHAR"),
    **dict.fromkeys(("v", "status", "lost", "asks", "rereads"), "BIGINT"),
    **dict.fromkeys(("tokens_in", "tokens_out", "prompt_tokens", "cached_tokens", "discarded_tokens"), "BIGINT"),
    **dict.fromkeys(("overhead_ms", "ttft_ms", "cost", "cost_without", "discarded_cost"), "DOUBLE"),
    **dict.fromkeys(("shadow", "measured"), "BOOLEAN"),
    "time": "TIMESTAMP",
}
_CREATE = f"CREATE TABLE lines ({', '.join(f'{name} {kind}' for name, kind in _COLUMNS.items())}, file BIGINT)"
_INSERT = f"""
    INSERT INTO lines SELECT *, $first + file_index
    FROM read_json($files, columns = {_COLUMNS}, format = 'newline_delimited', ignore_errors = true,
                   hive_partitioning = false)"""
# A torn line comes as a row of nulls.
_READABLE = f"coalesce(v = {VERSION} AND time IS NOT NULL, false)"
# `served` is Record.served. A request in shadow really went whole, at full price, and is counted so unless shadow
# requests alone are selected. Then they are counted as if their plans had been followed.
_RECORDS = f"""
    SELECT *,
           status < 300 OR ttft_ms IS NOT NULL OR cost IS NOT NULL AS served,
           status >= 400 AND status != 499 AS failed,
           NOT shadow OR $as_planned AS planned,
           if(planned, tokens_out, tokens_in) AS sent,
           if(planned, cost, cost_without) AS paid,
           cost_without - paid - coalesce(discarded_cost, 0) AS saved,
           served AND (sent < tokens_in OR coalesce(asks, 0) > 0) AS pruned
    FROM lines WHERE {_READABLE}"""
_KEYS = {
    "model": "model",
    "policy": "policy",
    "client": "client",
    "session": "session",
    "day": "time::DATE::VARCHAR",
}
_SHARES = [percentile / 100 for percentile in PERCENTILES]
# A call that is only passed through has no tokens, and is left out of times and prices.
# An aggregate's FILTER would read better than these conditionals, and makes a large report a third slower.
_FIGURES = {
    "requests": "count(*)",
    "tokens_in": "coalesce(sum(if(served, tokens_in, 0)), 0)",
    "tokens_out": "coalesce(sum(if(served, sent, 0)), 0)",
    "tokens_saved": "coalesce(sum(if(served, tokens_in - sent, 0)), 0)",
    "cost": "sum(paid)",
    "cost_without": "sum(cost_without)",
    "cost_saved": "sum(saved)",
    "cost_measured": "sum(if(measured, paid, paid * 0))",
    "cost_estimated": "sum(if(measured, paid * 0, paid))",
    "measured_requests": "count(if(measured, paid, NULL))",
    "estimated_requests": "count(if(measured, NULL, paid))",
    "unpriced_requests": "count(if(served AND tokens_in > 0 AND paid IS NULL, 1, NULL))",
    "cache_hit_share": "sum(cached_tokens) / nullif(sum(if(cached_tokens IS NULL, 0, prompt_tokens)), 0)",
    "errors": "count(if(failed, 1, NULL))",
    "cancelled": "count(if(status = 499, 1, NULL))",
    "fallbacks": "count(fallback)",
    "shadow_requests": "count(if(shadow AND served, 1, NULL))",
    "shadow_tokens_in": "coalesce(sum(if(shadow AND served, tokens_in, 0)), 0)",
    "shadow_tokens_saved": "coalesce(sum(if(shadow AND served, tokens_in - tokens_out, 0)), 0)",
    "shadow_cost_without": "sum(if(shadow, cost_without, NULL))",
    "shadow_cost_saved": "sum(if(shadow, cost_without - cost, NULL))",
    "lost_records": "coalesce(sum(lost), 0)",
    **{
        f"{name}_p{percentile}_ms": f"round(quantile_cont({times}, {_SHARES})[{place}], 2)"
        for name, times in (
            ("ttft", "if(tokens_in > 0, ttft_ms, NULL)"),
            ("overhead", "if(served AND tokens_in > 0, overhead_ms, NULL)"),
        )
        for place, percentile in enumerate(PERCENTILES, 1)
    },
    "pruned_requests": "count(if(pruned, 1, NULL))",
    "asking_requests": "count(if(pruned AND asks > 0, 1, NULL))",
    "ask_share": "count(if(pruned AND asks > 0, 1, NULL)) / nullif(count(if(pruned, 1, NULL)), 0)",
    "asks": "coalesce(sum(asks), 0)",
    "discarded_tokens": "coalesce(sum(discarded_tokens), 0)",
    "discarded_cost": "coalesce(sum(discarded_cost), 0)",
    "rereads": "coalesce(sum(if(planned, rereads, 0)), 0)",
}
_SERIES = ("tokens_in", "tokens_out", "tokens_saved", "cost_without", "cost_saved", "ttft_p50_ms", "ttft_p95_ms")
_BRIEF = ("requests", "errors", "tokens_in", "tokens_saved", "cost_without", "cost_saved")
# Each conversation's saving, in all or within a group.
_CONVERSATIONS = f"""
    SELECT {{key}} AS key, session, sum(saved) AS balance, balance < -{LEAST_LOSS} AS losing FROM records
    WHERE planned AND session IS NOT NULL AND saved IS NOT NULL GROUP BY ALL"""
_NO_CONVERSATIONS = {"conversations": 0, "losing_conversations": 0, "losing_cost": 0}
# The requests behind each count.
KINDS = {
    "errors": "failed",
    "cancelled": "status = 499",
    "fallbacks": "fallback IS NOT NULL",
    "unpriced": "served AND tokens_in > 0 AND paid IS NULL",
    "asks": "pruned AND asks > 0",
    "rereads": "planned AND rereads > 0",
    "losing": f"session IN (SELECT session FROM ({_CONVERSATIONS.format(key='NULL')}) WHERE losing)",
}
_SEARCHED = ("session", "client", "model", "policy", "error")
_LISTED = """request_id, epoch_ms(time) / 1000 AS time, client, session, model, policy, status, error, blame, fallback,
             shadow, served, tokens_in, tokens_out, cost_without, saved AS cost_saved, ttft_ms, asks, rereads"""


@dataclass(frozen=True)
class Criteria:
    """Which records count."""

    mode: Mode | None = None
    since: datetime | None = None
    until: datetime | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    """The value that each of these fields must have, as text. An empty one stands for null."""


@dataclass(frozen=True)
class Report:
    total: Row
    groups: list[Row]
    """Each has its value under `key`."""
    more_groups: int
    """How many were left out."""


@dataclass(frozen=True)
class _Loaded:
    number: int
    """In the column `file`."""
    version: tuple[int, int] | None


class LogTable:
    """The figures of some audit files, in memory. It is for one thread at a time."""

    def __init__(self, places: Sequence[Path]) -> None:
        self._places = places
        self._loaded: dict[Path, _Loaded] = {}
        self._next_number = 0
        self._in_period: list[int] = []
        self._database = duckdb.connect(config=_SETTINGS)
        self._database.execute("SET enable_progress_bar = false")
        self._database.execute(_CREATE)

    def close(self) -> None:
        self._database.close()

    def load(self, since: datetime | None = None) -> None:
        """Reads the files that may hold records from `since` on, unless it has them as they now are."""
        self._forget_changed()
        while True:
            files = log_files(self._places, since)
            unread = [file for file in files if file not in self._loaded]
            try:
                self._read(unread)
            except duckdb.Error as error:
                # If retention deleted a file meanwhile, the rest are read again.
                if all(file.exists() for file in unread):
                    raise InvalidRequest(f"the audit log cannot be read: {str(error).splitlines()[0]}") from None
            else:
                self._in_period = [self._loaded[file].number for file in files]
                return

    def compact(self) -> None:
        """Compresses the table and frees what was forgotten, which is worth the time if it is to be kept."""
        self._database.execute("CHECKPOINT")

    def unreadable_lines(self) -> int:
        sql = f"SELECT count(*) FROM lines WHERE NOT {_READABLE} AND list_contains($files::BIGINT[], file)"
        [(count,)] = self._database.execute(sql, {"files": self._in_period}).fetchall()
        return int(count)

    def total(self, criteria: Criteria) -> Row:
        [figures] = self._query(criteria, f"SELECT {_select(tuple(_FIGURES))} FROM records")
        return figures | self._conversations(criteria, "NULL").get(None, _NO_CONVERSATIONS)

    def report(self, criteria: Criteria, by: str, most: int | None = None, worst_first: bool = False) -> Report:
        """Days come in order. Other groups come busiest first, or with `worst_first` those that saved least."""
        key = _KEYS[by]
        order = "sum(saved), key" if worst_first else "count(*) DESC, key"
        ranked = self._query(criteria, f"SELECT {key} AS key FROM records GROUP BY key ORDER BY {order}")
        keys = [row["key"] for row in ranked]
        chosen = (sorted(keys) if by == "day" else keys)[:most]
        rows = self._query(
            criteria,
            f"""SELECT key, {_select(tuple(_FIGURES))} FROM (SELECT *, {key} AS key FROM records)
                WHERE key IS NULL OR key IN (SELECT unnest($chosen::VARCHAR[])) GROUP BY key""",
            chosen=chosen,
        )
        figures = {row["key"]: row for row in rows}
        conversations = self._conversations(criteria, key)
        groups = [figures[each] | conversations.get(each, _NO_CONVERSATIONS) for each in chosen]
        return Report(self.total(criteria), groups, len(keys) - len(chosen))

    def brief(self, criteria: Criteria) -> Row:
        """The main figures, and the times of the oldest and the newest request."""
        times = "epoch_ms(min(time)) / 1000 AS oldest, epoch_ms(max(time)) / 1000 AS newest"
        [row] = self._query(criteria, f"SELECT {_select(_BRIEF)}, {times} FROM records")
        return row

    def series(self, criteria: Criteria, step: int, offset: int) -> list[Row]:
        """By spans of `step` seconds, which start on round times of a zone that is `offset` seconds ahead of UTC."""
        start = "(epoch_ms(time) // 1000 + $offset) // $step * $step - $offset"
        sql = f"SELECT {start} AS start, {_select(_SERIES)} FROM records GROUP BY start ORDER BY start"
        return self._query(criteria, sql, step=step, offset=offset)

    def failures(self, criteria: Criteria) -> list[Row]:
        """Each kind of failure, the commonest first."""
        sql = """SELECT status, error, max(blame) AS blame, count(*) AS requests FROM records WHERE failed
                 GROUP BY status, error ORDER BY requests DESC, status, error"""
        return self._query(criteria, sql)

    def streak(self, criteria: Criteria) -> Row:
        """How many requests have failed since the last that succeeded, and how the newest of them did."""
        [row] = self._query(
            criteria,
            """SELECT count(*) AS requests, coalesce(arg_max(status, time), 200) AS status,
                      arg_max_null(error, time) AS error, arg_max_null(blame, time) AS blame
               FROM records
               WHERE failed AND time > (SELECT coalesce(max(time), '-infinity') FROM records WHERE status < 400)""",
        )
        return row

    def requests(self, criteria: Criteria, kind: str | None, words: str, rows: range) -> tuple[int, list[Row]]:
        """How many requests are of this kind and have `words` in their id or a name, and some of them, newest first."""
        conditions = [KINDS[kind]] if kind else ["true"]
        values: Row = {}
        if words:
            matches = [f"contains(lower({name}), lower($words))" for name in _SEARCHED]
            conditions.append(" OR ".join(["starts_with(request_id, lower($words))", *matches]))
            values["words"] = words
        found = f"FROM records WHERE ({') AND ('.join(conditions)})"
        [counted] = self._query(criteria, f"SELECT count(*) AS requests {found}", **values)
        sql = f"SELECT {_LISTED} {found} ORDER BY records.time DESC, request_id LIMIT $limit OFFSET $offset"
        return counted["requests"], self._query(criteria, sql, limit=len(rows), offset=rows.start, **values)

    def _conversations(self, criteria: Criteria, key: str) -> dict[str | None, Row]:
        rows = self._query(
            criteria,
            f"""SELECT key, count(*) AS conversations, count(if(losing, 1, NULL)) AS losing_conversations,
                       sum(if(losing, -balance, 0)) AS losing_cost
                FROM ({_CONVERSATIONS.format(key=key)}) GROUP BY key""",
        )
        return {row.pop("key"): row for row in rows}

    def _query(self, criteria: Criteria, sql: str, **values: object) -> list[Row]:
        """`sql` reads `records`, which are the selected ones."""
        conditions = []
        values["as_planned"] = criteria.mode == "shadow"
        if criteria.mode:
            conditions.append("shadow = $as_planned")
        if criteria.since:
            conditions.append("time >= $since")
            values["since"] = _in_utc(criteria.since)
        if criteria.until:
            conditions.append("time <= $until")
            values["until"] = _in_utc(criteria.until)
        for name in _COLUMNS:
            if name in criteria.fields:
                conditions.append(f"coalesce({name}::VARCHAR, '') = ${name}")
                values[name] = criteria.fields[name]
        records = " AND ".join([_RECORDS, *conditions])
        cursor = self._database.execute(f"WITH records AS NOT MATERIALIZED ({records}) {sql}", values)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, map(_rounded, row), strict=True)) for row in cursor.fetchall()]

    def _forget_changed(self) -> None:
        changed = [file for file, loaded in self._loaded.items() if _version(file) != loaded.version]
        if changed:
            numbers = [self._loaded.pop(file).number for file in changed]
            self._database.execute("DELETE FROM lines WHERE list_contains($files, file)", {"files": numbers})

    def _read(self, files: Sequence[Path]) -> None:
        if not files:
            return
        # Taken first, so that a file that grows meanwhile is read again next time.
        loaded = {file: _Loaded(number, _version(file)) for number, file in enumerate(files, self._next_number)}
        # DuckDB takes every path for a pattern.
        patterns = [glob.escape(str(file)) for file in files]
        self._database.execute(_INSERT, {"files": patterns, "first": self._next_number})
        self._loaded |= loaded
        self._next_number += len(files)


@contextmanager
def open_log(places: Sequence[Path], since: datetime | None = None) -> Iterator[LogTable]:
    with closing(LogTable(places)) as log:
        log.load(since)
        yield log


def _select(figures: Sequence[str]) -> str:
    return ", ".join(f'{_FIGURES[name]} AS "{name}"' for name in figures)


def _version(file: Path) -> tuple[int, int] | None:
    try:
        state = file.stat()
    except FileNotFoundError:
        return None
    return state.st_size, state.st_mtime_ns


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None)


def _rounded(value: object) -> object:
    """A sum of floats depends in its last digits on the order in which threads finish."""
    return round(value, 10) if isinstance(value, float) else value
