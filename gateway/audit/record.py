"""A line of the audit log, in format 1: its fields, the compact form of its plan, and finding it again.

Every later release reads these lines. A field may be added, with a default; none may be removed or change its meaning.
docs/audit-format.md describes each.
"""

import base64
import re
import stat
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from gateway import jsonio
from gateway.conversation import Conversation, Plan, Rewrite, clean
from gateway.errors import InvalidRequest
from gateway.models.model import Usage

VERSION = 1
# The reasons for a quotation outside the outline, as keys of `why`.
RECALLED = "recalled"
RECALLED_EARLIER = "recalled earlier"
# In dollars. A smaller loss is rounding.
LEAST_LOSS = 1e-6
# What clients and upstreams send is bounded here. Even at six bytes a character, a line stays under DuckDB's 16 MB.
NAME_LENGTH = 200
USAGE_BYTES = 4096
OPENING_LENGTH = 500
MESSAGES_LENGTH = 1_500_000
EDITS_LENGTH = 750_000
SUMMARY_LENGTH = 100_000
TOO_LONG = "[the rest is too long for the log]"

_TOP_LEVEL = 255
_PAIRS = re.compile("uaua(?:ua)++|ctct(?:ct)++")
_REPEAT = re.compile(r"\((..)\)(\d+)")

FOLDER = "audit"
_CHUNK = 2**20


class Scores(Struct, frozen=True):
    """A byte for each message, in base64: 0 stands for `low` and 255 for `high`."""

    low: float
    high: float
    levels: str


class PackedPlan(Struct, omit_defaults=True):
    """A plan by ranges of message indexes."""

    reason: str
    roles: str
    check: int
    kept: str
    recalled: str = ""
    summarised: str = ""
    listed: str = ""
    shortened: str = ""
    why: dict[str, str] = {}
    scores: Scores | None = None
    stubbed: str = ""
    labelled: str = ""
    outlined: str = ""
    invited: bool = False


class StoredEdit(Struct, omit_defaults=True):
    """How a forwarded message differed from the client's."""

    index: int
    before: str = ""
    after: str = ""
    content: str | None = None


class StoredText(Struct, omit_defaults=True):
    messages: list[str]
    entities: str
    summary: str
    length: int | None = None
    """The most that was stored of a message."""
    edits: list[StoredEdit] = []


class Record(Struct, kw_only=True, omit_defaults=True):
    v: int
    time: str
    request_id: str
    api: str
    client: str
    model: str | None
    policy: str | None
    stream: bool
    shadow: bool
    status: int
    error: str | None
    fallback: str | None
    retries: int
    tokens_in: int
    tokens_out: int
    tokens_saved: int
    overhead_ms: float
    ttft_ms: float | None
    duration_ms: float
    prompt_tokens: int | None
    cached_tokens: int | None
    cost: float | None
    cost_without: float | None
    measured: bool
    usage: dict[str, Any] | None
    plan: PackedPlan | None
    lost: int = 0
    session: str | None = None
    asks: int = 0
    asked: str = ""
    discarded_tokens: int = 0
    discarded_cost: float = 0.0
    rereads: int = 0
    blame: str | None = None
    text: StoredText | None = None

    @property
    def served(self) -> bool:
        """The upstream took the prompt. Only then was anything saved or spent."""
        return self.status < 300 or self.ttft_ms is not None or self.cost is not None

    @property
    def saved(self) -> float | None:
        """In dollars, and negative for a loss. In shadow, what would have been."""
        if self.cost is None or self.cost_without is None:
            return None
        return self.cost_without - self.cost - self.discarded_cost


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def bounded(name: str | None) -> str | None:
    """For a name that a client chose."""
    return name and clean(name[:NAME_LENGTH])


def reported(usage: Usage) -> dict[str, Any] | None:
    """Left out if it is huge, or holds an escape: DuckDB skips a line that has a lone surrogate."""
    encoded = jsonio.dumps(usage.reported)
    return usage.reported if len(encoded) <= USAGE_BYTES and b"\\ud" not in encoded else None


def pack_plan(conversation: Conversation, plan: Plan) -> PackedPlan:
    packed = PackedPlan(
        plan.reason, pack_roles(conversation.shape), checksum(conversation.keys), pack_ranges(plan.kept)
    )
    packed.why = {why: _pack_any(indexes) for why, indexes in plan.why.items()}
    packed.scores = pack_scores(plan.scores) if len(plan.scores) else None
    packed.invited = bool(plan.tag) and not plan.withdrawn
    if not plan.changes(conversation):
        return packed
    summaries = [note.summary for note in plan.notes if note.summary]
    packed.summarised = _pack_spans(summary.summarised for summary in summaries)
    packed.listed = _pack_spans(summary.listed for summary in summaries)
    packed.recalled = _pack_any(chain.from_iterable(note.quoted for note in plan.notes))
    packed.labelled = _pack_any(chain.from_iterable(note.labelled for note in plan.notes))
    packed.outlined = _pack_spans(chain.from_iterable(note.covers for note in plan.notes))
    excerpts = chain(plan.excerpts, *(note.excerpts for note in plan.notes))
    excerpted = {excerpt.index for excerpt in excerpts}
    packed.stubbed = _pack_any(plan.stubs.keys() - excerpted)
    if excerpted:
        packed.shortened = _pack_any(excerpted - plan.whole_messages())
    for why, indexes in _recalled_for(conversation, plan).items():
        packed.why[why] = _pack_any([*indexes, *plan.why.get(why, ())])
    return packed


def _recalled_for(conversation: Conversation, plan: Plan) -> dict[str, list[int]]:
    """A note on an older message is part of the held prefix, and was not made for this question."""
    recalled: dict[str, list[int]] = {}
    for note in plan.notes:
        if note.quoted and note.kind != "outline":
            why = RECALLED if note.host >= conversation.question else RECALLED_EARLIER
            recalled.setdefault(why, []).extend(note.quoted)
    return recalled


def stored_text(conversation: Conversation, plan: Plan, rewrite: Rewrite | None, full: bool = False) -> StoredText:
    """Each message's opening, or with `full` all of it, and what Winnow wrote into the prompt."""
    texts = [message.text for message in conversation.messages]
    length = MESSAGES_LENGTH if full else OPENING_LENGTH
    if sum(min(len(text), length) for text in texts) > MESSAGES_LENGTH:
        length = MESSAGES_LENGTH // len(texts)
    summaries = [note.summary for note in plan.notes if note.summary]
    return StoredText(
        messages=[text[:length] for text in texts],
        entities=clean("\n".join(summary.entities for summary in summaries)[:SUMMARY_LENGTH]),
        summary=clean("\n".join(summary.text for summary in summaries)[:SUMMARY_LENGTH]),
        length=length,
        edits=_stored_edits(rewrite) if rewrite else [],
    )


def _stored_edits(rewrite: Rewrite) -> list[StoredEdit]:
    room = EDITS_LENGTH

    def fitted(text: str) -> str:
        nonlocal room
        part = text[:room]
        room -= len(part)
        return clean(part if part == text else part + TOO_LONG)

    edits = []
    for index, edit in sorted(rewrite.edits.items()):
        content = None if edit.content is None else fitted(edit.content)
        edits.append(StoredEdit(index, fitted(edit.before), fitted(edit.after), content))
    return edits


def checksum(keys: Sequence[bytes]) -> int:
    """Tells `explain` that it was given the wrong request. Sixteen bits are too few to find a text by guessing."""
    return zlib.crc32(b"".join(keys)[::8]) & 0xFFFF


def pack_ranges(indexes: Sequence[int]) -> str:
    """Distinct indexes in rising order, as in `0,14-15,480-501`. Both ends are included."""
    if not len(indexes):
        return ""
    first = indexes[0]
    if indexes[-1] - first < len(indexes):
        return _pack_run(first, indexes[-1])
    runs = []
    last = first
    for index in indexes:
        if index > last + 1:
            runs.append(_pack_run(first, last))
            first = index
        last = index
    runs.append(_pack_run(first, last))
    return ",".join(runs)


def _pack_run(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else f"{first}"


def _pack_any(indexes: Iterable[int]) -> str:
    return pack_ranges(sorted(set(indexes)))


def _pack_spans(spans: Iterable[tuple[int, int]]) -> str:
    return ",".join(_pack_run(start, stop - 1) for start, stop in sorted(spans) if stop > start)


def unpack_ranges(ranges: str) -> list[int]:
    indexes: list[int] = []
    for run in filter(None, ranges.split(",")):
        first, _, last = run.partition("-")
        indexes += range(int(first), int(last or first) + 1)
    return indexes


def pack_roles(shape: str) -> str:
    """`suauauau` is written `s(ua)3u`."""
    return _PAIRS.sub(lambda run: f"({run[0][:2]}){len(run[0]) // 2}", shape)


def unpack_roles(roles: str) -> str:
    return _REPEAT.sub(lambda run: run[1] * int(run[2]), roles)


def pack_scores(scores: ArrayLike) -> Scores | None:
    values = np.asarray(scores, np.float32)
    if not len(values):
        return None
    # On arrays this small, these are several times quicker than min and max.
    low = float(values[values.argmin()])
    high = float(values[values.argmax()])
    if not np.isfinite(high - low):
        finite = values[np.isfinite(values)]
        return pack_scores(np.nan_to_num(values, nan=0, posinf=finite.max(initial=0), neginf=finite.min(initial=0)))
    scale = _TOP_LEVEL / max(high - low, 1e-6)
    levels = ((values - low) * scale + 0.5).astype(np.uint8)
    return Scores(round(low, 4), round(high, 4), base64.b64encode(levels.tobytes()).decode())


def unpack_scores(scores: Scores) -> list[float]:
    step = (scores.high - scores.low) / _TOP_LEVEL
    return [round(scores.low + level * step, 3) for level in base64.b64decode(scores.levels)]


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
