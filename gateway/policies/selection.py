"""The messages chosen so far, always a request that any provider accepts. Every policy chooses through this."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain

from gateway.conversation import Excerpt, Note, Plan
from gateway.errors import ContextOverflow
from gateway.policies.base import Context
from gateway.search.ranker import Scores

# Who may speak next across a gap. Templates want roles that alternate, from a user's; Mistral rejects a user's message
# after a tool result, and Gemini a call that follows neither.
_MAY_FOLLOW = {"": "u", "u": "ac", "a": "u", "c": "", "t": "ac"}
# A client that writes a system message into every turn must still be prunable.
_FEW_SYSTEM_MESSAGES = 8
_SMALLEST_EXCERPT = 24
_CHOSEN, _SYSTEM = 1, 2
_AT_FIRST = bytes(_SYSTEM * (letter == ord("s")) for letter in range(256))


class Selection:
    """Starts with what every policy keeps. Raises ContextOverflow if that cannot be made to fit."""

    def __init__(self, context: Context) -> None:
        self._context, self._conversation, self._shape = context, context.conversation, context.conversation.shape
        # With a place to spare at the end, which is also the one before the first.
        self._chosen = bytearray(f"{self._shape} ", "ascii").translate(_AT_FIRST)
        self._has_rounds = "t" in self._shape
        self._why: defaultdict[str, list[int]] = defaultdict(list)
        self._excerpts: dict[int, Excerpt] = {}
        self._system = self._conversation.indexes("s")
        self._why["system"] += self._system
        self.tokens = self._conversation.overhead + self._conversation.size(self._system)
        self._require()
        self._forced = frozenset(self._excerpts)

    def copy(self) -> "Selection":
        twin = copy(self)
        twin._chosen, twin._excerpts = bytearray(self._chosen), dict(self._excerpts)
        twin._why = defaultdict(list, {why: list(indexes) for why, indexes in self._why.items()})
        return twin

    def __contains__(self, index: int) -> bool:
        return bool(self._chosen[index])

    @property
    def room(self) -> int:
        return self._context.limit - self.tokens

    @property
    def kept(self) -> list[int]:
        return sorted(chain.from_iterable(self._why.values()))

    def add(self, indexes: Iterable[int], why: str, within: int | None = None, cuts: Iterable[Excerpt] = ()) -> bool:
        """Keeps all of `indexes`, and what they need to be valid, if that takes at most `within` tokens and fits.

        Those that it adds and that have one of `cuts` are kept in that form.
        """
        added = self._close(indexes)
        shortened = {cut.index: cut for cut in cuts if cut.index in added}
        size = self._conversation.size(added)
        size -= sum(self._conversation.tokens[index] - cut.tokens for index, cut in shortened.items())
        if added and size > (self.room if within is None else min(within, self.room)):
            for index in added:
                self._chosen[index] = 0
            return False
        self.tokens += size
        self._why[why] += added
        self._excerpts |= shortened
        return True

    def add_newest(self, why: str, within: int, at_least: int = 0) -> int:
        """Keeps whole turns from the newest back, and returns where they start.

        They take at most `within` more tokens, unless `at_least` turns take more.
        """
        conversation, chosen, sizes = self._conversation, self._chosen, self._conversation.tokens
        stop = len(conversation)
        # The turns that fit by their own size, of which the oldest may have to go for what their first one needs.
        starts: list[int] = []
        size = 0
        for start in conversation.newest_starts():
            size += sum([sizes[index] for index in range(start, stop) if not chosen[index]])
            if size > (self.room if len(starts) < at_least else min(within, self.room)) and size:
                break
            starts.append(stop := start)
        while starts:
            if self.add(range(starts[-1], len(conversation)), why, None if len(starts) <= at_least else within):
                return starts[-1]
            starts.pop()
        return len(conversation)

    def holds(self, index: int, cut: Excerpt | None) -> bool:
        """Whether the message is kept whole, as `cut`, or as fully as the limit allows."""
        return self._chosen[index] > 0 and (self._excerpts.get(index) in (None, cut) or index in self._forced)

    def plan(self, reason: str, notes: Sequence[Note] = (), scores: Scores | tuple[()] = ()) -> Plan:
        tokens, excerpts = self.tokens + sum(note.tokens for note in notes), tuple(self._excerpts.values())
        why = {name: indexes for name, indexes in self._why.items() if indexes}
        return Plan(tuple(self.kept), tokens, reason, tuple(notes), excerpts, why, scores)

    def _require(self) -> None:
        shape, question = self._shape, self._conversation.question
        reply, last = max(shape.rfind("a"), shape.rfind("c")), len(shape.rstrip("s")) - 1
        newest = self._mark(index for index in (question, reply, last) if index >= 0)
        pinned = self._mark(self._pinned())
        bridges = self._bridges(newest + pinned)
        self._why.update(newest=newest, pinned=pinned, structure=bridges)
        self.tokens += self._conversation.size(newest + pinned + bridges)
        self._shorten(bridges + [index for index in newest if index != question], question)
        self.add(range(reply + 1, len(shape)), "newest")
        if len(late := self._system[self._conversation.head :]) <= _FEW_SYSTEM_MESSAGES:
            for index in late:
                self.add(range(index - 1, min(index + 2, len(shape))), "structure")

    def _pinned(self) -> list[int]:
        pin, messages, head = self._context.policy.pin, self._conversation.messages, self._conversation.head
        matching = [i for pattern in pin.patterns for i, message in enumerate(messages) if pattern.search(message.text)]
        return [*range(head, min(head + pin.first, len(messages))), *matching]

    def _shorten(self, indexes: list[int], question: int) -> None:
        """Cuts the largest of `indexes` to an equal size, until the selection fits."""
        if self.tokens <= self._context.ceiling:
            return
        pinned = set(self._pinned())
        if self._context.may_cut_question:
            indexes = [*indexes, question]
        indexes = [index for index in indexes if index not in pinned]
        sizes = self._conversation.tokens
        spare = self._context.ceiling - self.tokens + self._conversation.size(indexes)
        # What calls and reasoning take cannot be cut, so those messages go first and the rest share what is left.
        indexes.sort(key=lambda index: (self._shape[index] != "c", sizes[index]))
        for place, index in enumerate(indexes):
            share, size = max(spare // (len(indexes) - place), 0), sizes[index]
            if (
                size > max(share, _SMALLEST_EXCERPT)
                and (cut := self._context.features.excerpt(index, share)).tokens < size
            ):
                self._excerpts[index] = cut
                self.tokens -= size - cut.tokens
                size = cut.tokens
            spare -= size
        if self.tokens > self._context.ceiling:
            raise ContextOverflow(
                f"This request's maximum context length is {self._context.ceiling} tokens. However, its system "
                f"messages, tools, pinned messages and newest messages take {self.tokens} tokens with the history "
                "left out. Shorten them, ask for fewer output tokens, or raise the budget.",
                "messages",
            )

    def _close(self, indexes: Iterable[int]) -> list[int]:
        added = self._mark(indexes)
        return added + self._bridges(added)

    def _mark(self, indexes: Iterable[int]) -> list[int]:
        """Keeps `indexes` and the rest of their tool rounds, and returns those that were not yet kept."""
        chosen, added = self._chosen, []
        for index in indexes:
            if not chosen[index]:
                chosen[index] = _CHOSEN
                added.append(index)
        if self._has_rounds:
            for index in [index for wanted in added for index in self._conversation.block(wanted)]:
                if not chosen[index]:
                    chosen[index] = _CHOSEN
                    added.append(index)
        return added

    def _bridges(self, added: list[int]) -> list[int]:
        """Keeps the messages that make each gap beside `added` one that a provider accepts."""
        chosen, bridges = self._chosen, []
        pending = [index for index in added if not chosen[index - 1] == chosen[index + 1] == _CHOSEN]
        while pending:
            index = pending.pop()
            for before, after in ((chosen.rfind(_CHOSEN, 0, index), index), (index, chosen.find(_CHOSEN, index + 1))):
                if after > before + 1 and (bridge := self._bridge(before, after)) is not None:
                    fresh = self._mark([bridge])
                    bridges += fresh
                    pending += fresh
        return bridges

    def _bridge(self, before: int, after: int) -> int | None:
        shape = self._shape
        speaker, following = shape[before] if before >= 0 else "", after - len(shape[before + 1 : after].lstrip("s"))
        if following == after or shape[after] in _MAY_FOLLOW[speaker]:
            return None
        if speaker + shape[after] == "tu" and "tu" in shape:
            return None
        found = shape.find("a", before + 1, after) if shape[after] == "u" else shape.rfind("u", before + 1, after)
        return following if found < 0 or speaker == "c" else found
