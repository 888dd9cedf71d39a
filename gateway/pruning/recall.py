"""Which earlier messages a question needs, most needed first."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Excerpt
from gateway.pruning.job import Job
from gateway.pruning.outline import Outline
from gateway.text.cues import Cue
from gateway.text.features import Question
from gateway.text.question import asking_share, sentences_with
from gateway.text.relevance import LONG_MESSAGE, SHORT_STATEMENT, Scores

# A message is recalled while its chance of being needed, for each of its tokens, is above this.
WORTH = 5e-6
# In a prefix that is being held, a recalled token is paid for again on later turns, so it must be worth more.
HELD_WORTH = 1e-5
# How likely a message is to need old history at all: if it asks nothing, and at least if it points back.
IDLE_NEED = 0.01
POINTING_NEED = 0.1
# A question with several parts may recall this much more.
SEVERAL = 1.25
# What an agent's task recalled is let go once this many messages have followed it.
_TASK_FRESH = 12
_FACTS_CHECKED = 10
# Cosines of two messages that are on one subject: without and with a rare word in common.
_SAME_SUBJECT, _RELATED = 0.7, 0.3
_MOST_ATTACHMENTS = 3
_STANDING_TOKENS = 800
_WHOLE_INSTRUCTION = 150
_BRIEF_PREFERENCE = 40
_GOLDEN = 0.618033988749895


class Want(NamedTuple):
    message: int
    why: str = "recalled"
    cut: Excerpt | None = None


class Needs:
    """Of the newest request, whatever has been forwarded before it. `room` is the most that can be recalled."""

    def __init__(self, job: Job, room: int) -> None:
        self._job, self._conversation, self._features, self._room = job, job.conversation, job.features, room
        self.outline = Outline(job.conversation, job.features)
        self._stop = job.conversation.question
        self._asked = self._conversation.head < self._stop == self.outline.task
        self.scores: Scores | tuple[()] = ()

    @cached_property
    def _cues(self) -> int:
        return self._features.questions[0].cues | self._features.questions[-1].cues

    @cached_property
    def everything(self) -> bool:
        """The question is about the conversation as a whole."""
        if not (self._asked and self._features.cues[self._stop] & Cue.OVERVIEW):
            return False
        question, both = self._features.questions[0], Cue.OVERVIEW | Cue.CONVERSATION
        if question.cues & both == both or (question.cues & Cue.OVERVIEW and question.terms <= 2):
            return True
        # An agent's request for a summary of its work is long, and asks no question.
        text = self._conversation.messages[self._stop].content
        return not question.cues & Cue.QUESTION and bool(sentences_with(both, text))

    @cached_property
    def need(self) -> float:
        """How likely the newest user message is to need anything older than the last few turns."""
        if not self._asked or len(self._conversation) - self._stop > _TASK_FRESH:
            return 0.0
        newest = self._features.questions[0]
        if newest.cues & Cue.THANKS and not newest.cues & (Cue.REQUEST | Cue.QUESTION) and newest.terms <= 8:
            return 0.0
        if self.outline.is_agent and not self._cues & (Cue.QUESTION | Cue.RECALLING):
            # A harness nudges its agent with the same words each time.
            return IDLE_NEED * (self._conversation.keys.index(self._conversation.keys[self._stop]) == self._stop)
        return max(map(_need, self._features.questions))

    @cached_property
    def repeated(self) -> list[Want]:
        return list(map(Want, self.outline.repeated()))

    @cached_property
    def wants(self) -> list[Want]:
        if self.everything:
            return self._widest_cover()
        if not self.need:
            return self.repeated
        self.scores = self._features.relevance.odds
        ranked = self._ranked()
        return [*self.repeated, *self._attached(), *ranked[:3], *self._long(), *ranked[3:]]

    def standing(self) -> list[Want]:
        """Instructions and constraints that the user gave for good, with their changes: short and new ones first."""
        messages, sizes = self._conversation.messages, self._conversation.tokens
        given = list({messages[index].key: index for index in self.outline.cued(Cue.STANDING)}.values())
        changes = [index for index, _ in self._corrections(given[-50:]) if sizes[index] <= SHORT_STATEMENT]
        wants, room = [], _STANDING_TOKENS
        for index in sorted({*given, *changes}, key=lambda index: (sizes[index] > SHORT_STATEMENT, -index)):
            cut = None
            if sizes[index] > _WHOLE_INSTRUCTION:
                cut = self._features.excerpt_of(index, sentences_with(Cue.STANDING, messages[index].content)[:5])
            if (room := room - (cut.tokens if cut else sizes[index])) < 0:
                break
            wants.append(Want(index, "standing instruction", cut))
        return wants

    def _ranked(self) -> list[Want]:
        """By the chance of being needed, for each token."""
        index, odds = self._features.index, self._features.relevance.odds[: self._stop]
        found, sizes = index.cues[: self._stop], index.sizes[: self._stop]
        # A preference bears on a request that never points back at it.
        stated = found & (Cue.PREFERENCE | Cue.QUESTION | Cue.USER) == Cue.PREFERENCE | Cue.USER
        worth = np.where(stated & (sizes < _BRIEF_PREFERENCE), 1, self.need) / (1 + np.exp(-odds)) / sizes
        for correction, fact in self._corrections(np.argsort(-odds)[:_FACTS_CHECKED].tolist()):
            worth[correction] = max(worth[correction], worth[fact] * 1.01)
        limit = self._job.policy.recall_tokens * (SEVERAL if self._cues & Cue.SEVERAL else 1)
        order = np.argsort(-worth)
        order = order[
            (np.cumsum(sizes[order]) <= min(limit, 2 * self._room))
            & (worth[order] >= (WORTH if self._job.ledger.cold else HELD_WORTH))
        ]
        return list(map(Want, order.tolist()))

    def _corrections(self, facts: list[int]) -> list[tuple[int, int]]:
        """User messages that put one of `facts` right, each with that fact: in its next turn or on its subject."""
        first = min(facts, default=len(self._conversation))
        if not (later := [index for index in self.outline.cued(Cue.CORRECTION) if index > first]):
            return []
        index, distance = self._features.index, np.array(later) - np.array(facts)[:, None]
        cosines = index.vectors[facts] @ index.vectors[later].T
        subject = (cosines >= _SAME_SUBJECT) | (index.sharing_rare_terms(facts, later) & (cosines >= _RELATED))
        pairs = np.argwhere((subject | (distance <= 2)) & (distance > 0)).tolist()
        return [(later[column], facts[row]) for row, column in pairs]

    def _long(self) -> list[Want]:
        """Ranking by the token never reaches a long answer, document or result, so the best are judged apart."""
        features, stop, picks = self._features, self._stop, []
        fit, sizes = (features.relevance.coverage + 0.1 * features.relevance.match)[:stop], features.index.sizes[:stop]
        if self._cues & Cue.DOCUMENT:
            picks += _best(fit, (features.cues[:stop] & Cue.USER > 0) & (sizes > 2 * LONG_MESSAGE), 1)
        if self._cues & Cue.RECALLING:
            picks += _best(fit, (sizes > LONG_MESSAGE) & (fit >= max(0.75 * fit.max(), 0.5)), 2)
        elif self.need >= POINTING_NEED:
            picks += _best(fit, (sizes > LONG_MESSAGE) & (fit >= max(0.9 * fit.max(), 0.6)), 1)
        wants, room = [], min(2 * self._job.policy.recall_tokens, self._room * 2 // 3)
        for index in dict.fromkeys(picks):
            size = self._conversation.tokens[index]
            cut = None if size <= room else features.excerpt(index, min(room, self._job.policy.recall_tokens // 2))
            wants.append(Want(index, cut=cut))
            room -= min(size, room // 2)
        return wants

    def _attached(self) -> list[Want]:
        """Images, audio and files, when the question speaks of one: those that match best, and the newest."""
        messages, words = self._conversation.messages, self._features.questions[0].words.lower()
        holders = [index for index, message in enumerate(messages[: self._stop]) if message.attachments]
        named = [i for i in holders if any(own.name and own.name.lower() in words for own in messages[i].attachments)]
        if not self._cues & Cue.MEDIA:
            files = [index for index in holders if any(own.kind == "file" for own in messages[index].attachments)]
            holders = files if self._cues & Cue.DOCUMENT else []
        match = self._features.relevance.match
        # What an attachment shows is often said only in the reply to it.
        best = sorted(holders, key=lambda index: -match[index : index + 2].max())[:_MOST_ATTACHMENTS]
        return list(map(Want, [*named, *best, *holders[-1:]]))

    def _widest_cover(self) -> list[Want]:
        """Every message, in an order that spreads any number of them over the conversation: short ones sooner."""
        spread = np.arange(len(self._conversation)) * _GOLDEN % 1
        cost = np.array(self._conversation.tokens) * np.where(self._features.cues & Cue.USER, 0.3, 1)
        return list(map(Want, np.argsort((spread + 0.1) * cost).tolist()))


def _need(question: Question) -> float:
    return max(asking_share(question.words) ** 3, POINTING_NEED if question.cues & Cue.RECALLING else IDLE_NEED)


def _best(scores: Scores, among: NDArray[np.bool_], count: int) -> list[int]:
    candidates = np.flatnonzero(among)
    best: list[int] = candidates[np.argsort(-scores[candidates])[:count]].tolist()
    return best
