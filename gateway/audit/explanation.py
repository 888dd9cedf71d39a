"""What became of each message of one request."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from gateway.audit.packing import unpack_ranges, unpack_roles, unpack_scores
from gateway.audit.record import RECALLED, Outline, Record, Text
from gateway.audit.wording import dollars, milliseconds, saving, table

Fate = Literal["kept", "recalled", "summarised", "dropped"]

FATES: tuple[Fate, ...] = ("kept", "recalled", "summarised", "dropped")
PREVIEW = 80
_ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "tool call", "t": "tool result"}
# The names that policies give in Plan.why. One that is not here is shown as it is.
_WHY = {
    "system": "system messages always stay",
    "newest": "the newest messages always stay",
    "pinned": "pinned by the policy",
    "structure": "keeps the request valid",
    "recent": "among the recent turns",
    "relevant": "relevant to the question",
    RECALLED: "relevant to the question",
    "held": "part of the prefix held for the provider's cache",
    "task": "the agent's task",
    "example": "looks like a few-shot example",
}


class Verdict(msgspec.Struct):
    index: int
    role: str
    fate: Fate
    score: float | None
    reason: str
    text: str | None


def verdicts(plan: Outline, texts: Sequence[str] | None = None) -> list[Verdict]:
    roles, scores = unpack_roles(plan.roles), unpack_scores(plan.scores) if plan.scores else []
    whys = {index: why for why, ranges in plan.why.items() for index in unpack_ranges(ranges)}
    reasons = {index: _WHY.get(why, why) for index, why in whys.items()}
    # A summary's range may span messages that were also recalled or kept, so the later entries win.
    outcomes: dict[int, tuple[Fate, str]] = {
        **dict.fromkeys(unpack_ranges(plan.listed), ("summarised", "reduced to its names and identifiers")),
        **dict.fromkeys(unpack_ranges(plan.summarised), ("summarised", "covered by the summary")),
        **{
            i: ("recalled", reasons.get(i, "a standing note, or recalled earlier"))
            for i in unpack_ranges(plan.recalled)
        },
        **{
            i: ("recalled" if whys.get(i) == RECALLED else "kept", reasons.get(i, plan.reason))
            for i in unpack_ranges(plan.kept)
        },
    }
    dropped: tuple[Fate, str] = "dropped", "not relevant enough" if scores else "too old"
    shortened, found = set(unpack_ranges(plan.shortened)), []
    for index, letter in enumerate(roles):
        fate, reason = outcomes.get(index, dropped)
        reason += "; cut to its relevant passages" * (index in shortened)
        score = scores[index] if index < len(scores) else None
        found.append(Verdict(index, _ROLES[letter], fate, score, reason, texts[index] if texts else None))
    return found


def tally(messages: Sequence[Verdict]) -> str:
    counts = Counter(message.fate for message in messages)
    return ", ".join(f"{counts[fate]:,} {fate}" for fate in FATES if counts[fate])


def explanation(record: Record, texts: Sequence[str] | None = None) -> dict[str, Any]:
    """The record with its plan unpacked. `texts` are of the original request, and win over stored ones."""
    fields, stored = msgspec.structs.asdict(record), record.text or Text([], "", "")
    del fields["plan"], fields["text"], fields["lost"]
    return {
        **fields,
        "served": record.served,
        "reason": record.plan.reason if record.plan else None,
        "entities": stored.entities or None,
        "summary": stored.summary or None,
        "messages": verdicts(record.plan, texts or stored.messages) if record.plan else [],
    }


def as_text(record: Record, texts: Sequence[str] | None = None) -> str:
    unpacked = explanation(record, texts)
    messages: list[Verdict] = unpacked["messages"]
    notes = [(name.title(), " ".join(unpacked[name].split())) for name in ("entities", "summary") if unpacked[name]]
    heading = table([*_heading(record, messages), *notes], "<<")
    if not messages:
        return heading
    has_text = messages[0].text is not None
    rows = [("#", "role", "fate", "score", "reason", "text" * has_text), *map(_row, messages)]
    hint = [] if has_text else ["The log holds no text. To see it, give the original request with --request FILE."]
    return "\n\n".join([heading, table(rows, "><<><<"), *hint])


def _heading(record: Record, messages: Sequence[Verdict]) -> list[tuple[str, str]]:
    outcome = [
        f"status {record.status}",
        record.error and f"error {record.error}",
        record.fallback and f"fallback ({record.fallback})",
        record.retries and f"retries {record.retries}",
        f"overhead {milliseconds(record.overhead_ms)} ms",
        record.ttft_ms is not None and f"first token {milliseconds(record.ttft_ms)} ms",
    ]
    lines = [
        ("Request", f"{record.request_id} at {record.time}, from {record.client}"),
        ("Model", f"{record.model or '-'}, policy {record.policy or '-'}"),
        ("Outcome", ", ".join(part for part in outcome if isinstance(part, str))),
    ]
    if not record.plan:
        return [*lines, ("Plan", "none was made")]
    if record.shadow:
        lines.append(("Shadow", "the request went whole; what follows is what would have happened"))
    lines += [("Plan", record.plan.reason), ("Messages", tally(messages))]
    cached = "" if record.cached_tokens is None else f"; the provider read {record.cached_tokens:,} from its cache"
    lines.append(("Size", saving(record.tokens_in, record.tokens_out) + cached))
    if record.cost is not None:
        without = dollars(record.cost_without, estimated=True)
        lines.append(("Cost", f"{dollars(record.cost, not record.measured)}, against {without} without Winnow"))
    return lines


def _row(message: Verdict) -> tuple[str, ...]:
    text = " ".join((message.text or "")[: PREVIEW * 4].split())
    preview = text if len(text) <= PREVIEW else f"{text[: PREVIEW - 3]}..."
    score = "" if message.score is None else f"{message.score:.2f}"
    return str(message.index), message.role, message.fate, score, message.reason, preview
