"""The parts that messages play in a conversation, whatever the question: examples, tasks, instructions, plans."""

import re
from functools import cached_property

import numpy as np

from gateway.conversation import Conversation
from gateway.text.cues import Cue
from gateway.text.features import Features

_MOST_EXAMPLES = 12
# An agent is at work if this many of the newest messages hold a tool's output.
_LATELY, _ROUNDS = 12, 2
# The most tokens in a result that only says where the real one is.
_POINTER = 120
_ACTION = re.compile(r"```|</\w+>|^\s*(?:action|tool|command)\b[^\n]{0,20}:|^\s*\{\s*\"", re.IGNORECASE | re.MULTILINE)
_OUTPUT = re.compile(
    r"\s*(?:<(?!task|user|feedback|question|query)\w+[ >]|[\[{]\s*[\"{]|\[[^\]\n]{1,200}\] ?(?:result|output)"
    r"|\W{0,4}(?:observation|(?:tool|command|execution|code|function)[ _](?:output|result|response)s?|output|result"
    r"|stdout|exit ?code|return ?code)\b[^\n]{0,80}[:=\n])",
    re.IGNORECASE,
)
_PLAN_CALL = re.compile(r"todo|to_do|plan(?![a-z])|task_?list", re.IGNORECASE)
_LIST = re.compile(r"^\s*(?:\d+[.)]|[-*]) .*\n+\s*(?:\d+[.)]|[-*]) ", re.MULTILINE)
_CHECKBOX = re.compile(r"[-*] \[[ x]\] ")


class Outline:
    def __init__(self, conversation: Conversation, features: Features) -> None:
        self._conversation, self._features = conversation, features

    @cached_property
    def observations(self) -> frozenset[int]:
        """User messages that are a tool's output, from an agent that makes its calls in text."""
        shape = self._conversation.shape
        lately = range(max(0, len(shape) - _LATELY), len(shape))
        if sum(map(self._is_observation, lately)) < _ROUNDS:
            return frozenset()
        return frozenset(filter(self._is_observation, range(len(shape))))

    def _is_observation(self, index: int) -> bool:
        messages = self._conversation.messages
        if self._conversation.shape[index - 1 : index + 1] != "au":
            return False
        return bool(_OUTPUT.match(messages[index].content) and _ACTION.search(messages[index - 1].content))

    @cached_property
    def is_agent(self) -> bool:
        return bool(self.observations) or self._conversation.shape[-4 * _LATELY :].count("ct") >= _ROUNDS

    @cached_property
    def spoken(self) -> list[int]:
        """The user's own messages."""
        return [index for index in self._conversation.indexes("u") if index not in self.observations]

    @cached_property
    def task(self) -> int:
        """The newest of them, or -1."""
        return self.spoken[-1] if self.observations and self.spoken else self._conversation.question

    def cued(self, cue: int) -> list[int]:
        """The user's own messages with this cue, before the task."""
        found = self._features.cues[: max(self.task, 0)]
        indexes = np.flatnonzero((found & cue > 0) & (found & Cue.USER > 0)).tolist()
        return [index for index in indexes if index not in self.observations]

    @cached_property
    def examples(self) -> range:
        """Opening exchanges that show the model what to do: the replies are terse, and neither chat nor ask."""
        conversation, start = self._conversation, self._conversation.head
        stop, found = start, self._features.cues
        while conversation.shape[stop : stop + 3] == "uau" and stop < start + 2 * _MOST_EXAMPLES:
            chatty = int(found[stop + 1]) & ~int(found[stop]) & (Cue.QUESTION | Cue.PERSONAL | Cue.THANKS)
            terse = conversation.tokens[stop + 1] <= 1.5 * conversation.tokens[stop] + 20 and not chatty
            if not (terse or conversation.messages[stop].name.startswith("example")):
                break
            stop += 2
        return range(start, stop if stop >= start + 4 else start)

    @cached_property
    def plan(self) -> int | None:
        """The agent's latest plan or to-do list."""
        messages, found = self._conversation.messages, self._features.cues
        for index in reversed(self._conversation.indexes("ac")):
            message = messages[index]
            if any(_PLAN_CALL.search(call.name) for call in message.calls) or _CHECKBOX.search(message.content):
                return index
            if found[index] & Cue.PLAN and _LIST.search(message.content):
                return index
        return None

    def repeated(self) -> list[int]:
        """Earlier results of the newest calls, where the new result is so short that it may only point to one."""
        conversation, newest = self._conversation, self._conversation.shape.rfind("c")
        if newest < 0 or conversation.shape[-1] != "t":
            return []
        calls, size = set(conversation.messages[newest].calls), conversation.tokens
        shortest = min(size[newest + 1 :], default=0)
        for index in reversed(conversation.indexes("c")[:-1] if shortest <= _POINTER else ()):
            if not calls.isdisjoint(conversation.messages[index].calls):
                results = conversation.block(index)[1:]
                if conversation.size(results) > 3 * shortest:
                    return list(results)
        return []
