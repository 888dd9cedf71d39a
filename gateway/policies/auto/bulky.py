"""Long answers, pasted texts, tool results and attachments. Ranking by the token never reaches these."""

import re

import numpy as np
from numpy.typing import NDArray

from gateway.policies.auto.outline import Outline
from gateway.policies.auto.want import Want
from gateway.policies.base import Context
from gateway.search.cues import Cue
from gateway.search.entities import identifiers
from gateway.search.ranker import LONG_MESSAGE, Relevance, Scores

# A user who writes this many tokens has pasted them.
_PASTE = 2 * LONG_MESSAGE
# A message's fit is its coverage and its match, each as a share of the best message's: at most 2.
# The least that will do for a paste or an attachment, for what is asked for again, and for anything else.
_FIT_GIVEN, _FIT_RECALLED, _FIT_UNASKED = 0.95, 1.4, 1.8
# Where nothing matches better than this, the best of a bad lot does not set the standard.
_FAIR_COVERAGE, _FAIR_MATCH = 0.25, 5.0
# A summary of one subject needs many of the answers on it.
_SURVEYED = 8
# So many messages are read for an identifier that the question names.
_SEARCHED = 8
_MOST_ATTACHMENTS = 3
# For how many turns a paste is still being worked on.
_AT_HAND = 6
_NAME_WORD = re.compile(r"[^\W_]{4,}")


class Bulky:
    """`cues` are the question's. It `asks` if it may need old history, and is not just conversation."""

    def __init__(self, context: Context, outline: Outline, cues: int, asks: bool) -> None:
        self._context, self._features, self._outline = context, context.features, outline
        self._cues, self._asks, self._stop = cues, asks, len(outline.own)
        own = np.max([_fit(relevance, self._stop) for relevance in context.features.relevances], axis=0)
        # An answer need not repeat the words of what it answers.
        self._fit: Scores = own.copy()
        np.maximum(own[1:], 0.95 * own[:-1] * ~outline.own[1:], out=self._fit[1:])

    def texts(self, room: int) -> list[Want]:
        wants, most = [], self._context.policy.recall_tokens
        room = min(2 * most, room * 2 // 3)
        for index in dict.fromkeys([*self._naming(), *self._pasted(), *self._answers(), *self._at_hand()]):
            size = self._context.conversation.tokens[index]
            if size > room and room < LONG_MESSAGE:
                break
            cut = None if size <= room else self._features.excerpt(index, min(room, most // 2))
            wants.append(Want(index, cut=cut))
            room -= cut.tokens if cut else size
        return wants

    def _long(self, tokens: int) -> NDArray[np.bool_]:
        long: NDArray[np.bool_] = self._features.sizes[: self._stop] > tokens
        return long

    def _naming(self) -> list[int]:
        """An identifier is split into common words for the index, so it is looked for as it is spelt."""
        names, messages = (
            identifiers(self._features.questions[0].words)[:_SEARCHED],
            self._context.conversation.messages,
        )
        coverage = self._features.relevance.coverage[: self._stop]
        likely = _best(coverage, self._long(LONG_MESSAGE), _SEARCHED) if names else []
        return [index for index in likely if any(name in messages[index].text for name in names)][:2]

    def _pasted(self) -> list[int]:
        pastes = self._outline.own & self._long(_PASTE)
        if self._cues & Cue.DOCUMENT and self._asks:
            # "What I pasted" may match nothing at all, and then means the newest or the largest.
            largest = _best(self._features.sizes[: self._stop], pastes, 1)
            return [*_best(self._fit, pastes, 1), *np.flatnonzero(pastes)[-1:].tolist(), *largest]
        return _best(self._fit, pastes & (self._fit >= (_FIT_GIVEN if self._asks else _FIT_RECALLED)), 2)

    def _at_hand(self) -> list[int]:
        """Work on a paste goes on for turns that do not name it: one that is new, or was named just before."""
        pastes, messages = (
            np.flatnonzero(self._outline.own & self._long(_PASTE)).tolist(),
            self._context.conversation.messages,
        )
        lately = [index for index in self._outline.spoken[-_AT_HAND:-1] if index not in pastes] if pastes else []
        names = [name for index in lately for name in identifiers(messages[index].content) if name[0].isalpha()]
        named = [i for i in pastes[-_SEARCHED:] if any(name in messages[i].content for name in names)]
        return [*named[-1:], *(index for index in pastes[-1:] if index >= self._stop - 2 * _AT_HAND)]

    def _answers(self) -> list[int]:
        long = self._long(LONG_MESSAGE)
        if self._cues & (Cue.OVERVIEW | Cue.SWEEPING) and self._cues & Cue.CONVERSATION:
            return _best(self._fit, long & (self._fit >= _FIT_GIVEN), _SURVEYED)
        if self._cues & Cue.RECALLING or (self._outline.is_agent and self._asks):
            return _best(self._fit, long & (self._fit >= _FIT_RECALLED), 1 + len(self._features.questions))
        return _best(self._fit, long & (self._fit >= _FIT_UNASKED), len(self._features.questions))

    def attachments(self) -> list[Want]:
        """Images, audio and files: those that are named, that fit the question, or of the kind it speaks of."""
        messages, words = self._context.conversation.messages, self._features.questions[0].words.lower()
        holders = [index for index, message in enumerate(messages[: self._stop]) if message.attachments]
        # What an attachment shows is often said only in the reply to it.
        fit = {index: self._fit[index : index + 2].max() for index in holders}
        named = [i for i in holders if any(_is_named(own.name, words) for own in messages[i].attachments)]
        files = [index for index in holders if any(own.kind == "file" for own in messages[index].attachments)]
        meant = holders if self._cues & Cue.MEDIA else (files or holders) if self._cues & Cue.DOCUMENT else []
        least = _FIT_GIVEN if self._asks else _FIT_RECALLED
        fitting = [index for index in holders if fit[index] >= least]
        best = sorted({*meant, *fitting}, key=lambda index: (-fit[index], -index))[:_MOST_ATTACHMENTS]
        return list(map(Want, [*named[-_MOST_ATTACHMENTS:], *best, *meant[-1:]]))


def _fit(relevance: Relevance, stop: int) -> Scores:
    coverage, match = relevance.coverage[:stop], relevance.match[:stop]
    fit: Scores = coverage / max(coverage.max(), _FAIR_COVERAGE) + match.clip(0) / max(match.max(), _FAIR_MATCH)
    return fit


def _is_named(name: str, words: str) -> bool:
    """People say "the forecast" for q3-forecast.pdf."""
    stem = name.lower().rpartition(".")[0] or name.lower()
    return bool(name) and (name.lower() in words or any(word in words for word in _NAME_WORD.findall(stem)))


def _best(scores: NDArray[np.number], among: NDArray[np.bool_], count: int) -> list[int]:
    candidates = np.flatnonzero(among)
    best: list[int] = candidates[np.argsort(scores[candidates], kind="stable")[::-1][:count]].tolist()
    return best
