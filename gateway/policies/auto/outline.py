"""The outline: which older turns leave their place for a note, and how each of their messages appears there."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from gateway.policies.auto import tuning
from gateway.policies.auto.classify import Classification, Kind, Mask, listed
from gateway.policies.auto.working_set import WorkingSet
from gateway.policies.base import Context
from gateway.search.cues import Cue

PROSE = (Kind.TYPED, Kind.PASTE, Kind.SHORT_REPLY, Kind.LONG_REPLY)


@dataclass(frozen=True)
class Outline:
    folded: Mask
    """The messages that leave their place. Those that are neither quoted nor labelled go into a range."""
    quoted: Mask
    labelled: Mask
    recent: int
    """Where the turns start that stay because they are the newest."""
    in_hand: list[int]
    """Older replies that hold the newest version of something, newest first."""
    lists_every_turn: bool


def outline(context: Context, messages: Classification, working: WorkingSet, care: float) -> Outline:
    recent = _recent(context, messages, care)
    folded = _foldable_turns(context, messages, working)
    folded[recent:] = False
    lists_every_turn = not _among_equals(context, messages)
    long_replies = messages.among(Kind.LONG_REPLY)
    if lists_every_turn and messages.sizes[long_replies].sum() < tuning.REPLY_SHARE * context.conversation.history:
        folded[:] = False
    in_hand = _newest_versions(messages, listed(folded & long_replies), care)
    if lists_every_turn:
        quoted = messages.among(Kind.TYPED, Kind.PASTE, Kind.SHORT_REPLY)
    else:
        quoted = messages.among(Kind.PASTE)
        quoted[instructions(context, messages, int(tuning.STANDING_SHARE * allowance(context, lists_every_turn)))] = (
            True
        )
    quoted[in_hand] = True
    quoted &= folded
    labelled = folded & ~quoted if lists_every_turn else folded & ~messages.among(*PROSE)
    for edit in working.finished:
        folded[edit.start : edit.stop] = True
        labelled[edit.start : edit.stop] = True
    return Outline(folded, quoted, labelled, recent, in_hand, lists_every_turn)


def allowance(context: Context, lists_every_turn: bool) -> int:
    """What the outline and the recall share."""
    share = tuning.OUTLINE_SHARE if lists_every_turn else tuning.RANKED_SHARE
    return max(tuning.LEAST_ALLOWANCE, int(share * context.conversation.history))


def instructions(context: Context, messages: Classification, room: int) -> list[int]:
    """What stays of the user's words when not all can: the opening message, and those that say that they last."""
    typed = messages.among(Kind.TYPED)
    standing = listed(typed & (context.features.cues & Cue.STANDING > 0))
    opening = [index for index in context.conversation.indexes("u")[:1] if typed[index]]
    chosen = []
    for index in dict.fromkeys([*opening, *reversed(standing)]):
        if messages.sizes[index] <= room:
            room -= int(messages.sizes[index])
            chosen.append(index)
    return chosen


def _among_equals(context: Context, messages: Classification) -> bool:
    typed = int(messages.sizes[messages.among(Kind.TYPED)].sum())
    pasted = int(messages.sizes[messages.among(Kind.PASTE)].sum())
    return typed > max(tuning.LEAST_ALLOWANCE / 2, tuning.TYPED_SHARE * (context.conversation.history - pasted))


def _recent(context: Context, messages: Classification, care: float) -> int:
    """The last turns, a few more if they are short, and the thread of brief follow-ups that leads up to them."""
    conversation = context.conversation
    *earlier_tasks, start = messages.tasks or [0]
    # A note must stand before whatever the client keeps rewriting.
    settled = len(conversation) - (context.previous.rewritten if context.previous else 0)
    size = 0
    in_thread = True
    for turns, earlier in enumerate(reversed(earlier_tasks), 1):
        if turns > tuning.RECENT_TURNS and start < settled:
            size += sum(conversation.tokens[earlier:start])
            in_thread = in_thread and conversation.tokens[start] <= tuning.FOLLOW_UP
            if size > max(context.policy.recent_tokens, care * tuning.WORK_IN_HAND if in_thread else 0):
                break
        start = earlier
    return start


def _foldable_turns(context: Context, messages: Classification, working: WorkingSet) -> Mask:
    """A turn leaves its place whole or not at all. One with an attachment or a tool round in use stays."""
    conversation = context.conversation
    stays = ~messages.among(Kind.SYSTEM, Kind.CALL, *PROSE)
    stays[[index for index in working.expired if working.expiry[index] < messages.now - tuning.FINISHED_AGE]] = False
    stays[[index for index in messages.indexes(Kind.PASTE) if conversation.messages[index].attachments]] = True
    turns = np.searchsorted(messages.tasks, np.arange(len(stays)), "right")
    foldable: Mask = np.bincount(turns, stays)[turns] == 0
    return foldable & ~messages.among(Kind.SYSTEM)


def _newest_versions(messages: Classification, replies: list[int], care: float) -> list[int]:
    """The newest code, the newest table, and the replies that revise earlier ones and were not revised in turn."""
    earlier_lines: set[int] = set()
    revisions = []
    for index in replies:
        lines = messages.traits[index].lines
        if len(lines & earlier_lines) >= max(tuning.REVISED * len(lines), 2):
            revisions.append(index)
        earlier_lines |= lines
    code = (index for index in reversed(replies) if messages.traits[index].has_code)
    tables = (index for index in reversed(replies) if messages.traits[index].has_table)
    foremost = {*revisions[-1:], *islice(code, 1), *islice(tables, 1)}
    room = care * tuning.WORK_IN_HAND / 2
    later_lines: set[int] = set()
    newest = []
    for index in sorted(foremost.union(revisions), reverse=True):
        lines = messages.traits[index].lines
        is_superseded = len(lines & later_lines) >= max(tuning.REVISED * len(lines), 1)
        if not is_superseded and messages.sizes[index] <= (tuning.LARGEST_VERSION if index in foremost else room):
            room -= messages.sizes[index]
            newest.append(index)
        later_lines |= lines
    return newest
