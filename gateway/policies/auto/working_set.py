"""The working set: which tool results an agent is still using.

A bulky result expires some requests after its last use, and may then become a stub. Mentioning its file is a use.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from gateway import jsonio
from gateway.conversation import Call, Conversation, Plan
from gateway.policies.auto import tuning
from gateway.policies.auto.classify import Classification, Kind, Traits, file_name, listed, matches, traits_of
from gateway.policies.base import Context


@dataclass(frozen=True)
class WorkingSet:
    expiry: Mapping[int, float]
    """For each result that may ever become a stub, the request after which it may."""
    expired: list[int]
    """Those for which that time has come. While the history is short they are left alone."""
    finished: list[range]
    """Bulky rounds of tasks that are long finished. Each may be folded into a line."""


@dataclass(frozen=True)
class _FileUses:
    """The request at which each file was last named, and last edited."""

    named: Mapping[str, int]
    edited: Mapping[str, int]

    def expiry(self, name: str, patience: float) -> float:
        after_naming = self.named[name] + patience * tuning.FILE_AGE
        if name not in self.edited:
            return after_naming
        return max(after_naming, self.edited[name] + patience * tuning.EDITED_FILE_AGE)


def working_set(context: Context, messages: Classification, care: float) -> WorkingSet:
    conversation = context.conversation
    if "t" not in conversation.shape:
        return WorkingSet({}, [], [])
    uses = _file_uses(messages)
    bulky = [index for index in messages.indexes(Kind.BULKY_RESULT) if _may_be_stubbed(conversation, index)]
    repeated = _repeated(conversation, messages, bulky)
    unwanted = set()
    being_edited = set()
    expiry: dict[int, float] = {}
    for index in bulky:
        caller, call = conversation.callers[index]
        came = int(messages.requests[index])
        if index in repeated:
            expiry[index] = repeated[index] - 1
        elif context.policy.tools.drop and matches(call.name, context.policy.tools.drop):
            expiry[index] = came
            unwanted.add(index)
        else:
            patience = care * tuning.TYPICAL_RESULT / conversation.tokens[index]
            files = list(map(file_name, messages.traits[caller].paths[call]))
            if any(uses.edited.get(name, -math.inf) + tuning.RESULT_AGE * care >= messages.now for name in files):
                being_edited.add(index)
            expiry[index] = max([came + tuning.RESULT_AGE * care, *(uses.expiry(name, patience) for name in files)])
    expiry |= _crowded_out(messages, expiry, care)
    expiry |= {index: max(expiry[index], messages.now) for index in being_edited}
    expired = [index for index, request in expiry.items() if request < messages.now]
    if _is_short(context):
        return WorkingSet(expiry, [index for index in expired if index in unwanted], [])
    return WorkingSet(expiry, expired, _finished_rounds(conversation, messages, uses, set(expired), care))


def _crowded_out(messages: Classification, expiry: Mapping[int, float], care: float) -> dict[int, float]:
    """Files in use have only so much room. Those that would expire first make way, as if they had no file."""
    room = tuning.WORKING_SET * care
    crowded_out = {}
    for index in sorted(expiry, key=expiry.__getitem__, reverse=True):
        own = messages.requests[index] + tuning.RESULT_AGE * care
        if own < messages.now <= expiry[index]:
            room -= messages.sizes[index]
            if room < 0:
                crowded_out[index] = own
    return crowded_out


def _may_be_stubbed(conversation: Conversation, index: int) -> bool:
    message = conversation.messages[index]
    return index in conversation.callers and message.editable and not message.lasting


def _is_short(context: Context) -> bool:
    policy = context.policy
    least = policy.min_history if "min_history" in policy.model_fields_set else tuning.AGENT_HISTORY
    return context.conversation.history < least


def _file_uses(messages: Classification) -> _FileUses:
    named: dict[str, int] = {}
    edited: dict[str, int] = {}
    requests = messages.requests.tolist()
    for index in messages.indexes(Kind.TYPED, Kind.PASTE, Kind.SHORT_REPLY, Kind.LONG_REPLY, Kind.CALL):
        traits = messages.traits[index]
        for name in traits.named_files:
            named[name] = requests[index]
        for name in traits.edited_files:
            edited[name] = requests[index]
    return _FileUses(named, edited)


def _repeated(conversation: Conversation, messages: Classification, results: list[int]) -> dict[int, int]:
    """Those of `results` that later ones repeat, each with the request at which the next of those came."""
    same_text: dict[bytes, int] = {}
    same_path: dict[str, int] = {}
    later_lines: defaultdict[str, set[int]] = defaultdict(set)
    repeated = {}
    for index in reversed(results):
        caller, call = conversation.callers[index]
        paths = messages.traits[caller].paths[call]
        lines = messages.traits[index].lines if paths else frozenset()
        key = conversation.keys[index]
        request = int(messages.requests[index])
        if key in same_text:
            repeated[index] = same_text[key]
        for path in paths:
            if _mostly_in(lines, later_lines[path]):
                repeated[index] = same_path[path]
        if index not in repeated:
            same_text[key] = request
            for path in paths:
                same_path[path] = request
                later_lines[path] |= lines
    return repeated


def _mostly_in(lines: frozenset[int], others: set[int] | frozenset[int]) -> bool:
    return len(lines & others) >= tuning.REPEATED * max(len(lines), 1)


def _finished_rounds(
    conversation: Conversation, messages: Classification, uses: _FileUses, expired: set[int], care: float
) -> list[range]:
    long_ago = int(messages.requests.searchsorted(messages.now - tuning.FINISHED_AGE * care))
    later_task = max((task for task in messages.tasks if task < long_ago), default=0)
    finished = []
    for index in listed(messages.among(Kind.CALL) & (messages.sizes > tuning.BULKY_CALL)):
        if index > later_task:
            break
        files = messages.traits[index].edited_files
        if any(uses.named[name] + care * tuning.EDIT_AGE >= messages.now for name in files):
            continue
        block = conversation.block(index)
        if all(messages.kinds[result] == Kind.SHORT_RESULT or result in expired for result in block[1:]):
            finished.append(block)
    return finished


def read_again(conversation: Conversation, earlier: Plan, start: int) -> list[int]:
    """The results to keep from now on, because a call since `start` fetched what the `earlier` plan had abridged.

    That is the new result, or the old one if the new one is so brief that it may only say "unchanged".
    """
    if "t" not in conversation.shape[start:] or not (earlier.notes or earlier.stubs):
        return []
    callers = conversation.callers
    traits = traits_of(conversation)
    whole = earlier.whole_messages()
    old = [index for index in callers if index < start and traits[index].kind == Kind.BULKY_RESULT]
    wanted = []
    for index in filter(callers.__contains__, range(start, len(conversation))):
        caller, call = callers[index]
        paths = set(traits[caller].paths[call])
        alike = [
            other
            for other in old
            if conversation.keys[other] == conversation.keys[index]
            or callers[other][1] == call
            or not paths.isdisjoint(traits[callers[other][0]].paths[callers[other][1]])
        ]
        if conversation.tokens[index] <= tuning.SHORT_REPLY:
            originals = [other for other in alike if paths and _ask_the_same(call, callers[other][1])]
            wanted += [other for other in originals[-1:] if other not in whole]
        elif _brings_back(traits[index], [traits[other] for other in alike if other not in whole]):
            wanted.append(index)
    return wanted


def _brings_back(result: Traits, abridged: list[Traits]) -> bool:
    return any(old.message.key == result.message.key or _mostly_in(result.lines, old.lines) for old in abridged)


def _ask_the_same(call: Call, other: Call) -> bool:
    """Whatever the order of their arguments, and though one may spell out a default."""
    if call.name != other.name:
        return False
    fewer, more = sorted([_text_arguments(call), _text_arguments(other)], key=len)
    return fewer <= more


def _text_arguments(call: Call) -> set[str]:
    try:
        arguments = jsonio.loads(call.arguments.encode())
    except ValueError:
        arguments = None
    values = arguments.values() if isinstance(arguments, dict) else ()
    return {value for value in values if isinstance(value, str)} or {call.arguments}
