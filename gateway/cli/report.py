from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal

import typer

from gateway.errors import InvalidRequest

LogPlaces = Annotated[
    list[Path] | None,
    typer.Argument(exists=True, help="Audit files or folders, of any number of gateways. Default: this machine's."),
]

_UNITS = {"s": "seconds", "m": "minutes", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def report(
    logs: LogPlaces = None,
    by: Annotated[
        Literal["model", "policy", "client", "day"], typer.Option(case_sensitive=False, help="Days are UTC.")
    ] = "model",
    since: Annotated[
        str | None, typer.Option(help="Such as 90m, 24h, 7d, 2027-01-04 or 2027-01-04T09:30 (UTC).")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each group.")] = False,
) -> None:
    """Show what was saved, from the audit log."""
    import json

    from gateway.audit.queries import GROUPS, open_records
    from gateway.audit.report import as_text
    from gateway.audit.wording import spreadsheet

    if as_json and as_csv:
        raise InvalidRequest("choose one of --json and --csv")
    places = places_of(logs)
    with open_records(places, _moment(since) if since else None) as records:
        found = records.report(GROUPS[by])
    if by != "day":
        found.groups.sort(key=lambda row: -row["requests"])
    groups = [{by: row["key"], **{name: row[name] for name in found.total}} for row in found.groups]
    if as_json:
        whole = {**found.total, "unreadable_lines": found.unreadable_lines, "by": by, "groups": groups}
        typer.echo(json.dumps(whole, indent=2))
    elif as_csv:
        typer.echo(spreadsheet([by, *found.total], groups).encode(), nl=False)
    elif groups:
        typer.echo(as_text(found, by))
    else:
        typer.echo(f"No requests in {', '.join(map(str, places))}{f' since {since}' * bool(since)}.")
    if found.unreadable_lines and (as_json or as_csv or not groups):
        typer.echo(f"Left out {found.unreadable_lines:,} line(s) that are torn, or not one JSON record.", err=True)


def places_of(logs: list[Path] | None) -> list[Path]:
    from gateway.audit.reading import FOLDER
    from gateway.config.settings import home

    return logs or [home() / FOLDER]


def _moment(since: str) -> datetime:
    text = since.strip()
    number = text.rstrip("minhdswMINHDSW")
    try:
        if unit := _UNITS.get(text[len(number) :].lower()):
            return datetime.now(UTC) - timedelta(**{unit: abs(float(number))})
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidRequest(
            f"--since {since!r}: expected a span such as 24h or 7d, or a date such as 2027-01-04"
        ) from None
