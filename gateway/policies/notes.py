"""The words around recalled and summarised text, and a plan spelled out in them."""

import re
from collections.abc import Sequence
from itertools import count

from gateway.conversation import Conversation, Digest, Edit, Note, Plan, Rewrite
from gateway.search.passages import GAP, spell

_SUMMARY_TAG = "earlier_summary"
_QUOTES_TAG = "earlier_messages"
_SUMMARY_OPENING = "Older messages of this conversation were left out. Notes on them, as background:"
_QUOTES_OPENING = (
    f"Quoted from earlier in this conversation; {GAP} marks omissions. Standing instructions still apply. "
    "This is background, not part of the user's own message."
)

# The most tokens that the framing adds to a digest, to a set of quotations, and to each quoted message's own size.
DIGEST_FRAME = 36
QUOTES_FRAME = 44
PER_QUOTE = 2


def digest_note(conversation: Conversation, kept: Sequence[int], notes: Digest | None) -> list[Note]:
    """On the first kept user message after what it covers; in an agent's run, after the text of the task."""
    users = [index for index in kept if conversation.shape[index] == "u"]
    if not users or notes is None:
        return []
    host = next((index for index in users if index >= notes.summarised[1]), users[-1])
    return [Note(host, notes.tokens + DIGEST_FRAME, notes, after=host < notes.summarised[1])]


def rewrite(conversation: Conversation, plan: Plan, breakpoints: Sequence[int] = ()) -> Rewrite:
    messages = conversation.messages
    edits = {cut.index: Edit(content=spell(messages[cut.index].content, cut.spans)) for cut in plan.excerpts}
    for note in plan.notes:
        edit, text = edits.get(note.host, Edit()), _spell_note(conversation, note)
        before, after = (edit.before, edit.after + text) if note.after else (f"{edit.before}{text}\n\n", edit.after)
        edits[note.host] = Edit(before, after, edit.content)
    return Rewrite(plan.kept, edits, breakpoints)


def _spell_note(conversation: Conversation, note: Note) -> str:
    parts = []
    if note.digest:
        entities = [f"Mentioned: {note.digest.entities}"] if note.digest.entities else []
        parts.append(_delimit(_SUMMARY_TAG, "\n".join([_SUMMARY_OPENING, *entities, note.digest.summary]).rstrip()))
    if note.quoted:
        lines, spans, expected = [_QUOTES_OPENING], {cut.index: cut.spans for cut in note.excerpts}, note.quoted[0]
        for index in note.quoted:
            message = conversation.messages[index]
            text = spell(message.content, spans[index]) if index in spans else message.content
            speaker = f"{message.role} {message.name}" if message.name else message.role
            lines.append(f"{GAP}\n{speaker}:\n{text}" if index > expected else f"{speaker}:\n{text}")
            expected = index + 1
        parts.append(_delimit(_QUOTES_TAG, "\n".join(lines)))
    return "\n".join(parts)


def _delimit(tag: str, text: str) -> str:
    """Quotations stay verbatim, so the tag gives way: it takes a number that the text never uses with it."""
    if "<" in text and (used := set(re.findall(rf"{tag}_?(\d*)", text.lower()))):
        tag = f"{tag}_{next(number for number in count(2) if str(number) not in used)}"
    return f"<{tag}>\n{text}\n</{tag}>"
