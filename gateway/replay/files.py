"""The one reader of conversation files, for `replay`, `verify`, `prune` and `explain`."""

import gzip
import io
import json
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from gateway.conversation import digest
from gateway.errors import InvalidRequest
from gateway.replay.chats import EXPECTED, NoConversation, is_message, read_snapshot
from gateway.replay.sessions import SessionReader, session_folders, session_reader
from gateway.replay.transcripts import SavedRequest, Snapshot, Transcript, link

_STANDARD_INPUT = Path("-")
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz", ".zip")
_IN_AN_EXPORT = re.compile(r"(^|/)conversations(-\d+)?\.json$")
_VALUE_START = re.compile(r"[^\s\ufeff]")
_LONE_BRACKET = re.compile(r"[\[{]\s*\n")
# What `surrogateescape` makes of a byte that is not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")
_BAD_RECORD = (InvalidRequest, ValueError, RecursionError)


@dataclass(frozen=True)
class FileRecord:
    """A JSON value of a file."""

    place: str
    value: Any


@dataclass
class Contents:
    """What one file holds."""

    snapshots: list[Snapshot] = field(default_factory=list)
    sessions: list[Transcript] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """For each record that could not be read, its place and the cause."""
    foreign_records: int = 0
    """How many of those are in no known format."""


@dataclass(frozen=True)
class Corpus:
    """What some files hold."""

    transcripts: list[Transcript]
    files: int
    problems: list[str]

    @cached_property
    def requests(self) -> list[SavedRequest]:
        return [request for transcript in self.transcripts for request in transcript.requests]


def find_files(places: Sequence[Path]) -> list[Path]:
    """The files named, and those in the folders named. With no place, the sessions of the user's coding agents."""
    if not places:
        folders = session_folders()
        found = [path for folder in folders for path in _in_folder(folder, (".jsonl",))]
        if not found:
            raise InvalidRequest(
                f"there is no session of Claude Code or Codex in {', '.join(map(str, folders))}. Name a file or a "
                "folder of conversations, or set CLAUDE_CONFIG_DIR or CODEX_HOME."
            )
        return found
    found = []
    for place in places:
        inside = _in_folder(place, _SUFFIXES) if place.is_dir() else [place]
        if not inside:
            raise InvalidRequest(f"{place}: the folder has no file that ends in {', '.join(_SUFFIXES)}")
        found += inside
    return list({path.resolve(): path for path in found}.values())


def _in_folder(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.name.lower().endswith(suffixes) and path.is_file())


def read_corpus(paths: Iterable[Path], named: Sequence[Path], timed: bool, advance: Callable[[], object]) -> Corpus:
    """Skips what it cannot read, but a file that the user `named` must hold some conversation.

    Without `timed`, the files' times are left aside. `advance` is called once for each file.
    """
    everything = Contents()
    files = 0
    for path in paths:
        contents = _read(path, timed)
        if contents.snapshots or contents.sessions:
            files += 1
        elif path in named:
            _refuse(contents, _name(path))
        elif contents.foreign_records == len(contents.problems):
            # A folder may hold other JSON too, and that is no fault.
            contents.problems.clear()
        everything.snapshots += contents.snapshots
        everything.sessions += contents.sessions
        everything.problems += contents.problems
        advance()
    if not files:
        _refuse(everything, ", ".join(map(str, named or session_folders())))
    _mark_repeats(everything.sessions)
    return Corpus([*link(everything.snapshots), *everything.sessions], files, everything.problems)


def read_snapshots(path: Path) -> list[Snapshot]:
    """Each conversation of a file as it last stood. This skips nothing: a record that cannot be read is an error."""
    contents = _read(path, timed=False)
    if contents.problems or not (contents.snapshots or contents.sessions):
        _refuse(contents, _name(path))
    return [*contents.snapshots, *(Snapshot(session.requests[-1], replies=()) for session in contents.sessions)]


def _refuse(contents: Contents, name: str) -> NoReturn:
    raise InvalidRequest(contents.problems[0] if contents.problems else f"{name}: it holds no conversation; {EXPECTED}")


def _mark_repeats(sessions: Iterable[Transcript]) -> None:
    """A session that was forked or resumed may open with a copy of another."""
    seen = set()
    for session in sessions:
        for index, request in enumerate(session.requests):
            key = _identity(request)
            if key in seen:
                session.requests[index] = replace(request, repeated=True)
            seen.add(key)


def _identity(request: SavedRequest) -> tuple[object, ...]:
    """Codex gives a copy new times, so those count only where there is no usage to tell two requests apart."""
    text = digest(request.messages[0], request.messages[-1], *request.reply)
    counts = (request.usage.prompt, request.usage.cached) if request.usage else request.time
    return text, len(request.messages), counts


def _name(path: Path) -> str:
    return "standard input" if path == _STANDARD_INPUT else str(path)


def _read(path: Path, timed: bool) -> Contents:
    contents = Contents()
    name = _name(path)
    try:
        texts = _texts(path)
    except (OSError, EOFError, UnicodeError, zlib.error, zipfile.BadZipFile) as error:
        contents.problems.append(f"{name}: {getattr(error, 'strerror', None) or error}")
        return contents
    for text in texts:
        records = list(_records(text, name, contents.problems))
        # A session's lines may have been gathered into one list.
        lines = _items(records[0]) if len(records) == 1 else records
        reader = session_reader(line.value for line in lines)
        if reader:
            _read_session(reader, lines, contents)
        else:
            _read_chats(records, name, timed, contents)
    return contents


def _read_session(reader: SessionReader, records: Sequence[FileRecord], contents: Contents) -> None:
    for record in records:
        try:
            reader.read(record.value, record.place)
        except _BAD_RECORD as error:
            contents.problems.append(f"{record.place}: {error}")
    contents.sessions += reader.transcripts()


def _read_chats(records: Sequence[FileRecord], name: str, timed: bool, contents: Contents) -> None:
    if len(records) == 1:
        records = [FileRecord(name, records[0].value)]
    elif records and all(is_message(record.value) for record in records):
        records = [FileRecord(name, [record.value for record in records])]
    for item in (item for record in records for item in _items(record)):
        try:
            snapshot = read_snapshot(item.value, item.place, timed)
        except _BAD_RECORD as error:
            contents.problems.append(f"{item.place}: {error}")
            if isinstance(error, NoConversation):
                contents.foreign_records += 1
            continue
        if snapshot:
            contents.snapshots.append(snapshot)


def _items(record: FileRecord) -> list[FileRecord]:
    """A list is one conversation if it holds messages, and otherwise many. So is a batch, or a page of a web API."""
    value = record.value
    if isinstance(value, dict) and "messages" not in value:
        value = next((value[key] for key in ("batch", "data") if isinstance(value.get(key), list)), value)
    if not isinstance(value, list) or any(map(is_message, value)):
        return [record]
    return [FileRecord(f"{record.place}, item {number}", item) for number, item in enumerate(value, 1)]


def _texts(path: Path) -> list[str]:
    data = sys.stdin.buffer.read() if path == _STANDARD_INPUT else path.read_bytes()
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = [archive.read(name) for name in archive.namelist() if _IN_AN_EXPORT.search(name)]
    else:
        parts = [gzip.decompress(data) if suffix == ".gz" else data]
    return [part.decode(json.detect_encoding(part), "surrogateescape") for part in parts]


def _records(text: str, name: str, problems: list[str]) -> Iterator[FileRecord]:
    """Each JSON value, however many lines it takes. After a bad one, reading goes on at the next line."""
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    line = 1
    start = 0
    end = 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
            if _UNDECODED.search(text, start, end):
                raise ValueError("this is not UTF-8 text. Save it as UTF-8.")
        except (ValueError, RecursionError) as error:
            problems.append(_described(error, name, line))
            if _LONE_BRACKET.match(text, start):
                return  # It spans many lines, so there is no telling where the next value starts.
            end = text.find("\n", start) + 1 or len(text)
        else:
            yield FileRecord(f"{name}, line {line}", value)


def _described(error: Exception, name: str, line: int) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"{name}, line {line}: {error}"
    return (
        f"{name}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg.removesuffix(' at')}). "
        "Remove any comment, code fence or trailing comma, and check that the file is complete."
    )


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number that JSON has")
