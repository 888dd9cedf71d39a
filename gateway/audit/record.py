"""One line of the audit log, in format 1.

Every later release reads these lines. A field may be added, with a default; none may be removed or change its meaning.
docs/audit.md describes each.
"""

import zlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from gateway import jsonio
from gateway.audit.packing import Scores, pack_ranges, pack_roles, pack_scores
from gateway.conversation import Conversation, Plan, clean
from gateway.models.model import Usage

VERSION = 1
RECALLED = "recalled"
# What clients and upstreams send is bounded here, so that no line outgrows its readers.
NAME_LENGTH = 200
USAGE_BYTES = 4096
OPENING_LENGTH = 500
TEXT_LENGTH = 500_000


class Outline(Struct, omit_defaults=True):
    """A plan by ranges of message indexes. A message in none of the first four ranges was dropped."""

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


class Text(Struct):
    messages: list[str]
    entities: str
    summary: str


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
    plan: Outline | None
    lost: int = 0
    session: str | None = None
    asks: int = 0
    asked: str = ""
    discarded_tokens: int = 0
    discarded_cost: float = 0.0
    rereads: int = 0
    blame: str | None = None
    text: Text | None = None

    @property
    def served(self) -> bool:
        """The upstream took the prompt. Only then was anything saved or spent."""
        return self.status < 300 or self.ttft_ms is not None or self.cost is not None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def bounded(name: str | None) -> str | None:
    """For a name that a client chose."""
    return name and clean(name[:NAME_LENGTH])


def outline(conversation: Conversation, plan: Plan) -> Outline:
    kept, check = pack_ranges(plan.kept), checksum(conversation.keys)
    result = Outline(plan.reason, pack_roles(conversation.shape), check, kept)
    if plan.notes or plan.excerpts:
        digests = [note.digest for note in plan.notes if note.digest]
        cuts = [*plan.excerpts, *[cut for note in plan.notes for cut in note.excerpts]]
        result.recalled = _ranges([index for note in plan.notes for index in note.quoted])
        result.summarised = ",".join([pack_ranges(span) for d in digests if (span := range(*d.summarised))])
        result.listed = ",".join([pack_ranges(span) for d in digests if (span := range(*d.listed))])
        result.shortened = _ranges([cut.index for cut in cuts])
    result.why = {why: _ranges(indexes) for why, indexes in plan.why.items()}
    # Quotations in an older message are part of the steady prefix, and were not chosen for this question.
    if fresh := [index for note in plan.notes if note.host >= conversation.question for index in note.quoted]:
        result.why[RECALLED] = _ranges([*fresh, *plan.why.get(RECALLED, ())])
    result.scores = pack_scores(plan.scores) if len(plan.scores) else None
    return result


def checksum(keys: Sequence[bytes]) -> int:
    """Tells `explain` that it was given the wrong request. Sixteen bits are too few to find a text by guessing."""
    return zlib.crc32(b"".join(keys)[::8]) & 0xFFFF


def _ranges(indexes: Iterable[int]) -> str:
    return pack_ranges(sorted(set(indexes)))


def reported(usage: Usage) -> dict[str, Any] | None:
    """Left out if it is huge, or holds an escape: DuckDB skips a line that has a lone surrogate."""
    encoded = jsonio.dumps(usage.reported)
    return usage.reported if len(encoded) <= USAGE_BYTES and b"\\ud" not in encoded else None


def stored_text(conversation: Conversation, plan: Plan) -> Text:
    length = min(OPENING_LENGTH, TEXT_LENGTH // len(conversation))
    digests = [note.digest for note in plan.notes if note.digest]
    return Text(
        [message.text[:length] for message in conversation.messages],
        clean("\n".join(digest.entities for digest in digests)[:TEXT_LENGTH]),
        clean("\n".join(digest.summary for digest in digests)[:TEXT_LENGTH]),
    )
