"""A plan of `auto` in the making: messages kept in place, and notes that quote others."""

from collections.abc import Iterable, Sequence

from gateway.conversation import Excerpt, Note, Plan
from gateway.policies.auto.want import Want
from gateway.policies.base import Context
from gateway.policies.notes import PER_QUOTE, QUOTES_FRAME
from gateway.policies.selection import Selection
from gateway.search.passages import merged


class Draft:
    def __init__(
        self, context: Context, selection: Selection, outputs: frozenset[int], notes: Sequence[Note] = ()
    ) -> None:
        """`outputs` are user messages that hold a tool's output."""
        self._context, self.selection, self._outputs = context, selection, outputs
        self.notes: list[Note] = []
        self._quoted: dict[int, Excerpt | None] = {}
        self._open: Note | None = None
        self.complete = True
        """Nothing that was wanted has been left out for lack of room."""
        for note in notes:
            self.add(note)

    @property
    def room(self) -> int:
        return self.selection.room - sum(note.tokens for note in self.notes)

    @property
    def tokens(self) -> int:
        return self._context.limit - self.room

    def add(self, note: Note) -> None:
        self.notes.append(note)
        self._quoted |= _quotations(note)

    def recall(self, wants: Iterable[Want], host: int, after: bool = False, within: int | None = None) -> None:
        """Quotes in `host` what can be quoted. Calls, results and attachments come back in their own place."""
        messages, selection = self._context.conversation.messages, self.selection
        room, earlier = self.room if within is None else min(self.room, within), self._reopen(host, after)
        quoted = _quotations(earlier) if earlier else {}
        room, tokens = (room, earlier.tokens) if earlier else (room - QUOTES_FRAME, QUOTES_FRAME)
        before_now, holds = self._quoted, selection.holds
        for index, why, cut in wants:
            if holds(index, cut) or before_now.get(index, 0) in (None, cut) or quoted.get(index, 0) in (None, cut):
                continue
            message = messages[index]
            if message.letter in "ua" and not message.attachments and host >= 0 and index not in self._outputs:
                size = self._size(index, cut)
                if other := quoted.get(index):
                    size = self._size(index, cut := _joined(cut, other)) - self._size(index, other)
                if fits := size <= room:
                    quoted[index], room, tokens = cut, room - size, tokens + size
            else:
                before, together = selection.tokens, range(index - (index in self._outputs), index + 1)
                fits = index not in selection and selection.add(together, why, room, [cut] if cut else ())
                room -= selection.tokens - before
            self.complete &= fits
        # What came back in place may have brought a quoted message with it.
        for index in [index for index in selection.kept if index in quoted and holds(index, None)]:
            tokens -= self._size(index, quoted.pop(index))
        if quoted:
            order = tuple(sorted(quoted))
            self._open = Note(host, tokens, None, order, tuple(filter(None, map(quoted.get, order))), after)
            self.add(self._open)

    def _reopen(self, host: int, after: bool) -> Note | None:
        """Takes back the note that was just made, if it is in the same place: one frame then serves for both."""
        if self._open and (self._open.host, self._open.after) == (host, after):
            self._open = None
            return self.notes.pop()
        return None

    def _size(self, index: int, cut: Excerpt | None) -> int:
        return (cut.tokens if cut else self._context.conversation.tokens[index]) + PER_QUOTE

    def plan(self) -> Plan:
        return self.selection.plan("", self.notes)


def _joined(cut: Excerpt | None, other: Excerpt) -> Excerpt | None:
    """The passages of both."""
    return cut and Excerpt(cut.index, merged([*cut.spans, *other.spans]), cut.tokens + other.tokens)


def _quotations(note: Note) -> dict[int, Excerpt | None]:
    return dict.fromkeys(note.quoted) | {cut.index: cut for cut in note.excerpts}
