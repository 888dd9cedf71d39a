"""Which of the messages that the model cannot see in full are wanted: by the question, or by the model itself."""

import math

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Ask
from gateway.policies.auto import tuning
from gateway.policies.auto.classify import Mask, listed
from gateway.policies.base import Context
from gateway.search.cues import Cue, cues
from gateway.search.question import asking_share
from gateway.search.ranker import LONG_MESSAGE

# Ranking by the token never reaches a long message. That comes back by its fit, or as a label of about this size.
_LABEL = 20
# So many turns by rank come before the long messages.
_FIRST_TURNS = 3
_MOST_FITTING = 200
# More turns are offered than fit, since a smaller one may fit where a larger one did not.
_SPARE = 1.2
# An answer need not repeat the words of what it answers, so it has this much of that message's fit.
_INHERITED = 0.95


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


def with_room_for_the_best(context: Context, groups: list[list[int]], allowance: int) -> int:
    """The allowance, or more if the long message that fits best would not otherwise arrive at all."""
    sizes = [context.conversation.tokens[group[0]] for group in groups[: _FIRST_TURNS + 1]]
    largest = max(sizes, default=0)
    if context.policy.recall_tokens or not allowance / 2 < largest <= tuning.LARGEST_VERSION:
        return allowance
    return allowance // 2 + largest


def spare_tokens(context: Context, forwarded: int, lists_every_turn: bool) -> float:
    """What may be recalled on a fair chance of being needed. With a warm cache, the request's saving pays for it."""
    cache = context.ledger.model.cache
    if cache is None or context.ledger.cold:
        return math.inf
    if not lists_every_turn:
        return 0
    return tuning.RECALL_SHARE * cache.read * (context.conversation.total - forwarded) / cache.write


def ranked(context: Context, hidden: Mask, allowance: int, care: float, spare: float) -> list[list[int]]:
    """Groups of `hidden` messages, most needed first: whole turns, so that a question comes with its answer.

    A long message leads its own group. Elsewhere it is there to be labelled. Beyond `spare` tokens, the standard
    is higher.
    """
    conversation = context.conversation
    sizes = np.array(conversation.tokens)
    opens = _opens_a_turn(context, sizes)
    turn_of = np.cumsum(opens) - 1
    turns = _turns_by_worth(context, turn_of, hidden, sizes, allowance, care, is_dear=spare < allowance)
    bounds = [*listed(opens), len(conversation)]
    is_hidden = hidden.tolist()

    def members(turn: int) -> list[int]:
        return [index for index in range(bounds[turn], bounds[turn + 1]) if is_hidden[index]]

    by_rank = [sorted(members(turn), key=conversation.tokens.__getitem__) for turn in turns]
    # The ranking favours the user's words, so a reply whose question is in view goes by its fit at a smaller size.
    is_long = sizes > np.where(np.roll(hidden, 1), LONG_MESSAGE, tuning.SHORT_REPLY)
    fitting = _fitting(context, hidden & is_long, care, spare)[:_MOST_FITTING]
    long = [[index, *(other for other in members(turn_of[index]) if other != index)] for index in fitting]
    return [*by_rank[:_FIRST_TURNS], *long, *by_rank[_FIRST_TURNS:]]


def _opens_a_turn(context: Context, sizes: NDArray[np.intp]) -> Mask:
    """A question goes with its answer, and a call with its results. Two like-sized remarks can each stand alone."""
    letters = np.frombuffer(context.conversation.shape.encode(), np.uint8)
    before = letters[:-1]
    after = letters[1:]
    follows_question = context.features.cues[:-1] & Cue.ASKING > 0
    is_answer = follows_question & (after != before)
    is_reply = (before == ord("u")) & (after == ord("a"))
    ratio = sizes[1:] / sizes[:-1]
    is_unlike = np.maximum(ratio, 1 / ratio) > tuning.UNLIKE
    continues = is_answer | (is_reply & is_unlike) | (after == ord("t"))
    # Questions that answer questions would make one turn of everything.
    is_chained = continues[:-1] & (after[1:] == ord("u"))
    continues[1:] &= ~is_chained
    return np.concatenate([[True], ~continues])


def _turns_by_worth(
    context: Context,
    turn_of: NDArray[np.intp],
    hidden: Mask,
    sizes: NDArray[np.intp],
    allowance: int,
    care: float,
    is_dear: bool,
) -> list[int]:
    short = hidden & (sizes <= LONG_MESSAGE)
    chances = np.bincount(turn_of, short / (1 + np.exp(-context.features.odds)))
    costs = np.bincount(turn_of, np.where(short, sizes, _LABEL * hidden))
    worth = chances / np.maximum(costs, 1)
    least = tuning.HELD_WORTH / need(context.features.queries[0]) if is_dear else tuning.WORTH
    order = np.argsort(-worth)
    is_worth_it = worth[order] >= least / care
    may_fit = np.cumsum(costs[order]) <= _SPARE * allowance
    chosen: list[int] = order[is_worth_it & may_fit].tolist()
    return chosen


def _fitting(context: Context, among: Mask, care: float, spare: float) -> list[int]:
    """Best first: those that surely fit the question, and for as long as `spare` lasts those that may."""
    conversation = context.conversation
    fit = context.features.fit * care**0.25
    is_users = np.frombuffer(conversation.shape.encode(), np.uint8) == ord("u")
    inherited = np.where(is_users[1:], 0, _INHERITED * fit[:-1])
    fit[1:] = np.maximum(fit[1:], inherited)
    candidates = sorted(listed(among & (fit >= tuning.FIT)), key=lambda index: (-fit[index], -index))
    found = cues(context.features.queries[0])
    if spare == math.inf or found & Cue.SUMMARY:
        return candidates

    points_back = found & Cue.RECALLING or len(context.features.queries) > 1
    # What the user pasted is hidden only under a limit, and comes back more readily.
    is_sure = is_users | (fit >= (tuning.RECALLING_FIT if points_back else tuning.HELD_FIT))
    last_turns_fit = fit[max(conversation.question - 2, 0) :].max()
    chosen = []
    for index in candidates:
        if is_sure[index] or (spare > 0 and fit[index] >= tuning.BESIDE_LAST_TURN * last_turns_fit):
            chosen.append(index)
            spare -= conversation.tokens[index]
    return chosen


def by_fit(context: Context, indexes: list[int]) -> list[int]:
    """Those that fit the question, best first, and then the others, newest first."""
    if len(indexes) <= 1:
        return indexes
    fit = context.features.fit
    return sorted(indexes, key=lambda index: (max(fit[index], tuning.FIT), index), reverse=True)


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
    fit = context.features.search(words).fit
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
