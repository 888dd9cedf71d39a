"""The one reader of conversation files, for `prune`, `replay` and `explain`."""

import gzip
import io
import json
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NoReturn

from gateway import jsonio
from gateway.apis import WIRES
from gateway.apis.base import Request, Wire
from gateway.errors import InvalidRequest
from gateway.replay.chatgpt import exported

NO_MODEL = "(none)"
_EXPECTED = "expected a request with `messages` or `input`, a list of messages, or a ChatGPT export"
# Where logs and batch files keep the request, and its time.
_WRAPPERS = ("request", "body", "request_body")
_TIMES = ("time", "timestamp", "created_at", "created")
# A count of seconds this large would be a date in the year 5138, so it is of milliseconds.
_MILLISECONDS = 1e11
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "image", "document", "thinking", "redacted_thinking")
_EXPORTED = re.compile(r"(^|/)conversations(-\d+)?\.json$")
_VALUE = re.compile(r"[^\s\ufeff]")


@dataclass(frozen=True)
class Entry:
    """A request or a conversation of a file."""

    place: str
    """The file, and where in it."""
    wire: Wire
    request: Request
    form: Literal["request", "list"]
    stamp: object = None
    """When a logged request was sent, as the file has it."""
    times: Sequence[float | None] = ()
    """When each message was written, if the file says."""

    @property
    def model(self) -> str | None:
        return None if self.request.model == NO_MODEL else self.request.model

    def time(self) -> float | None:
        """Only the gaps between times matter, so one with no zone is taken for UTC."""
        if self.stamp is None:
            return None
        text = str(self.stamp).strip()
        try:
            if text.replace(".", "", 1).isdecimal():
                return float(text) / (1000 if float(text) > _MILLISECONDS else 1)
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise InvalidRequest(
                f"{self.place}: the time {text[:40]!r} is neither Unix seconds nor like 2027-01-04T09:30:00Z. "
                "Give --gap to leave the file's times aside."
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def read_entries(path: Path) -> list[Entry]:
    """JSON or JSON Lines, plain, gzipped or in a ChatGPT export's zip; `-` is standard input."""
    name = "standard input" if str(path) == "-" else str(path)
    entries: list[Entry] = []
    for text in _texts(path, name):
        values = list(_values(text, name))
        if len(values) > 1 and all(_is_message(value) for _, value in values):
            values = [(1, [value for _, value in values])]
        for line, value in values:
            entries += _entries(value, f"{name}, line {line}" if len(values) > 1 else name)
    if not entries:
        raise InvalidRequest(f"{name}: it holds no conversation; {_EXPECTED}")
    return entries


def _texts(path: Path, name: str) -> list[str]:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                parts = list(map(archive.read, filter(_EXPORTED.search, archive.namelist())))
        else:
            parts = [gzip.decompress(data) if path.suffix.lower() == ".gz" else data]
        return [part.decode(json.detect_encoding(part)) for part in parts]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InvalidRequest(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its first line, however many lines it takes."""
    decoder, start, end, line = json.JSONDecoder(parse_constant=_refuse), 0, 0, 1
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"{name}, line {error.lineno}, column {error.colno}"
            advice = "Remove any comment, code fence or trailing comma, and check that the file is complete."
            raise InvalidRequest(f"{place}: this is not JSON ({error.msg.removesuffix(' at')}). {advice}") from None
        except (RecursionError, ValueError) as error:
            raise InvalidRequest(f"{name}, line {line}: {error}") from None
        yield line, value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number that JSON has")


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def _entries(value: Any, place: str) -> Iterator[Entry]:
    if not isinstance(value, list) or any(map(_is_message, value)):
        items = [(place, value)]
    else:
        items = [(f"{place}, item {number}", item) for number, item in enumerate(value, 1)]
    for where, item in items:
        try:
            if entry := _entry(item, where):
                yield entry
        except (InvalidRequest, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{where}: {error}") from None


def _entry(value: Any, place: str) -> Entry | None:
    if isinstance(value, list) or _is_message(value):
        return Entry(place, *_parsed({"messages": value if isinstance(value, list) else [value]}), "list")
    if not isinstance(value, dict):
        raise ValueError(_EXPECTED)
    if "mapping" in value:
        messages, times = exported(value)
        return Entry(place, *_parsed({"messages": messages}), "list", times=times) if messages else None
    inner = next((value[key] for key in _WRAPPERS if key in value), None)
    for body in (value, json.loads(inner) if isinstance(inner, str) and inner.startswith("{") else inner):
        if isinstance(body, dict) and ("messages" in body or "input" in body):
            return Entry(place, *_parsed(body), "request", next(filter(None, map(value.get, _TIMES)), None))
    raise ValueError(f"{_EXPECTED}; this has {', '.join(map(ascii, list(value)[:8])) or 'no keys'}")


def _parsed(body: dict[str, Any]) -> tuple[Wire, Request]:
    api = "responses" if "messages" not in body else "messages" if _is_anthropic(body) else "chat"
    wire = next(wire for wire in WIRES if wire.name == api)
    return wire, wire.parse(jsonio.dumps({**body, "model": body.get("model") or NO_MODEL}))


def _is_anthropic(body: dict[str, Any]) -> bool:
    """A request that has neither of these marks reads the same in both APIs."""
    messages = body["messages"] if isinstance(body["messages"], list) else []
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    return "system" in body or any(isinstance(b, dict) and b.get("type") in _ANTHROPIC_BLOCKS for b in blocks)
