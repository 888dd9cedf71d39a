"""The messages chosen so far, always a request that any provider accepts. Every policy chooses through this."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from gateway.conversation import Conversation, Excerpt, Note, Plan
from gateway.errors import ContextOverflow
from gateway.policies.base import Context
from gateway.search.ranker import Scores

# Who may speak next across a gap. Templates want roles that alternate, from a user's; Mistral rejects a user's message
# after a tool result, and Gemini a call that follows neither.
_MAY_FOLLOW = {"": "u", "u": "ac", "a": "u", "c": "", "t": "ac"}
# Anthropic takes a system message in mid-list only between a user's turn and the assistant's. One that the client
# put in such a place must stay in one. This finds the first of each run.
_BEFORE_A_REPLY = re.compile("(?<=[ut])s+(?=[ac])")
_SMALLEST_EXCERPT = 24

# What `Selection._chosen` says of a message. System messages always stay, and do not close a gap.
_DROPPED = 0
_CHOSEN = 1
_SYSTEM = 2
_AT_FIRST = bytes(_SYSTEM if letter == ord("s") else _DROPPED for letter in range(256))


class Selection:
    """Starts with what every policy keeps. Raises ContextOverflow if that cannot be made to fit."""

    def __init__(self, context: Context) -> None:
        conversation = context.conversation
        self._context = context
        self._conversation = conversation
        self._shape = conversation.shape
        # With a place to spare at the end, which is also the one before the first.
        self._chosen = bytearray(f"{self._shape} ", "ascii").translate(_AT_FIRST)
        self._has_rounds = "t" in self._shape
        self._late = _late_results(conversation) if self._has_rounds else {}
        self._excerpts: dict[int, Excerpt] = {}
        system = conversation.indexes("s")
        mid_list = _BEFORE_A_REPLY.finditer(self._shape) if len(system) > conversation.head else ()
        self._before_replies = [found.start() for found in mid_list]
        self._why: defaultdict[str, list[int]] = defaultdict(list, system=system)
        self.tokens = conversation.overhead + conversation.size(system)
        self._require()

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

        Those that it adds and that have one of `cuts` are kept in that form, if they can be edited.
        """
        conversation = self._conversation
        added = self._mark(indexes)
        added += self._bridges(added)
        shortened = {cut.index: cut for cut in cuts if cut.index in added and conversation.messages[cut.index].editable}
        saved = sum(conversation.tokens[index] - cut.tokens for index, cut in shortened.items())
        size = conversation.size(added) - saved
        allowed = self.room if within is None else min(within, self.room)
        if added and size > allowed:
            for index in added:
                self._chosen[index] = _DROPPED
            return False
        self.tokens += size
        self._why[why] += added
        self._excerpts |= shortened
        return True

    def add_newest(self, why: str, within: int, at_least: int = 0) -> int:
        """Keeps whole turns from the newest back, and returns where they start.

        They take at most `within` more tokens, unless `at_least` turns take more.
        """
        end = len(self._conversation)
        starts = self._turns_that_fit(within, at_least)
        # The oldest of them may have to go, for the sake of what the first turn that stays needs.
        while starts:
            allowed = None if len(starts) <= at_least else within
            if self.add(range(starts[-1], end), why, allowed):
                return starts[-1]
            starts.pop()
        return end

    def plan(self, reason: str, notes: Sequence[Note] = (), scores: Scores | tuple[()] = ()) -> Plan:
        tokens = self.tokens + sum(note.tokens for note in notes)
        why = {name: indexes for name, indexes in self._why.items() if indexes}
        return Plan(tuple(self.kept), tokens, reason, tuple(notes), tuple(self._excerpts.values()), why, scores)

    def _turns_that_fit(self, within: int, at_least: int) -> list[int]:
        """Where they start, from the newest back, judged by their own size alone."""
        chosen = self._chosen
        sizes = self._conversation.tokens
        room = self.room
        starts: list[int] = []
        stop = len(self._conversation)
        size = 0
        for start in self._conversation.newest_starts():
            size += sum([sizes[index] for index in range(start, stop) if not chosen[index]])
            allowed = room if len(starts) < at_least else min(within, room)
            if size and size > allowed:
                break
            starts.append(start)
            stop = start
        return starts

    def _require(self) -> None:
        shape = self._shape
        question = self._conversation.question
        reply = max(shape.rfind("a"), shape.rfind("c"))
        last = len(shape.rstrip("s")) - 1
        pins = self._pins()
        lasts = [index for index, message in enumerate(self._conversation.messages) if message.lasting]

        newest = self._mark(index for index in (question, reply, last) if index >= 0)
        pinned = self._mark(pins)
        lasting = self._mark(lasts)
        bridges = self._bridges(newest + pinned + lasting)
        self._why.update(newest=newest, pinned=pinned, lasting=lasting, structure=bridges)
        self.tokens += self._conversation.size(newest + pinned + lasting + bridges)

        if self.tokens > self._context.ceiling:
            whole = {*pins, *lasts} if self._context.may_cut_question else {*pins, *lasts, question}
            self._shorten([index for index in bridges + lasting + newest if index not in whole])
        if self.tokens > self._context.ceiling:
            raise self._overflow(bool(lasts))
        self.add(range(reply + 1, len(shape)), "newest")

    def _pins(self) -> list[int]:
        pin = self._context.policy.pin
        messages = self._conversation.messages
        head = self._conversation.head
        pins = list(range(head, min(head + pin.first, len(messages))))
        for pattern in pin.patterns:
            pins += [index for index, message in enumerate(messages) if pattern.search(message.text)]
        return pins

    def _shorten(self, indexes: list[int]) -> None:
        """Cuts the largest of `indexes` to an equal size, until the selection fits."""
        sizes = self._conversation.tokens
        indexes = [index for index in indexes if self._conversation.messages[index].editable]
        fixed = self.tokens - self._conversation.size(indexes)
        spare = self._context.ceiling - fixed
        if self._context.room - fixed > _SMALLEST_EXCERPT:
            # What has to be cut in any case is cut to leave room for the answer, and for another tokenizer.
            spare = min(spare, self._context.room - fixed)
        # What calls and reasoning take cannot be cut, so those messages go first and the rest share what is left.
        indexes.sort(key=lambda index: (self._shape[index] != "c", sizes[index]))
        for place, index in enumerate(indexes):
            share = max(spare // (len(indexes) - place), 0)
            size = sizes[index]
            if size > max(share, _SMALLEST_EXCERPT):
                cut = self._context.features.excerpt(index, share)
                if cut.tokens < size:
                    self._excerpts[index] = cut
                    self.tokens -= size - cut.tokens
                    size = cut.tokens
            spare -= size

    def _overflow(self, has_lasting: bool) -> ContextOverflow:
        tools = "tools, loaded tools, cited documents" if has_lasting else "tools"
        return ContextOverflow(
            f"This request's maximum context length is {self._context.ceiling} tokens. However, its system "
            f"messages, {tools}, pinned messages and newest messages take {self.tokens} tokens with the history "
            "left out. Shorten them, ask for fewer output tokens, or raise the budget.",
            "messages",
        )

    def _mark(self, indexes: Iterable[int]) -> list[int]:
        """Keeps `indexes` and the rest of their tool rounds, and returns those that were not yet kept."""
        added = self._choose(indexes)
        wanted = added if self._has_rounds else []
        while wanted:
            in_rounds = self._choose([index for each in wanted for index in self._conversation.block(each)])
            tied = [index for each in wanted + in_rounds for index in self._late.get(each, ())] if self._late else []
            wanted = self._choose(tied)
            added = added + in_rounds + wanted
        return added

    def _choose(self, indexes: Iterable[int]) -> list[int]:
        chosen = self._chosen
        added = []
        for index in indexes:
            if not chosen[index]:
                chosen[index] = _CHOSEN
                added.append(index)
        return added

    def _bridges(self, added: list[int]) -> list[int]:
        """Keeps the messages that make each gap beside `added` one that a provider accepts."""
        chosen = self._chosen
        bridges = []
        pending = [index for index in added if not chosen[index - 1] == chosen[index + 1] == _CHOSEN]
        while pending:
            index = pending.pop()
            previous = chosen.rfind(_CHOSEN, 0, index)
            following = chosen.find(_CHOSEN, index + 1)
            for before, after in ((previous, index), (index, following)):
                bridge = self._bridge(before, after) if after > before + 1 else None
                if bridge is not None:
                    fresh = self._mark([bridge])
                    bridges += fresh
                    pending += fresh
        return bridges

    def _bridge(self, before: int, after: int) -> int | None:
        """A message that the gap between two kept ones needs, if it needs one. `before` is -1 at the start."""
        shape = self._shape
        first_dropped = self._chosen.find(_DROPPED, before + 1, after)
        if first_dropped < 0:
            return None
        bridge = self._system_bridge(before, after) if self._before_replies else None
        if bridge is not None:
            return bridge
        speaker = shape[before] if before >= 0 else ""
        if shape[after] in _MAY_FOLLOW[speaker]:
            return None
        if speaker + shape[after] == "tu" and "tu" in shape:
            return None  # The client does the same, so its provider takes it.
        found = shape.find("a", before + 1, after) if shape[after] == "u" else shape.rfind("u", before + 1, after)
        return first_dropped if found < 0 or speaker == "c" else found

    def _system_bridge(self, before: int, after: int) -> int | None:
        """The system messages in a gap come together, so one user's turn before them and one reply after will do."""
        shape = self._shape
        start = bisect_left(self._before_replies, before)
        stop = bisect_left(self._before_replies, after)
        if start == stop:
            return None
        if before < 0 or shape[before] not in "ut":
            first = self._before_replies[start]
            question = shape.rfind("u", before + 1, first)
            return first - 1 if question < 0 else question
        if shape[after] not in "ac":
            last = self._before_replies[stop - 1]
            reply = shape.find("a", last, after)
            return shape.find("c", last, after) if reply < 0 else reply
        return None


def _late_results(conversation: Conversation) -> dict[int, list[int]]:
    """Ties a call that was left running to each of its results, and each of those to the call."""
    if not any(message.running for message in conversation.messages):
        return {}
    ties = defaultdict(list)
    for result, (caller, _) in conversation.callers.items():
        ties[caller].append(result)
        ties[result].append(caller)
    return ties
