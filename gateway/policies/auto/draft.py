"""A plan of `auto` in the making. It counts the tokens, and puts each message where it may validly stand."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gateway.conversation import Conversation, Excerpt, Note, Plan, Span
from gateway.policies import notes
from gateway.policies.auto.classify import Mask
from gateway.policies.base import Context
from gateway.policies.selection import Selection
from gateway.search.ranker import LONG_MESSAGE

# A passage of less than this is not worth bringing back for a message that does not fit whole.
_SMALLEST_EXCERPT = 200


class Draft:
    """Starts with what every policy keeps. A result in `stubs` is kept as a stub of that size until it is shown."""

    def __init__(self, context: Context, stubs: Mapping[int, int], limit: int) -> None:
        self._context = context
        self._conversation = context.conversation
        self._limit = limit
        self._stubs = dict(stubs)
        self._selection = Selection(_with_stubs(context, stubs))
        self._start = 0
        self._shortened: list[int] = []
        self._held: list[Note] = []
        self._quoted: dict[int, int] = {}
        """For the outline, with their tokens, like the labels."""
        self._labelled: dict[int, int] = {}
        self._recalled: dict[int, int] = {}
        self._recalled_labels: dict[int, int] = {}
        self._excerpts: dict[int, Excerpt] = {}
        self._shortened_results: list[Excerpt] = []
        self._beside = 0
        """Tokens that the selection does not count: notes, and results beyond their stubs."""

    @property
    def tokens(self) -> int:
        return self._selection.tokens + self._beside

    @property
    def room(self) -> int:
        return self._limit - self.tokens

    def hold(self, plan: Plan, stop: int) -> bool:
        """Takes over what `plan` forwarded before the message `stop`. False if that does not fit."""
        kept = plan.kept[: bisect_left(plan.kept, stop)]
        self._start = stop
        self._shortened = [cut.index for cut in plan.excerpts if cut.index < stop]
        self._held = [note for note in plan.notes if note.host < stop]
        self._beside += sum(note.tokens for note in self._held)
        fits = self._selection.add(kept, "held", self.room, [cut for cut in plan.excerpts if cut.index < stop])
        for index in [index for index in self._stubs if index < stop and index not in plan.stubs]:
            if index in self._selection:
                self._beside += self._conversation.tokens[index] - self._stubs.pop(index)
        return fits and self.room >= 0

    def hidden(self) -> Mask:
        """The messages that the model would not see in full."""
        hidden = np.ones(len(self._conversation), bool)
        hidden[self._selection.kept] = False
        hidden[[*self._stubs, *self._shortened]] = True
        hidden[[*self._quoted, *self._recalled, *(index for note in self._held for index in note.whole)]] = False
        return hidden

    def place(self, indexes: Sequence[int], why: str, within: int | None = None) -> bool:
        """Keeps all of `indexes` in their places, if that fits. Bulky results come as stubs."""
        listed = [index for index in indexes if index in self._quoted] if self._quoted else []
        refund = sum(self._quoted[index] for index in listed)
        room = self.room if within is None else min(within, self.room)
        if not self._selection.add(indexes, why, room + refund):
            return False
        self._beside -= refund
        for index in listed:
            del self._quoted[index]
        return True

    def restore(self, index: int, why: str, within: int | None = None) -> bool:
        """Keeps a message whole in its place, if that fits."""
        room = self.room if within is None else min(within, self.room)
        rest = self._conversation.tokens[index] - self._stubs[index] if index in self._stubs else 0
        if rest > max(room, 0) or not (index in self._selection or self.place([index], why, room - rest)):
            return False
        self._stubs.pop(index, None)
        self._beside += rest
        return True

    def show(self, indexes: Iterable[int], why: str, within: int | None = None) -> None:
        """Has each of `indexes` arrive whole, as far as they fit: quoted in the outline, or else in its place."""
        floor = 0 if within is None else max(0, self.room - within)
        for index in indexes:
            if not self._may_be_quoted(index):
                self.restore(index, why, self.room - floor)
            elif self.room - floor >= self._conversation.tokens[index]:
                self.quote([index], self.room - floor)

    def quote(self, indexes: Sequence[int], within: int | None = None) -> None:
        fresh = [index for index in indexes if index not in self._selection and index not in self._recalled]
        self._list(self._quoted, fresh, notes.quotations(self._conversation, fresh), within)

    def label(self, indexes: Sequence[int]) -> None:
        fresh = [index for index in indexes if index not in self._selection and index not in self._quoted]
        self._list(self._labelled, fresh, notes.labels(self._conversation, fresh), None)

    def recall(self, groups: Sequence[Sequence[int]], within: int, in_place: bool) -> None:
        """Brings each group back beside the question, if it fits. Its long messages but the first are only labelled.

        What cannot be quoted comes back only `in_place`, which changes the prefix.
        """
        floor = max(0, self.room - within) + notes.RECALL_FRAME
        sizes = self._conversation.tokens
        costs = self._quotation_costs([index for group in groups for index in group if self._may_be_quoted(index)])
        for group in groups:
            first = group[0]
            whole = [index for index in group if index == first or sizes[index] <= LONG_MESSAGE]
            quotable = [index for index in whole if index in costs]
            room = self.room - floor
            if len(quotable) < len(whole):
                if in_place and self.restore(first, "recalled", room):
                    self._bring_back(quotable, costs, self.room - floor)
                continue
            is_back = self._bring_back(whole, costs, room) or self._bring_back_passages(first, min(room, within // 2))
            if is_back and len(whole) < len(group):
                self._label_beside([index for index in group if index not in whole], self.room - floor)

    def recall_words(self, index: int) -> bool:
        """Quotes a user's or an assistant's message beside the question, with its calls, if that fits."""
        return self._bring_back([index], self._quotation_costs([index]), self.room - notes.RECALL_FRAME)

    def bring_back(self, index: int) -> bool:
        """Has a message arrive whole with no change to a held outline, if that can be done."""
        if index in self._selection:
            return index in self._stubs and self.restore(index, "asked for")
        return self._may_be_quoted(index) and self.recall_words(index)

    def show_passages(self, index: int, words: str) -> None:
        """For a message that was asked for and is too large: its best passages, in half of the room."""
        if self._may_be_quoted(index):
            self._quote_passages(index, self.room // 2, words)
        elif index in self._stubs and self.place([index], "asked for"):
            cut = self._context.features.excerpt(index, self.room // 2, words)
            self._shortened_results.append(cut)
            self._beside += cut.tokens - self._stubs.pop(index)

    def settle_recall(self, host: int) -> None:
        """Puts what has been recalled so far ahead of `host`, and not beside the question."""
        for note in self._recall_note():
            self._held.append(replace(note, host=host, after=False))
            self._beside += notes.RECALL_FRAME
        self._recalled = {}

    def plan(self, reason: str, tag: str, explains: bool = True) -> Plan:
        """Each gap that is not held gets its outline. Unless `explains`, the notes have no heading, to save room."""
        selection = self._selection
        kept = selection.kept
        stubs = {index: tokens for index, tokens in self._stubs.items() if index in selection}
        outlines = self._outlines(kept)
        if explains and (outlines or stubs) and not any(note.explains for note in self._held):
            outlines = self._explained(outlines, kept, stubs)
        added = [*self._held, *outlines, *self._recall_note()]
        plan = selection.plan(reason, added)
        plan = replace(plan, excerpts=(*plan.excerpts, *self._shortened_results))
        for cut in plan.excerpts:
            stubs.pop(cut.index, None)
        tokens = self._conversation.overhead + sum(note.tokens for note in added)
        tokens += sum(replace(plan, stubs=stubs).sizes(self._conversation))
        invites = any(note.explains for note in added)
        return replace(plan, tokens=tokens, stubs=stubs, tag=tag if invites else "")

    def _may_be_quoted(self, index: int) -> bool:
        """A tool's text never goes into a user's message, and an attachment cannot."""
        message = self._conversation.messages[index]
        return message.letter in "ua" and not message.attachments and self._conversation.question >= 0

    def _list(
        self, entries: dict[int, int], indexes: Sequence[int], wordings: Sequence[notes.Wording], within: int | None
    ) -> None:
        room = self.room if within is None else min(within, self.room)
        for index, wording in zip(indexes, wordings, strict=True):
            tokens = notes.entry_tokens(index, wording)
            if tokens <= room and index not in entries:
                entries[index] = tokens
                room -= tokens
                self._beside += tokens

    def _quotation_costs(self, indexes: list[int]) -> dict[int, int]:
        wordings = notes.quotations(self._conversation, indexes)
        return dict(zip(indexes, map(notes.entry_tokens, indexes, wordings), strict=True))

    def _bring_back(self, indexes: Sequence[int], costs: Mapping[int, int], room: int) -> bool:
        fresh = {index: costs[index] for index in indexes if index not in self._recalled}
        tokens = sum(fresh.values())
        if tokens > room:
            return False
        self._recalled |= fresh
        self._beside += tokens
        return True

    def _bring_back_passages(self, index: int, room: int) -> bool:
        """Only for the first message that is too large, and only if that is much too large."""
        if self._excerpts or not _SMALLEST_EXCERPT <= room < self._conversation.tokens[index] / 2:
            return False
        if self._conversation.tokens[index] < self._limit / 4:
            return False
        self._quote_passages(index, room, "")
        return True

    def _quote_passages(self, index: int, room: int, words: str) -> None:
        cut = self._context.features.excerpt(index, room - notes.RANGE_TOKENS, words)
        self._excerpts[index] = cut
        self._recalled[index] = cut.tokens + notes.RANGE_TOKENS
        self._beside += self._recalled[index]

    def _label_beside(self, indexes: list[int], room: int) -> None:
        held = {index for note in self._held for index in note.labelled} if indexes else set()
        fresh = [index for index in indexes if index not in self._labelled and index not in held]
        self._list(self._recalled_labels, fresh, notes.labels(self._conversation, fresh), room)

    def _recall_note(self) -> list[Note]:
        quoted = sorted(index for index in self._recalled if index not in self._selection)
        if not quoted:
            return []
        labelled = sorted(index for index in self._recalled_labels if index not in self._recalled)
        tokens = notes.RECALL_FRAME + sum(map(self._recalled.__getitem__, quoted))
        tokens += sum(map(self._recalled_labels.__getitem__, labelled))
        excerpts = tuple(cut for index, cut in self._excerpts.items() if index in quoted)
        host = self._conversation.question
        # Once the question has been forwarded, its own text must stay where the cache has it.
        after = host < self._start and bool(self._held)
        return [Note("recall", host, tokens, after, (), tuple(quoted), excerpts, tuple(labelled))]

    def _outlines(self, kept: list[int]) -> list[Note]:
        """A gap's outline goes ahead of the user message that follows it, or else after the one before it."""
        shape = self._conversation.shape
        users = self._hosts(kept)
        later = kept[max(0, bisect_left(kept, self._start) - 1) :]
        covers: defaultdict[tuple[int, bool], list[Span]] = defaultdict(list)
        for before, after in pairwise([-1, *later] if self._start == 0 else later):
            if after == before + 1 or after < self._start or not users:
                continue
            place = bisect_left(users, after)
            following = users[min(place, len(users) - 1)]
            is_next = following >= after and not any(map(self._is_spoken, range(after, following)))
            host = following if is_next or place == 0 else users[place - 1]
            covers[host, host < after or shape[host] == "t"].append((before + 1, after))
        return [self._outline(host, after, tuple(spans)) for (host, after), spans in covers.items()]

    def _hosts(self, kept: list[int]) -> list[int]:
        """The messages that can carry a note: the user's, or in a run with no user the newest result."""
        messages = self._conversation.messages
        users = [index for index in kept if messages[index].role == "user"]
        return users or [index for index in kept if messages[index].role == "tool" and messages[index].editable][-1:]

    def _is_spoken(self, index: int) -> bool:
        return index in self._selection and self._conversation.shape[index] != "s"

    def _outline(self, host: int, after: bool, covers: tuple[Span, ...]) -> Note:
        covered = [index for start, stop in covers for index in range(start, stop)]
        quoted = tuple(filter(self._quoted.__contains__, covered))
        labelled = tuple(index for index in covered if index in self._labelled and index not in self._quoted)
        tokens = notes.NOTE_FRAME + sum(map(self._quoted.__getitem__, quoted))
        tokens += sum(map(self._labelled.__getitem__, labelled))
        if len(quoted) + len(labelled) < len(covered):
            tokens += notes.RANGE_TOKENS * len(notes.left_out(covers, (*quoted, *labelled)))
        return Note("outline", host, tokens, after, covers, quoted, (), labelled)

    def _explained(self, outlines: list[Note], kept: list[int], stubs: Mapping[int, int]) -> list[Note]:
        """The first outline explains the abridgement. If stubs are all there is, a note before them does."""
        if not outlines and stubs:
            users = self._hosts(kept)
            before = users[: max(1, bisect_left(users, min(stubs)))]
            outlines = [Note("outline", host, notes.NOTE_FRAME, after=True) for host in before[-1:]]
        first = [replace(note, tokens=note.tokens + notes.EXPLANATION_TOKENS, explains=True) for note in outlines[:1]]
        return [*first, *outlines[1:]]


def _with_stubs(context: Context, stubs: Mapping[int, int]) -> Context:
    """The context as it would be if those results were as short as their stubs."""
    if not stubs:
        return context
    conversation = context.conversation
    sizes = list(conversation.tokens)
    for index, tokens in stubs.items():
        sizes[index] = tokens
    return replace(context, conversation=Conversation(conversation.messages, sizes, conversation.overhead))
