"""A plan of `auto` in the making: messages kept in place, and notes that quote others."""

from collections.abc import Iterable, Sequence

from gateway.conversation import Excerpt, Note, Plan
from gateway.pruning.framing import PER_QUOTE, QUOTES_FRAME
from gateway.pruning.job import Job
from gateway.pruning.recall import Want
from gateway.pruning.selection import Selection


class Draft:
    def __init__(self, job: Job, selection: Selection, notes: Sequence[Note] = ()) -> None:
        self._job, self.selection = job, selection
        self.notes: list[Note] = []
        self._quoted: dict[int, Excerpt | None] = {}
        self.complete = True
        """Nothing that was wanted has been left out for lack of room."""
        for note in notes:
            self.add(note)

    @property
    def room(self) -> int:
        return self.selection.room - sum(note.tokens for note in self.notes)

    @property
    def tokens(self) -> int:
        return self._job.limit - self.room

    def add(self, note: Note) -> None:
        self.notes.append(note)
        self._quoted |= dict.fromkeys(note.quoted) | {cut.index: cut for cut in note.excerpts}

    def has(self, want: Want) -> bool:
        index, _, cut = want
        return self.selection.holds(index, cut) or (index in self._quoted and self._quoted[index] in (None, cut))

    def recall(self, wants: Iterable[Want], host: int, after: bool = False, within: int | None = None) -> None:
        """Quotes in `host` what can be quoted. Calls, results and attachments come back in their own place."""
        messages, sizes, selection = self._job.conversation.messages, self._job.conversation.tokens, self.selection
        room = (self.room if within is None else min(self.room, within)) - QUOTES_FRAME
        quoted: dict[int, Excerpt | None] = {}
        tokens = QUOTES_FRAME
        for want in wants:
            index, why, cut = want
            if index in quoted or self.has(want):
                continue
            if (message := messages[index]).letter in "ua" and not message.attachments and host >= 0:
                size = (cut.tokens if cut else sizes[index]) + PER_QUOTE
                if fits := size <= room:
                    quoted[index], room, tokens = cut, room - size, tokens + size
            else:
                before = selection.tokens
                fits = index not in selection and selection.add([index], why, room, [cut] if cut else ())
                room -= selection.tokens - before
            self.complete &= fits
        # What came back in place may have brought a quoted message with it.
        for index in [index for index in quoted if selection.holds(index, None)]:
            tokens -= (cut.tokens if (cut := quoted.pop(index)) else sizes[index]) + PER_QUOTE
        if quoted:
            order = tuple(sorted(quoted))
            self.add(Note(host, tokens, None, order, tuple(filter(None, map(quoted.get, order))), after))

    def plan(self, reason: str = "") -> Plan:
        return self.selection.plan(reason, self.notes)
