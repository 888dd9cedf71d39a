"""`winnow report` and `winnow explain`, which read the audit log."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gateway.errors import InvalidRequest

if TYPE_CHECKING:
    from gateway.audit.queries import Criteria, LogTable
    from gateway.audit.record import PackedPlan

LogPlaces = Annotated[
    list[Path] | None,
    typer.Argument(exists=True, help="Audit files or folders, of any number of gateways. Default: this machine's."),
]

_UNITS = {"s": "seconds", "m": "minutes", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def report(
    logs: LogPlaces = None,
    by: Annotated[
        Literal["model", "policy", "client", "session", "day"], typer.Option(case_sensitive=False, help="Days are UTC.")
    ] = "model",
    since: Annotated[
        str | None, typer.Option(help="Such as 90m, 24h, 7d, 2027-01-04 or 2027-01-04T09:30 (UTC).")
    ] = None,
    mode: Annotated[
        Literal["live", "shadow"] | None,
        typer.Option(case_sensitive=False, help="Only these requests. Figures for shadow are what would have been."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each group.")] = False,
) -> None:
    """Show what was saved, and any signs of harm, from the audit log."""
    from gateway.audit.queries import Criteria, open_log

    if as_json and as_csv:
        raise InvalidRequest("choose one of --json and --csv")
    places = _places(logs)
    criteria = Criteria(mode, _moment(since) if since else None)
    with open_log(places, criteria.since) as log:
        unreadable = log.unreadable_lines()
        if as_json or as_csv:
            _print_figures(log, criteria, by, as_json)
        else:
            text = _readable(log, criteria, by)
            if text:
                typer.echo(text)
                return
            requests = f"{mode} requests" if mode else "requests"
            period = f" since {since}" if since else ""
            typer.echo(f"No {requests} in {', '.join(map(str, places))}{period}.")
    if unreadable:
        typer.echo(f"Left out {unreadable:,} line(s) that are torn, or not one JSON record.", err=True)


def explain(
    request_id: Annotated[str, typer.Argument(help="From the x-winnow-request-id header or the console line.")],
    logs: LogPlaces = None,
    request: Annotated[Path | None, typer.Option(help="A file with the original request, to show its text.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Show the whole text of each message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what the model got of each message of one request, and why."""
    import json

    import msgspec

    from gateway.audit.explanation import as_text, explanation
    from gateway.audit.record import find, log_files

    places = _places(logs)
    record = find(log_files(places), request_id.strip().lower())
    if not record:
        raise InvalidRequest(
            f"there is no request {request_id!r} in {', '.join(map(str, places))}. Give the whole id, as in the "
            "x-winnow-request-id header, and after it the folder of the gateway that served it."
        )
    texts = _original(request, record.plan) if request and record.plan else None
    if as_json:
        typer.echo(json.dumps(msgspec.to_builtins(explanation(record, texts)), indent=2))
    else:
        typer.echo(as_text(record, texts, full))


def _places(logs: list[Path] | None) -> list[Path]:
    from gateway.audit.record import FOLDER
    from gateway.config.settings import home

    return logs or [home() / FOLDER]


def _readable(log: "LogTable", criteria: "Criteria", by: str) -> str:
    """Empty if there are no requests."""
    from dataclasses import replace

    from gateway.audit.queries import MODES
    from gateway.audit.report import as_text

    modes = [criteria.mode] if criteria.mode else MODES
    reports = {mode: log.report(replace(criteria, mode=mode), by) for mode in modes}
    reports = {mode: found for mode, found in reports.items() if found.groups}
    return as_text(reports, by, log.unreadable_lines()) if reports else ""


def _print_figures(log: "LogTable", criteria: "Criteria", by: str, as_json: bool) -> None:
    import json

    from gateway.audit.wording import spreadsheet

    found = log.report(criteria, by)
    groups = [{by: row["key"], **{name: row[name] for name in found.total}} for row in found.groups]
    if as_json:
        whole = {**found.total, "unreadable_lines": log.unreadable_lines(), "by": by, "groups": groups}
        typer.echo(json.dumps(whole, indent=2))
    else:
        typer.echo(spreadsheet([by, *found.total], groups).encode(), nl=False)


def _moment(since: str) -> datetime:
    text = since.strip()
    number = text.rstrip("minhdswMINHDSW")
    unit = _UNITS.get(text.removeprefix(number).lower())
    try:
        if unit:
            return datetime.now(UTC) - timedelta(**{unit: abs(float(number))})
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidRequest(
            f"--since {since!r}: expected a span such as 24h or 7d, or a date such as 2027-01-04"
        ) from None


def _original(path: Path, plan: "PackedPlan") -> list[str]:
    """The file may hold other requests too, or the conversation as it went on afterwards."""
    from gateway.audit.record import checksum, unpack_roles
    from gateway.replay.files import read_snapshots

    roles = unpack_roles(plan.roles)
    for snapshot in read_snapshots(path):
        messages = snapshot.parse().messages[: len(roles)]
        letters = "".join(message.letter for message in messages)
        if letters == roles and checksum([message.key for message in messages]) == plan.check:
            return [message.text for message in messages]
    raise InvalidRequest(f"{path} does not hold this request's {len(roles):,} messages as they were sent")
