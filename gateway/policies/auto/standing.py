"""What the user said that outlasts its turn: standing instructions, and corrections to what is recalled."""

import re

import numpy as np
from numpy.typing import NDArray

from gateway.policies.auto.outline import Outline
from gateway.policies.auto.want import Want
from gateway.policies.base import Context
from gateway.search.cues import Cue
from gateway.search.ranker import SHORT_STATEMENT

_STANDING_TOKENS = 1000
# A longer message gives only the sentences that instruct. The opening one often sets the terms for all that follows.
_WHOLE_INSTRUCTION, _WHOLE_OPENING = 150, 300
# No list of phrases knows every instruction in every language, but most are this brief, and so cheap to keep.
_REMARK, _REMARKS_TOKENS = 24, 200
# A user who writes at most this share of a conversation is talking to an assistant, not to an equal.
_TO_AN_ASSISTANT = 0.4
# Cosines of two messages that are on one subject: without and with a rare word in common.
_SAME_SUBJECT, _RELATED = 0.7, 0.3
# A brief statement has few words to be alike by.
_RELATED_IF_BRIEF = 0.15
# The most instructions that are checked for having been changed.
_CHANGEABLE = 50
# How many of the later statements that are nearest to a fact are checked for changing it.
_NEAREST = 6
# A correction may be corrected in turn, in words that the fact never had.
_CHAIN = 3
# A name inside a sentence, or a code or an amount. A year is shared by too much.
_NAME = re.compile(r"(?<=[\w,] )[A-ZÀ-ÞА-Я]\w{2,}|(?<!\d)(?!(?:19|20)\d\d\b)\d{3,}")
# A name that more statements than this have says little.
_RARE_NAME = 3
# The most tokens in an update that does not call itself one. A longer one names its subject, and is found by that.
_UPDATE = 32


class Standing:
    def __init__(self, context: Context, outline: Outline) -> None:
        self._conversation, self._features, self._outline = context.conversation, context.features, outline
        self._cues = context.features.cues[: len(outline.own)]
        self._sizes = context.features.sizes[: len(outline.own)]
        self._statements = outline.own & (self._cues & Cue.QUESTION == 0)

    def instructions(self) -> list[Want]:
        """Instructions and constraints with their changes: the sure, short and new ones first."""
        sure, likely = self._distinct(self._cued(Cue.STANDING)), self._distinct(self._cued(Cue.MANNER))
        short = [index for index in (*sure, *likely) if self._sizes[index] <= SHORT_STATEMENT]
        changes = [index for index, _ in self._changes(short[:_CHANGEABLE])]
        wants, room = [], _STANDING_TOKENS
        for index in dict.fromkeys([*short, *changes, *sure, *likely]):
            cut = self._features.instructions(index) if self._sizes[index] > _WHOLE_INSTRUCTION else None
            if (size := cut.tokens if cut else self._conversation.tokens[index]) <= room and (not cut or cut.spans):
                room -= size
                wants.append(Want(index, "standing instruction", cut))
        return wants

    def remarks(self) -> list[Want]:
        """What may be an instruction without saying so: brief statements, rules, and the opening message."""
        sizes = self._conversation.tokens
        brief = self._distinct(self._statements & (self._sizes <= _REMARK) & (self._cues & Cue.THANKS == 0))
        # An instruction is acknowledged and a task is carried out, so those with short replies count first.
        brief.sort(key=lambda index: sizes[index] + sizes[index + 1] / 4)
        opening = [index for index in self._outline.spoken[:1] if index < len(self._sizes)]
        opening = [index for index in opening if sizes[index] <= _WHOLE_OPENING]
        kept = (*brief[:1], *self._cheap(self._rules()), *opening, *self._cheap(brief)[1:])
        return [Want(index, "standing instruction") for index in kept]

    def _rules(self) -> list[int]:
        if self._sizes[self._outline.own].sum() > _TO_AN_ASSISTANT * self._sizes.sum():
            return []
        rules = self._distinct(self._cued(Cue.RULE) & (self._sizes <= SHORT_STATEMENT))
        return sorted(rules, key=lambda index: self._cues[index] & Cue.QUESTION)

    def _cheap(self, indexes: list[int]) -> list[int]:
        return indexes[: np.cumsum(self._sizes[indexes]).searchsorted(_REMARKS_TOKENS, "right")]

    def corrections(self, facts: list[int], best: list[int]) -> list[tuple[int, int]]:
        """Messages that put one of `facts` right, each with that fact. The `best` are followed further."""
        pairs, seen = self._changes(facts), set(best)
        # People seldom say that they are correcting themselves, but they are brief about it.
        brief = np.flatnonzero(self._statements & (self._sizes <= _UPDATE))
        for _ in range(_CHAIN):
            if not (best and len(brief)):
                break
            pairs += self._updates(best, brief) + self._namesakes(best, brief.tolist())
            best = sorted({index for index, fact in pairs if fact in seen} - seen)[-_NEAREST:]
            seen.update(best)
        return pairs

    def _cued(self, cue: int) -> NDArray[np.bool_]:
        cued: NDArray[np.bool_] = self._outline.own & (self._cues & cue > 0)
        return cued

    def _distinct(self, among: NDArray[np.bool_]) -> list[int]:
        """Newest first, and of equal messages only the newest."""
        keys = self._conversation.keys
        return sorted({keys[index]: index for index in np.flatnonzero(among).tolist()}.values(), reverse=True)

    def _changes(self, facts: list[int]) -> list[tuple[int, int]]:
        """Those that say they correct something: in a fact's next turn, or on its subject."""
        first = min(facts, default=len(self._cues)) + 1
        if not (later := (first + np.flatnonzero(self._cued(Cue.CORRECTION)[first:])).tolist()):
            return []
        index, distance = self._features.index, np.array(later) - np.array(facts)[:, None]
        cosines = index.vectors[facts] @ index.vectors[later].T
        subject = (cosines >= _SAME_SUBJECT) | (index.sharing_rare_terms(facts, later) & (cosines >= _RELATED))
        pairs = np.argwhere((subject | (distance <= 2)) & (distance > 0)).tolist()
        return [(later[column], facts[row]) for row, column in pairs]

    def _updates(self, facts: list[int], later: NDArray[np.intp]) -> list[tuple[int, int]]:
        """Those of `later` that are on a fact's subject and have a rare word of it."""
        index = self._features.index
        cosines = (index.vectors[facts] @ index.vectors[later].T) * (later > np.array(facts)[:, None])
        nearest = np.argsort(-cosines.max(axis=0))[: _NEAREST * len(facts)]
        near = later[nearest].tolist()
        related = (cosines[:, nearest] >= _RELATED_IF_BRIEF) & index.sharing_rare_terms(facts, near)
        return [(near[column], facts[row]) for row, column in np.argwhere(related).tolist()]

    def _namesakes(self, facts: list[int], later: list[int]) -> list[tuple[int, int]]:
        """Those of `later` that repeat a name or a figure of a fact, which the index holds only in pieces."""
        messages, pairs = self._conversation.messages, []
        for fact in facts:
            names = _NAME.findall(messages[fact].content) if self._sizes[fact] <= SHORT_STATEMENT else []
            for name in names:
                holders = [index for index in later if index > fact and name in messages[index].content]
                pairs += [(index, fact) for index in holders if len(holders) <= _RARE_NAME]
        return pairs
