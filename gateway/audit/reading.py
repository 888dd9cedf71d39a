"""Finding the files of one gateway or many, and one record in them."""

import stat
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from gateway.audit.record import VERSION, Record
from gateway.errors import InvalidRequest

FOLDER = "audit"
_CHUNK = 2**20


def log_files(places: Iterable[Path], since: datetime | None = None) -> list[Path]:
    """Each place that is a file, and the *.jsonl below each that is a folder: once each, the newest first.

    A file last written before `since` holds nothing later, and is left out.
    """
    earliest = since.timestamp() if since else 0
    found = {}
    for place in places:
        for path in place.rglob("*.jsonl") if place.is_dir() else [place]:
            # Retention may delete a file at any moment.
            with suppress(FileNotFoundError):
                state = path.stat()
                if not stat.S_ISDIR(state.st_mode) and state.st_mtime >= earliest:
                    found[path.resolve()] = state.st_mtime, path.absolute()
    return [path for _, path in sorted(found.values(), reverse=True)]


def find(files: Iterable[Path], request_id: str) -> Record | None:
    """A search for the id's bytes is several times quicker than a query, which parses every line."""
    needle = request_id.encode(errors="replace")
    for path in files:
        try:
            with path.open("rb", _CHUNK) as lines:
                for line in lines:
                    record = _decoded(line) if needle in line else None
                    if record and record.request_id == request_id:
                        return record
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InvalidRequest(f"{path}: {error.strerror}") from None
    return None


def _decoded(line: bytes) -> Record | None:
    try:
        record = msgspec.json.decode(line.removeprefix(BOM_UTF8), type=Record)
    except ValueError:
        return None
    return record if record.v == VERSION else None
