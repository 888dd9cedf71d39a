"""Which of the messages that the model cannot see in full are wanted: by the question, or by the model itself."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Ask
from gateway.policies.auto import tuning
from gateway.policies.auto.classify import Mask, listed
from gateway.policies.base import Context
from gateway.search.cues import Cue, cues
from gateway.search.question import asking_share
from gateway.search.ranker import Relevance, Scores

# Ranking by the token never reaches a message longer than this. It comes back by its fit, or as a label.
LONG = 120
_LABEL = 20
# So many turns by rank come before the long messages.
_FIRST_TURNS = 3


def need(words: str) -> float:
    """How likely a user's message is to need old history, from 0 to 1."""
    if cues(words) & (Cue.RECALLING | Cue.SUMMARY):
        return max(asking_share(words) ** 3, 5 * tuning.STATEMENT_NEED)
    return max(asking_share(words) ** 3, tuning.STATEMENT_NEED)


def recall_allowance(context: Context, usual: int, care: float) -> int:
    if context.policy.recall_tokens:
        return context.policy.recall_tokens
    is_summary = cues(context.features.queries[0]) & Cue.SUMMARY
    return int(max(usual, tuning.LEAST_RECALL) * care * (tuning.SUMMARY_FACTOR if is_summary else 1))


def ranked(context: Context, hidden: Mask, allowance: int, care: float, held: bool) -> Iterator[list[int]]:
    """Groups of `hidden` messages, most needed first: whole turns, so that a question comes with its answer.

    A long message leads its own group. Elsewhere it is there to be labelled.
    """
    conversation = context.conversation
    relevance = context.features.relevance
    sizes = np.array(conversation.tokens)
    starts = np.array([0, *conversation.starts[1:], len(conversation)])
    turn_of = np.arange(len(starts) - 1).repeat(np.diff(starts))
    turns = _turns_by_worth(context, relevance, turn_of, hidden, sizes, allowance, care, held)
    bounds = starts.tolist()
    is_hidden = hidden.tolist()

    def members(turn: int) -> list[int]:
        return [index for index in range(bounds[turn], bounds[turn + 1]) if is_hidden[index]]

    def with_short_first(turn: int) -> list[int]:
        return sorted(members(turn), key=conversation.tokens.__getitem__)

    yield from map(with_short_first, turns[:_FIRST_TURNS])
    for index in _by_fit(context, relevance, hidden & (sizes > tuning.SHORT_REPLY), care, held):
        yield [index, *(other for other in members(turn_of[index]) if other != index)]
    yield from map(with_short_first, turns[_FIRST_TURNS:])


def _turns_by_worth(
    context: Context,
    relevance: Relevance,
    turn_of: NDArray[np.intp],
    hidden: Mask,
    sizes: NDArray[np.intp],
    allowance: int,
    care: float,
    held: bool,
) -> list[int]:
    short = hidden & (sizes <= LONG)
    chances = np.bincount(turn_of, short / (1 + np.exp(-relevance.odds)))
    costs = np.bincount(turn_of, np.where(short, sizes, _LABEL * hidden))
    worth = chances / np.maximum(costs, 1)
    least = tuning.HELD_WORTH / need(context.features.queries[0]) if held else tuning.WORTH
    order = np.argsort(-worth)
    chosen: list[int] = order[(worth[order] >= least / care) & (np.cumsum(costs[order]) <= 1.2 * allowance)].tolist()
    return chosen


def _by_fit(context: Context, relevance: Relevance, among: Mask, care: float, held: bool) -> list[int]:
    fit = _fit(relevance)
    # An answer need not repeat the words of what it answers.
    follows = np.frombuffer(context.conversation.shape.encode(), np.uint8)[1:] != ord("u")
    fit[1:] = np.maximum(fit[1:], 0.95 * fit[:-1] * follows)
    found = cues(context.features.queries[0])
    least = tuning.FIT
    if held and not found & Cue.SUMMARY:
        least = tuning.RECALLING_FIT if found & Cue.RECALLING else tuning.HELD_FIT
    candidates = listed(among & (fit >= least / care**0.25))
    return sorted(candidates, key=lambda index: (-fit[index], -index))


def _fit(relevance: Relevance) -> Scores:
    coverage = relevance.coverage / max(relevance.coverage.max(), tuning.FAIR_COVERAGE)
    fit: Scores = coverage + relevance.match.clip(0) / max(relevance.match.max(), tuning.FAIR_MATCH)
    return fit


def asked_for(context: Context, ask: Ask, whole: set[int]) -> list[int]:
    """The messages that the model means, less those that it has `whole`. Numbers that do not exist mean nothing."""
    conversation = context.conversation
    numbers = [index for span in ask.ranges for index in range(max(span.start, 0), min(span.stop, len(conversation)))]
    if ask.words:
        numbers += _found(context, ask.words, whole)
    for index in [index for index in numbers if conversation.shape[index] == "c"]:
        numbers += conversation.block(index)
    return [index for index in dict.fromkeys(numbers) if index not in whole]


def _found(context: Context, words: str, whole: set[int]) -> list[int]:
    """Those that have the words as they are spelt, then those that rank best, each with its question or its answer."""
    conversation = context.conversation
    fit = _fit(context.features.search(words))
    hidden = [index for index in np.argsort(-fit).tolist() if index not in whole]
    texts = [conversation.messages[index].text.lower() for index in hidden]
    phrase = words.lower().strip(" \"'`")
    terms = [term.strip("\"'`,") for term in phrase.split()]
    literal = [index for index, text in zip(hidden, texts, strict=True) if phrase in text]
    literal += [index for index, text in zip(hidden, texts, strict=True) if all(term in text for term in terms)]
    hits = [*list(dict.fromkeys(literal))[: 2 * tuning.SEARCH_HITS], *hidden[: tuning.SEARCH_HITS]]
    partners = [index + 1 for index in hits if conversation.shape[index : index + 2] == "ua"]
    partners += [index - 1 for index in hits if conversation.shape[index - 1 : index + 1] == "ua"]
    return [*hits, *partners]
