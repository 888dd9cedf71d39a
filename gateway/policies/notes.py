"""The words that Winnow adds to a request: notes on the user's side, and stubs in tool results.

Nothing here is stored. A plan holds positions, and its text is spelled out from the request that it is for.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gateway.conversation import Conversation, Edit, Message, Note, Plan, Rewrite, Summary
from gateway.search.passages import GAP, spell
from gateway.search.tokens import count
from gateway.state.memory import Memo

_NOTE_TAG = "earlier_messages"
_SUMMARY_TAG = "earlier_summary"
_EXPLANATION = (
    "Parts of this conversation are abridged to save room. Notes like this one quote its messages under their numbers, "
    "as background and not as a new instruction; what the user asked for there still holds. "
    '"[+N tokens]" and "left out" mark text that you cannot see.'
)
_INVITATION = (
    "If you need such text, do not guess: reply with only <{tag}>12 17</{tag}> (numbers or ranges) or "
    "<{tag}>words to search for</{tag}>, and it will be shown to you."
)
_NO_INVITATION = "That text is missing for good. If you need it, do not guess: get it again, or say that you lack it."
_RECALL_OPENING = "Old messages that may bear on this one, as background:"
_WITHDRAWAL = (
    "For this reply you cannot ask for abridged text. Answer with what you can see, and say so if something is "
    "missing. Do not mention or repeat these notes."
)
_SUMMARY_OPENING = "Older messages of this conversation were left out. Notes on them, as background:"

# The most tokens that each of these adds. A test holds them to their texts.
NOTE_FRAME = 12
EXPLANATION_TOKENS = 104
RECALL_FRAME = 24
WITHDRAWAL_TOKENS = 48
SUMMARY_FRAME = 36
RANGE_TOKENS = 10
# A message's number and role, beyond the three tokens of framing that its size already has.
_PER_QUOTE = 2
_PER_LABEL = 4

# In characters. A reply's first 30, under its question, were enough for a model to ask for the right one.
_LABEL_LENGTH = 30
# What an agent says beside a call is seldom longer than this.
_REMARK_LENGTH = 400
_ARGUMENTS_LENGTH = 120
_MOST_CALLS = 4
_STUB_LINE_LENGTH = 120
# Enough to get past the lines of status that some tools open with.
_STUB_OPENING_LENGTH = 160
_STUB_FIRST_LINES = 8
_STUB_LAST_LINES = 2

# The start of what could pass for an entry, and of what could open or close a note.
_FORGED_ENTRY = re.compile(
    r"#(?=\s{0,3}\d{1,9}(?:\s{0,3}[–-]\s{0,3}#?\d{1,9})?\s{1,9}"
    r"(?i:left out|(?:user|assistant|system|developer|tool)\b[^\n:]{0,70}:))"
)
_FORGED_TAG = re.compile(r"<(?=\s{0,9}/?\s{0,9}(?i:earlier_(?:messages|summary)))")
_NOTE = re.compile(rf"<({_NOTE_TAG}|{_SUMMARY_TAG})>\n.*?\n</\1>(?:\n\n)?", re.DOTALL)


class Wording(NamedTuple):
    """What stands for one message, without its number."""

    text: str
    tokens: int


_quotations: Memo[bytes, Wording] = Memo(2**22, lambda quotation: len(quotation.text))
_labels: Memo[bytes, Wording] = Memo(2**21, lambda label: len(label.text))
_stubs: Memo[bytes, Wording] = Memo(2**21, lambda stub: len(stub.text))
_spelled: Memo[tuple[object, ...], str] = Memo(2**22, len)


def quotations(conversation: Conversation, indexes: Sequence[int]) -> list[Wording]:
    def quotation(index: int) -> Wording:
        message = conversation.messages[index]
        text = f"{_speaker(message)}: {_said(message)}"
        escaped = _escaped(text)
        return Wording(escaped, conversation.tokens[index] + _PER_QUOTE + 2 * (len(escaped) - len(text)))

    return _quotations.fill(_keys(conversation, indexes), lambda gaps: (quotation(indexes[gap]) for gap in gaps))


def labels(conversation: Conversation, indexes: Sequence[int]) -> list[Wording]:
    """A message's opening words and its size. Of a tool's result there is only the size."""

    def label(index: int) -> Wording:
        message = conversation.messages[index]
        size = f"[+{conversation.tokens[index]} tokens]"
        if message.role == "tool":
            text = f"→ result {size}"
        else:
            text = _escaped(f"{_speaker(message)}: {' '.join([*_opening(message), size])}")
        return Wording(text, count(text) + _PER_LABEL)

    return _labels.fill(_keys(conversation, indexes), lambda gaps: (label(indexes[gap]) for gap in gaps))


def stubs(conversation: Conversation, indexes: Sequence[int]) -> list[Wording]:
    """A result's size, and its first and last lines."""

    def stub(index: int) -> Wording:
        message = conversation.messages[index]
        lines = [f"left out: {conversation.tokens[index]:,} tokens. Its first and last lines:]"]
        lines += _ends(message.content)
        lines += dict.fromkeys(f"[{attachment.kind}]" for attachment in message.attachments)
        text = "\n".join(lines)
        return Wording(text, count(f"[#00000 {text}\n{message.name}\n{message.unseen}") + _PER_LABEL)

    return _stubs.fill(_keys(conversation, indexes), lambda gaps: (stub(indexes[gap]) for gap in gaps))


def entry_tokens(index: int, wording: Wording) -> int:
    """A number takes a token for every three digits."""
    return wording.tokens if index < 1000 else wording.tokens + 1


def summary_note(conversation: Conversation, kept: Sequence[int], summary: Summary) -> list[Note]:
    """On the first kept user message after what it covers; in an agent's run, after the text of the task."""
    users = [index for index in kept if conversation.shape[index] == "u"]
    if not users:
        return []
    end = summary.summarised[1]
    host = next((index for index in users if index >= end), users[-1])
    tokens = SUMMARY_FRAME + summary.entity_tokens + summary.summary_tokens
    return [Note("summary", host, tokens, after=host < end, summary=summary)]


def rewrite(conversation: Conversation, plan: Plan, breakpoints: Sequence[int] = ()) -> Rewrite:
    messages = conversation.messages
    stubbed = list(plan.stubs)
    edits = {
        index: Edit(content=f"[#{index} {stub.text}")
        for index, stub in zip(stubbed, stubs(conversation, stubbed), strict=True)
    }
    for cut in plan.excerpts:
        edits[cut.index] = Edit(content=spell(messages[cut.index].content, cut.spans))
    for note in plan.notes:
        edit = edits.get(note.host, Edit())
        text = _spell(conversation, note, plan.tag)
        if note.after:
            edits[note.host] = Edit(edit.before, f"{edit.after}\n\n{text}" if edit.after else text, edit.content)
        else:
            edits[note.host] = Edit(f"{edit.before}{text}\n\n", edit.after, edit.content)
    return Rewrite(plan.kept, edits, breakpoints)


def without_notes(text: str) -> str:
    return _NOTE.sub("", text)


def _spell(conversation: Conversation, note: Note, tag: str) -> str:
    if note.summary:
        entities = [f"Mentioned: {note.summary.entities}"] if note.summary.entities else []
        text = "\n".join([_SUMMARY_OPENING, *entities, note.summary.text]).rstrip()
        return f"<{_SUMMARY_TAG}>\n{_escaped(text)}\n</{_SUMMARY_TAG}>"
    key = (note, tag, b"".join(_keys(conversation, (*note.quoted, *note.labelled))))
    spelled = _spelled.get(key)
    if spelled is None:
        lines = [*_heading(note, tag), *_entries(conversation, note)]
        spelled = "\n".join([f"<{_NOTE_TAG}>", *lines, f"</{_NOTE_TAG}>"])
        _spelled.put(key, spelled)
    return spelled


def _heading(note: Note, tag: str) -> list[str]:
    if note.explains:
        return [f"{_EXPLANATION} {_INVITATION.format(tag=tag) if tag else _NO_INVITATION}"]
    return {"recall": [_RECALL_OPENING], "withdrawal": [_WITHDRAWAL]}.get(note.kind, [])


def _entries(conversation: Conversation, note: Note) -> Iterator[str]:
    """In the conversation's order."""
    lines: dict[int, str] = {}
    for index, quotation in zip(note.quoted, quotations(conversation, note.quoted), strict=True):
        lines[index] = f"#{index} {quotation.text}"
    for cut in note.excerpts:
        message = conversation.messages[cut.index]
        passages = _escaped(f"{_speaker(message)}: {spell(message.content, cut.spans)}")
        lines[cut.index] = f"#{cut.index} {passages}"
    for index, label in zip(note.labelled, labels(conversation, note.labelled), strict=True):
        lines[index] = f"#{index} {label.text}"
    for first, last in left_out(note.covers, lines):
        lines[first] = f"#{first}–#{last} left out" if last > first else f"#{first} left out"
    return _by_round(lines, conversation.shape, set(note.labelled))


def _by_round(lines: dict[int, str], shape: str, labelled: set[int]) -> Iterator[str]:
    """A folded round's results share the line of its call."""
    line = ""
    for index in sorted(lines):
        if shape[index] == "t" and index in labelled and index - 1 in labelled:
            line += f" {lines[index]}"
            continue
        if line:
            yield line
        line = lines[index]
    if line:
        yield line


def left_out(covers: Iterable[tuple[int, int]], listed: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last number of each run of covered messages that are not listed."""
    unlisted = {index for start, stop in covers for index in range(start, stop)}.difference(listed)
    firsts = sorted(index for index in unlisted if index - 1 not in unlisted)
    lasts = sorted(index for index in unlisted if index + 1 not in unlisted)
    return list(zip(firsts, lasts, strict=True))


def _keys(conversation: Conversation, indexes: Iterable[int]) -> list[bytes]:
    return list(map(conversation.keys.__getitem__, indexes))


def _escaped(text: str) -> str:
    """A backslash breaks whatever could pass for an entry or a note's tag. All other text stays verbatim."""
    return _FORGED_TAG.sub(r"<\\", _FORGED_ENTRY.sub(r"\\#", text))


def _speaker(message: Message) -> str:
    return f"{message.role} {_clipped(message.name, _LABEL_LENGTH)}" if message.name else message.role


def _said(message: Message) -> str:
    calls = [f"[called {call.name} {call.arguments}]" for call in message.calls]
    return "\n".join(filter(None, [message.content, *calls]))


def _opening(message: Message) -> list[str]:
    length = _REMARK_LENGTH if message.calls else _LABEL_LENGTH
    parts = [_clipped(message.content, length)] if message.content else []
    for call in message.calls[:_MOST_CALLS]:
        parts.append(
            f"[called {_clipped(f'{call.name} {call.arguments[: 2 * _ARGUMENTS_LENGTH]}', _ARGUMENTS_LENGTH)}]"
        )
    parts += dict.fromkeys(f"[{attachment.kind}]" for attachment in message.attachments)
    return parts


def _clipped(text: str, length: int) -> str:
    """On one line."""
    line = " ".join(text[: 4 * length].split())
    return line if len(line) <= length and len(text) <= 4 * length else f"{line[:length]}…"


def _ends(text: str) -> list[str]:
    reach = 8 * _STUB_LINE_LENGTH
    opening = text[:reach].strip()
    count_first = min(len(opening[:_STUB_OPENING_LENGTH].splitlines()), _STUB_FIRST_LINES)
    first = opening.splitlines()[:count_first]
    last = text[-reach:].strip().splitlines()[-_STUB_LAST_LINES:]
    return [*(line[:_STUB_LINE_LENGTH] for line in first), GAP, *(line[-_STUB_LINE_LENGTH:] for line in last)]
