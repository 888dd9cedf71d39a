"""Which earlier messages a question needs, most needed first."""

from functools import cached_property

import numpy as np

from gateway.policies.auto.bulky import Bulky
from gateway.policies.auto.outline import Outline
from gateway.policies.auto.standing import Standing
from gateway.policies.auto.want import Want
from gateway.policies.base import Context
from gateway.search.cues import Cue
from gateway.search.features import Question
from gateway.search.question import asking_share, asks_for_compaction, is_about_everything, only_thanks
from gateway.search.ranker import Scores

# A message is recalled while its chance of being needed, for each of its tokens, is above this.
WORTH = 7e-6
# In a prefix that is being held, a recalled token is paid for again on later turns, so it must be worth more.
HELD_WORTH = 1e-5
# How likely a message is to need old history at all: an agent's task, a statement, and one that points back.
TASK_NEED = 0.005
IDLE_NEED = 0.02
POINTING_NEED = 0.1
# A question with several parts may recall this much more.
SEVERAL = 1.25
# What an agent recalled for a task that does not point back is let go once this many messages have followed it.
_TASK_FRESH = 12
# So many of the best messages are checked for a correction, and so many of those for one that does not say so.
_FACTS_CHECKED, _FACTS_TRACED = 10, 2
_BRIEF_PREFERENCE = 40
_GOLDEN = 0.618033988749895


class Needs:
    """Of the newest request, whatever has been forwarded before it. `room` is the most that can be recalled."""

    def __init__(self, context: Context, room: int) -> None:
        self._context, self._conversation, self._features, self._room = (
            context,
            context.conversation,
            context.features,
            room,
        )
        self.outline = Outline(context.conversation, context.features)
        self.standing = Standing(context, self.outline)
        self._stop = context.conversation.question
        self._asked = self._conversation.head < self._stop == self.outline.task
        self.scores: Scores | tuple[()] = ()

    @cached_property
    def _cues(self) -> int:
        return self._features.questions[0].cues | self._features.questions[-1].cues

    @cached_property
    def everything(self) -> bool:
        """The question is about the conversation as a whole."""
        if not (self._asked and self._features.cues[self._stop] & (Cue.OVERVIEW | Cue.CONVERSATION)):
            return False
        question, text = self._features.questions[0], self._conversation.messages[self._stop].content
        return is_about_everything(question.words, question.cues) or asks_for_compaction(text)

    @cached_property
    def need(self) -> float:
        """How likely the newest user message is to need anything older than the last few turns."""
        if not self._asked:
            return 0.0
        newest, keys = self._features.questions[0], self._conversation.keys
        if only_thanks(newest.words, newest.cues):
            return 0.0
        if self.outline.is_agent and not self._cues & (Cue.QUESTION | Cue.RECALLING):
            # A harness nudges its agent with the same words each time.
            fresh = len(keys) - self._stop <= _TASK_FRESH and keys.index(keys[self._stop]) == self._stop
            return TASK_NEED * fresh
        need = max(map(_need, self._features.questions))
        return (
            min(need, POINTING_NEED) if newest.cues & Cue.THANKS and newest.leans_back and not _asks(newest) else need
        )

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
        ranked, bulky = self._ranked(), Bulky(self._context, self.outline, self._cues, self.need >= POINTING_NEED)
        return [*self.repeated, *bulky.attachments(), *ranked[:3], *bulky.texts(self._room), *ranked[3:]]

    def _ranked(self) -> list[Want]:
        """By the chance of being needed, for each token."""
        index, odds = self._features.index, self._features.relevance.odds[: self._stop]
        found, sizes = index.cues[: self._stop], index.sizes[: self._stop]
        # A preference bears on a request that never points back at it.
        stated = found & (Cue.PREFERENCE | Cue.QUESTION | Cue.USER) == Cue.PREFERENCE | Cue.USER
        worth = np.where(stated & (sizes < _BRIEF_PREFERENCE), 1, self.need) / (1 + np.exp(-odds)) / sizes
        facts = np.argsort(-odds)[:_FACTS_CHECKED].tolist()
        for correction, fact in self.standing.corrections(facts, facts[:_FACTS_TRACED]):
            worth[correction] = max(worth[correction], worth[fact] * 1.01)
        limit = self._context.policy.recall_tokens * (SEVERAL if self._cues & Cue.SEVERAL else 1)
        order = np.argsort(-worth)
        order = order[
            (np.cumsum(sizes[order]) <= min(limit, 2 * self._room))
            & (worth[order] >= (WORTH if self._context.ledger.cold else HELD_WORTH))
        ]
        return list(map(Want, order.tolist()))

    def _widest_cover(self) -> list[Want]:
        """Every message, in an order that spreads any number of them over the conversation: short ones sooner."""
        spread = np.arange(len(self._conversation)) * _GOLDEN % 1
        cost = np.array(self._conversation.tokens) * np.where(self._features.cues & Cue.USER, 0.3, 1)
        return list(map(Want, np.argsort((spread + 0.1) * cost).tolist()))


def _asks(question: Question) -> bool:
    return bool(question.cues & (Cue.QUESTION | Cue.REQUEST))


def _need(question: Question) -> float:
    least = POINTING_NEED if question.cues & (Cue.RECALLING | Cue.DOCUMENT) else IDLE_NEED
    return max(asking_share(question.words) ** 3, least)
