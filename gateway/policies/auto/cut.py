"""A cut: a new plan, made of the outline, the working set and what the question recalls."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from gateway.conversation import Plan
from gateway.errors import ContextOverflow
from gateway.policies import notes
from gateway.policies.auto import tuning
from gateway.policies.auto.classify import Counts, Kind, classify, listed
from gateway.policies.auto.draft import Draft
from gateway.policies.auto.outline import PROSE, allowance, instructions, outline
from gateway.policies.auto.recall import by_fit, ranked, recall_allowance, spare_tokens, with_room_for_the_best
from gateway.policies.auto.working_set import working_set
from gateway.policies.base import Context
from gateway.policies.selection import Selection

# How often a draft that turns out too large is made again with less room.
_ATTEMPTS = 6
# Left for the frames of notes and for their ranges, which are known only at the end.
_FRAMES = notes.EXPLANATION_TOKENS + notes.NOTE_FRAME + 3 * notes.RANGE_TOKENS


class Cut:
    """`required` is what every policy keeps, and `urgent` what the model has just asked for or read again.

    With `everything`, all the words and all the calls are wanted.
    """

    def __init__(
        self, context: Context, required: Selection, urgent: Sequence[int], care: float, tag: str, everything: bool
    ) -> None:
        self._context = context
        self._required = required
        self._urgent = urgent
        self._wanted = context.state.wanted
        self._care = care
        self._tag = tag
        self._everything = everything
        self.messages = classify(context.conversation, context.policy.tools)
        self.working = working_set(context, self.messages, care)
        self.outline = outline(context, self.messages, self.working, care)

    @cached_property
    def _stubs(self) -> dict[int, int]:
        """The results that may be stubbed, and the size of each stub."""
        results = [index for index in self.working.expiry if index not in self._required]
        stubs = zip(results, notes.stubs(self._context.conversation, results), strict=True)
        return {index: stub.tokens for index, stub in stubs if stub.tokens < self.messages.sizes[index] / 2}

    @cached_property
    def folded(self) -> np.ndarray:
        folded = self.outline.folded & (not self._everything)
        folded[self._required.kept] = False
        return folded

    @cached_property
    def _stubbed(self) -> set[int]:
        return self._stubs.keys() & set(self.working.expired).difference(self._wanted)

    @cached_property
    def sizes(self) -> Counts:
        """The tokens that each message would take after a cut, if no limit binds."""
        sizes = self.messages.sizes.copy()
        for index in self._stubbed:
            sizes[index] = self._stubs[index]
        labelled = listed(self.folded & self.outline.labelled)
        sizes[self.folded & ~self.outline.quoted] = 0
        sizes[labelled] = [label.tokens for label in notes.labels(self._context.conversation, labelled)]
        sizes[list(self._wanted)] = self.messages.sizes[list(self._wanted)]
        return sizes

    @cached_property
    def recall_tokens(self) -> int:
        outlined = int(self.sizes[~self.messages.among(Kind.SYSTEM, Kind.PASTE)].sum())
        shared = allowance(self._context, self.outline.lists_every_turn)
        return recall_allowance(self._context, shared - outlined, self._care)

    def plan(self, reason: str, held: Plan | None = None, start: int = 0) -> Plan:
        """What `held` forwarded before the message `start` stays as it is, if the limit allows."""
        context = self._context
        needed = context.conversation.overhead + self.sizes.sum() + _FRAMES
        recall = self.recall_tokens if self.has_question and self.folded.any() else 0
        room = context.limit - self._required.tokens
        least_headroom = tuning.LEAST_HEADROOM * room if held else 0
        if needed + max(recall, least_headroom) <= context.limit:
            plan = self._in_full(reason, held, start)
            if plan and plan.tokens <= context.limit:
                return plan
        explains = room >= tuning.ROOM_TO_EXPLAIN
        limit = context.limit - (_FRAMES if explains else notes.NOTE_FRAME + notes.RANGE_TOKENS)
        if held:
            limit -= int(max(tuning.HEADROOM * room - recall, least_headroom))
        for _ in range(_ATTEMPTS):
            if limit < self._required.tokens:
                break
            plan = self._within(limit).plan(reason, self._tag, explains)
            if plan.tokens <= context.limit:
                return plan
            # Ranges and frames grow with what is chosen, so the room for that shrinks in proportion.
            excess = plan.tokens - context.limit + notes.RANGE_TOKENS
            chosen_share = (limit - self._required.tokens) / (plan.tokens - self._required.tokens)
            limit -= int(excess * min(1, 1.1 * chosen_share))
        return self._bare(reason)

    def _in_full(self, reason: str, held: Plan | None, start: int) -> Plan | None:
        """None if it does not fit."""
        context = self._context
        stubs = {index: self._stubs[index] for index in self._stubbed}
        if held:
            stubs |= {index: tokens for index, tokens in held.stubs.items() if index not in self._wanted}
        draft = Draft(context, stubs, context.limit - _FRAMES)
        if held and start and not draft.hold(held, start):
            return None
        folded = self.folded.copy()
        # A turn that began in what is held cannot be folded, since its note would go there.
        if start:
            folded[: next((task for task in self.messages.tasks if task >= start), len(folded))] = False
        in_place = ~folded
        in_place[:start] = False
        if not draft.place(listed(in_place), "in use"):
            return None
        draft.show([index for index in self._wanted if index >= start], "asked for")
        if start:
            for index in filter(draft.hidden().__getitem__, self._wanted):
                draft.bring_back(index)
        draft.quote(listed(folded & self.outline.quoted))
        draft.label(listed(folded & self.outline.labelled))
        self._recall(draft, self.recall_tokens, in_place=not start)
        return draft.plan(reason, self._tag)

    def _within(self, limit: int) -> Draft:
        """Under a tight limit. What comes first here is the last to go."""
        context = self._context
        messages = self.messages
        draft = Draft(context, self._stubs, limit)
        typed = messages.indexes(Kind.TYPED)[::-1]
        rounds = self._newest_first(messages.among(Kind.CALL))
        results = sorted(self._stubs, key=lambda index: (self.working.expiry[index], index), reverse=True)
        in_use = [index for index in results if self.working.expiry[index] >= messages.now]
        is_working = not self.has_question

        # What governs the work.
        draft.show(self._urgent, "asked for")
        for index in list(filter(draft.hidden().__getitem__, self._urgent))[:1]:
            draft.show_passages(index, context.asks[-1].words if context.asks else "")
        earlier_wants = [index for index in reversed(self._wanted) if index not in self._urgent]
        draft.show(earlier_wants, "asked for", draft.room // 3)
        draft.show(self._task(), "task", draft.room * 3 // 4)
        draft.show(messages.indexes(Kind.LASTING_RESULT)[::-1], "governs the work", draft.room // 2)
        lists_every_turn = self.outline.lists_every_turn and messages.sizes[typed].sum() <= draft.room // 2
        if lists_every_turn:
            draft.quote(typed)
        else:
            draft.quote(instructions(context, messages, int(tuning.STANDING_SHARE * draft.room)))
        # The newest turns, and what the question recalls.
        self._place(draft, self._recent_turns(), "recent", draft.room // (2 if lists_every_turn else 20))
        if self._everything:
            self._place(draft, rounds, "in use", draft.room)
            draft.quote(self._spread(messages.indexes(*PROSE)))
        self._recall(draft, min(self.recall_tokens, draft.room * 2 // 3) if lists_every_turn else draft.room, True)
        # The work in hand.
        for_labels = min(draft.room // 8, 20 * len(messages.kinds)) if lists_every_turn else 0
        self._place(draft, rounds, "in use", draft.room // (2 if is_working else 3))
        draft.show(in_use, "in use", draft.room - for_labels)
        draft.show(
            [*by_fit(context, messages.indexes(Kind.PASTE)), *self.outline.in_hand], "in use", draft.room - for_labels
        )
        draft.show(earlier_wants, "asked for", draft.room - for_labels)
        # Whatever else would have stayed, and a line for the rest.
        self._place(draft, rounds, "in use", draft.room - for_labels)
        unabridged = listed((self.sizes == messages.sizes) | self._is_short)[::-1]
        draft.show([index for index in unabridged if index not in self._stubs], "in use", draft.room - for_labels)
        draft.show(filter(self._stubs.__contains__, unabridged), "in use", draft.room - for_labels)
        if lists_every_turn:
            draft.label(list(range(len(messages.kinds)))[::-1])
        return draft

    def _bare(self, reason: str) -> Plan:
        """What every policy keeps, and the ranges of the rest. Even those give way before the newest messages do."""
        context = self._context
        for explains in (True, False):
            plan = Draft(context, {}, context.ceiling).plan(reason, self._tag, explains)
            if plan.tokens <= context.ceiling:
                return plan
            if plan.excerpts:
                # The newest messages are being shortened in any case, so they can make room for the note.
                lower = replace(context, ceiling=context.ceiling - sum(note.tokens for note in plan.notes))
                try:
                    plan = Draft(lower, {}, lower.ceiling).plan(reason, self._tag, explains)
                except ContextOverflow:
                    continue
                if plan.tokens <= context.ceiling:
                    return plan
        return self._required.plan(reason)

    @property
    def has_question(self) -> bool:
        """A task has just begun, and the one before it has ended."""
        tasks = self.messages.tasks
        return bool(tasks) and not self._context.conversation.shape[tasks[-1] :].strip("us")

    @property
    def _is_short(self) -> bool:
        """Only the limit calls for this cut, so as much stays as can."""
        return self._context.conversation.total - self._required.tokens < self._context.policy.min_history

    def _recall(self, draft: Draft, within: int, in_place: bool) -> None:
        context = self._context
        hidden = draft.hidden()
        if not self.has_question:
            # In the middle of a task, what was said may still be needed. Its tools' results can be had again.
            hidden &= self.messages.among(*PROSE)
        if within > 0 and hidden.any():
            spare = spare_tokens(context, draft.tokens, self.outline.lists_every_turn)
            groups = ranked(context, hidden, within, self._care, spare)
            within = min(within, context.policy.recall_tokens or within)
            draft.recall(groups, with_room_for_the_best(context, groups, within), in_place)

    def _task(self) -> list[int]:
        """The message that began it, and then what has been said to the agent since, newest first."""
        users = self._context.conversation.indexes("u")
        task = self.messages.tasks[-1:]
        return [*task, *(index for index in reversed(users) if index > max(task, default=-1))]

    def _recent_turns(self) -> list[range]:
        """Newest first. In an agent's run each round is a turn, and its results are brought back apart from this."""
        starts = [start for start in self._context.conversation.starts if start >= self.outline.recent]
        turns = [range(start, stop) for start, stop in pairwise([*starts, len(self.messages.kinds)])]
        return turns[::-1][: None if self.has_question else tuning.RECENT_TURNS + 1]

    def _newest_first(self, calls: np.ndarray) -> list[range]:
        return [self._context.conversation.block(index) for index in reversed(listed(calls))]

    @staticmethod
    def _place(draft: Draft, turns: list[range], why: str, within: int) -> None:
        """From the first on, for as long as they fit."""
        floor = draft.room - within
        for turn in turns:
            if not draft.place(turn, why, draft.room - floor):
                break

    def _spread(self, indexes: list[int]) -> list[int]:
        """In an order that covers the whole conversation wherever it is broken off, short messages sooner."""
        golden_ratio = 0.618033988749895
        return sorted(indexes, key=lambda index: (index * golden_ratio % 1 + 0.1) * self.messages.sizes[index])
