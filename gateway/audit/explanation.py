"""One request in plain words: what the model got of each message."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from gateway.audit.failures import failure
from gateway.audit.record import (
    RECALLED,
    RECALLED_EARLIER,
    PackedPlan,
    Record,
    StoredText,
    unpack_ranges,
    unpack_roles,
    unpack_scores,
)
from gateway.audit.wording import counted, dollars, milliseconds, printable, saving, shortened, table

Fate = Literal["kept", "recalled", "quoted", "stubbed", "labelled", "summarised", "dropped"]

FATES: tuple[Fate, ...] = ("kept", "recalled", "quoted", "stubbed", "labelled", "summarised", "dropped")
PREVIEW = 80
# What Record.asked is made of.
_NUMBERS = re.compile(r"\d+(?:-\d+)?")
_SEARCH = "search"
_OUTLINE = "outline"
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
    RECALLED_EARLIER: "recalled or asked for in an earlier turn",
    _OUTLINE: "part of the outline of older turns",
    "in use": "recent, or still in use",
    "asked for": "the model asked for it, or read it again",
    "governs the work": "governs the work, or cannot be had again",
    "held": "part of the prefix held for the provider's cache",
    "task": "the agent's task",
    "lasting": "loads a tool, or holds a document that citations count",
    "example": "looks like a few-shot example",
}


class Verdict(msgspec.Struct):
    index: int
    role: str
    fate: Fate
    whole: bool
    """The model got all of its text."""
    got: str
    score: float | None
    reason: str
    text: str | None = None
    opening: bool = False
    """`text` is only as much as the log stores of a message."""
    forwarded: str | None = None
    """The stub or the passages that stood in its place, if the log stores text."""


class StoredNote(msgspec.Struct):
    place: str
    text: str


def verdicts(plan: PackedPlan) -> list[Verdict]:
    roles = unpack_roles(plan.roles)
    scores = unpack_scores(plan.scores) if plan.scores else []
    whys = {index: why for why, ranges in plan.why.items() for index in unpack_ranges(ranges)}
    for index in set(unpack_ranges(plan.recalled)).intersection(unpack_ranges(plan.outlined)):
        whys.setdefault(index, _OUTLINE)
    cut = set(unpack_ranges(plan.shortened))
    # A summary's range may span messages that were also quoted or kept, so the later fields win.
    fields = ("outlined", "listed", "summarised", "labelled", "recalled", "kept", "stubbed")
    places = {index: name for name in fields for index in unpack_ranges(getattr(plan, name))}
    found = []
    for index, letter in enumerate(roles):
        place = places.get(index)
        present = place in ("kept", "recalled")
        why = whys.get(index) if present else None
        fate = _fate(place, why)
        reason = _WHY.get(why, why) if why else _usual_reason(plan, place)
        got = _got(place, letter, index in cut)
        if present and index in cut:
            reason += "; cut to its relevant passages"
        score = scores[index] if index < len(scores) else None
        found.append(Verdict(index, _ROLES[letter], fate, present and index not in cut, got, score, reason))
    return found


def _fate(place: str | None, why: str | None) -> Fate:
    """`place` is the field of the plan that has the message."""
    match place:
        case "kept":
            return "recalled" if why == RECALLED else "kept"
        case "recalled":
            return "quoted" if why == _OUTLINE else "recalled"
        case "stubbed" | "labelled":
            return place
        case "summarised" | "listed":
            return "summarised"
    return "dropped"


def _got(place: str | None, letter: str, cut: bool) -> str:
    match place:
        case "kept":
            return "some passages, in its place" if cut else "all of it"
        case "recalled":
            return "some passages, in a note" if cut else "its text, in a note"
        case "stubbed":
            return "a stub with its number and size"
        case "labelled":
            return "one line for its tool round" if letter in "ct" else "its number and opening words"
        case "summarised":
            return "a mention in a summary, or nothing"
        case "listed":
            return "a name in a list, or nothing"
        case "outlined":
            return "a mark that it is left out"
    return "nothing"


def _usual_reason(plan: PackedPlan, place: str | None) -> str:
    match place:
        case "kept":
            return plan.reason
        case "recalled":
            return "a standing note, or recalled earlier"
        case "labelled":
            return "older, and not recalled for this question"
        case "outlined":
            return "no room in the outline, and not recalled"
        case "stubbed":
            return "a bulky result that is old, repeated or lacks room"
    return "not relevant enough" if plan.scores else "too old"


def tally(messages: Sequence[Verdict]) -> str:
    counts = Counter(message.fate for message in messages)
    words = ", ".join(f"{counts[fate]:,} {fate}" for fate in FATES if counts[fate])
    cut = [message for message in messages if message.fate in ("kept", "recalled", "quoted") and not message.whole]
    return f"{words} ({len(cut):,} cut to passages)" if cut else words


def explanation(record: Record, texts: Sequence[str] | None = None) -> dict[str, Any]:
    """The record with its plan unpacked. `texts` are of the original request, and win over stored ones."""
    fields = msgspec.structs.asdict(record)
    del fields["plan"], fields["text"], fields["lost"]
    stored = record.text or StoredText([], "", "")
    messages = verdicts(record.plan) if record.plan else []
    _add_asks(messages, record.asked)
    _add_text(messages, stored, texts)
    return {
        **fields,
        "served": record.served,
        "reason": record.plan.reason if record.plan else None,
        "failure": failure(record.status, record.error, record.blame),
        "asking": _asking(record),
        "entities": stored.entities or None,
        "summary": stored.summary or None,
        "notes": list(_notes(stored)),
        "messages": messages,
    }


def _add_asks(messages: list[Verdict], asked: str) -> None:
    numbers = set(unpack_ranges(",".join(_NUMBERS.findall(asked))))
    for message in messages:
        if message.index in numbers and message.whole:
            message.reason = "the model asked for it"
        elif message.index in numbers:
            message.reason = "the model asked for it, but there was no room for all of it"
        elif message.reason == _WHY[RECALLED] and _SEARCH in asked:
            message.reason = "relevant to the question, or to the model's search"


def _add_text(messages: list[Verdict], stored: StoredText, texts: Sequence[str] | None) -> None:
    # A record of 0.1.0 does not say how much it stored.
    length = stored.length or min(500, 500_000 // max(len(messages), 1))
    for message, text in zip(messages, texts or stored.messages, strict=False):
        message.text = text
        message.opening = not texts and len(text) >= length
    for edit in stored.edits:
        messages[edit.index].forwarded = edit.content


def _notes(stored: StoredText) -> Iterator[StoredNote]:
    for edit in stored.edits:
        if edit.before:
            yield StoredNote(f"Note before message {edit.index}", edit.before.strip())
        if edit.after:
            yield StoredNote(f"Note after message {edit.index}", edit.after.strip())
    # The notes hold these two. A record of 0.1.0 has no notes.
    if stored.entities and not stored.edits:
        yield StoredNote("Entities", stored.entities)
    if stored.summary and not stored.edits:
        yield StoredNote("Summary", stored.summary)


def _asking(record: Record) -> str | None:
    if record.asks:
        wants = [f"#{each}" for each in _NUMBERS.findall(record.asked)]
        if _SEARCH in record.asked:
            wants.append("a search")
        times = "once" if record.asks == 1 else f"{record.asks} times"
        what = ", ".join(wants) or "more"
        return f"The model asked {times}, for {what}. What follows is the last call."
    if record.shadow or not (record.plan and record.served):
        return None
    if record.plan.invited:
        return "The model was invited to ask for anything abridged. No further call was made."
    if record.plan.outlined or record.plan.stubbed:
        return "The model could not ask for what was abridged."
    return None


def as_text(record: Record, texts: Sequence[str] | None = None, full: bool = False) -> str:
    """With `full`, the whole text of each message follows the table."""
    unpacked = explanation(record, texts)
    messages: list[Verdict] = unpacked["messages"]
    parts = [table(_heading(record, messages), "<<")]
    if not messages:
        return parts[0]
    has_text = messages[0].text is not None
    got = "the model would get" if record.shadow else "the model got"
    headings = ("#", "role", "fate", "score", "reason", got, "text" if has_text else "")
    parts.append(table([headings, *map(_row, messages)], "><<><<<"))
    if not has_text:
        parts.append("The log holds no text. To see it, give the original request with --request FILE.")
    elif full:
        parts += [block for message in messages for block in _in_full(message)]
        parts += [_block(note.place, note.text) for note in unpacked["notes"]]
    else:
        parts += [_block(note.place, note.text) for note in unpacked["notes"]]
        parts.append("Add --full for the whole text of each message, and of what stood in its place.")
    return "\n\n".join(parts)


def _heading(record: Record, messages: Sequence[Verdict]) -> list[tuple[str, str]]:
    session = f", session {record.session}" if record.session else ""
    lines = [
        ("Request", f"{record.request_id} at {record.time}, from {record.client}{session}"),
        ("Model", f"{record.model or '-'}, policy {record.policy or '-'}"),
        ("Outcome", _outcome(record)),
    ]
    failed = failure(record.status, record.error, record.blame)
    if failed:
        lines.append(("Failure", f"{failed.blame}: {failed.cause}"))
    if not record.plan:
        return [*lines, ("Plan", "none was made")]
    if record.shadow:
        lines.append(("Shadow", "the request went whole; what follows is what would have happened"))
    elif not record.served:
        lines.append(("Not served", "no model read this request; what follows is what was to be sent"))
    lines.append(("Plan", record.plan.reason))
    lines.append(("Messages", tally(messages)))
    asking = _asking(record)
    if asking:
        lines.append(("Asking", asking))
    if record.rereads:
        lines.append(("Re-reads", f"{counted(record.rereads, 'stubbed tool result')} read again"))
    cached = "" if record.cached_tokens is None else f"; the provider read {record.cached_tokens:,} from its cache"
    lines.append(("Size", saving(record.tokens_in, record.tokens_out) + cached))
    if record.cost is not None:
        cost = dollars(record.cost, estimated=not record.measured)
        if record.discarded_cost:
            cost += f" and {dollars(record.discarded_cost, estimated=True)} for discarded output"
        lines.append(("Cost", f"{cost}, against {dollars(record.cost_without, estimated=True)} without Winnow"))
    return lines


def _outcome(record: Record) -> str:
    parts = [f"status {record.status}"]
    if record.error:
        parts.append(f"error {record.error}")
    if record.fallback:
        parts.append(f"fallback ({record.fallback})")
    if record.retries:
        parts.append(f"retries {record.retries}")
    parts.append(f"overhead {milliseconds(record.overhead_ms)} ms")
    if record.ttft_ms is not None:
        parts.append(f"first token {milliseconds(record.ttft_ms)} ms")
    return ", ".join(parts)


def _row(message: Verdict) -> tuple[str, ...]:
    words = (message.text or "").split(maxsplit=PREVIEW)
    preview = shortened(" ".join(words), PREVIEW)
    score = "" if message.score is None else f"{message.score:.2f}"
    return str(message.index), message.role, message.fate, score, message.reason, message.got, preview


def _in_full(message: Verdict) -> Iterator[str]:
    title = f"Message {message.index}, {message.role}, {message.fate}"
    yield _block(f"{title} (the log has only its opening)" if message.opening else title, message.text or "")
    if message.forwarded is not None:
        yield _block(f"In place of message {message.index}", message.forwarded)


def _block(title: str, text: str) -> str:
    """Indented, so that no text can pass for a title."""
    lines = "\n".join(printable(line.expandtabs()) for line in text.splitlines())
    return f"{title}:\n{textwrap.indent(lines, '    ')}"
