"""Cutting one long text to the passages that matter."""

import re
from collections.abc import Sequence

import numpy as np

from gateway.conversation import Span
from gateway.search.analysis import Analyser
from gateway.search.index import Analysis, Index
from gateway.search.ranker import relevance
from gateway.search.tokens import MOST_READ, count

GAP = "[…]"
NOTICE = f"[Shortened to fit; {GAP} marks what was left out.]"
_GAP_TOKENS = 4
_LONGEST = 600
# Where a text is cut, by preference: at a paragraph, a line, a sentence, a word, anywhere.
_BREAKS = (r"\n\n", r"\n", r"(?:[.!?] |[。！？])", " ", "")


def _split(text: str, longest: int) -> list[Span]:
    choices = [rf".{{1,{longest}}}\Z", *(rf".{{{longest // 3},{longest}}}{stop}" for stop in _BREAKS)]
    pattern = re.compile("|".join(choices), re.DOTALL)
    # Of a text too long to be read in time, only its start and its end.
    half = MOST_READ // 2
    ends = [(0, half), (len(text) - half, len(text))]
    parts = ends if len(text) > MOST_READ else [(0, len(text))]
    return [found.span() for start, stop in parts for found in pattern.finditer(text, start, stop)]


def spell(text: str, spans: Sequence[Span]) -> str:
    pieces = [NOTICE]
    position = 0
    for start, stop in spans:
        pieces += [GAP, text[start:stop]] if start > position else [text[start:stop]]
        position = stop
    return "\n".join([*pieces, GAP] if position < len(text) else pieces)


def best_passages(analyser: Analyser, text: str, questions: Sequence[Analysis], tokens: int) -> tuple[Span, ...]:
    """Passages that `spell` writes in at most `tokens`, or none."""
    spans = _split(text, max(30, min(_LONGEST, tokens // 30 * 30)))
    if not spans:
        return ()
    passages = analyser.describe([text[start:stop] for start, stop in spans])
    index = Index(analyser.lexicon, passages)
    scores = np.max([relevance(index, index.match(question)).match for question in questions], axis=0)
    # A text says what it is at its start, and a log or a request comes to its point at its end.
    ends = [0, -1]
    third_best = np.sort(scores)[-min(3, len(scores))]
    scores[ends] += third_best - scores[ends].clip(max=0)
    room = tokens - count(spell(text, ()))
    chosen = []
    for place in np.argsort(-scores, kind="stable").tolist():
        size = passages[place].size + _GAP_TOKENS
        if size <= room:
            room -= size
            chosen.append(place)
    return merged_spans([spans[place] for place in chosen])


def merged_spans(spans: Sequence[Span]) -> tuple[Span, ...]:
    """In order, with those that touch made one."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return tuple(joined)
