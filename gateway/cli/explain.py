from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.report import LogPlaces, places_of
from gateway.errors import InvalidRequest

if TYPE_CHECKING:
    from gateway.audit.record import PackedPlan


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
    from gateway.audit.reading import find, log_files

    places = places_of(logs)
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


def _original(path: Path, plan: "PackedPlan") -> list[str]:
    """The file may hold other requests too, or the conversation as it went on afterwards."""
    from gateway.audit.record import checksum, unpack_roles
    from gateway.replay.files import read_snapshots

    roles = unpack_roles(plan.roles)
    for snapshot in read_snapshots(path):
        messages = snapshot.parse().messages[: len(roles)]
        if "".join(m.letter for m in messages) == roles and checksum([m.key for m in messages]) == plan.check:
            return [message.text for message in messages]
    raise InvalidRequest(f"{path} does not hold this request's {len(roles):,} messages as they were sent")
