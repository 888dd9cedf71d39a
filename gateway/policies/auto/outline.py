"""The parts that messages play in a conversation, whatever the question: examples, tasks, instructions, plans."""

import re
from functools import cached_property
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Conversation
from gateway.search.cues import Cue
from gateway.search.features import Features

_MOST_EXAMPLES = 12
_OPENING_TURN = re.compile("u[^u]*(?=u)")
# An agent is at work if two of this many newest messages hold a tool's output.
_LATELY, _ROUNDS = 48, 2
AGENT_ROUNDS = 3
# The most tokens in a result that only says where the real one is.
_POINTER = 120
_POINTING = re.compile(
    r"unchanged|not changed|earlier|previous\b|already read|same as|identical|see above", re.IGNORECASE
)
_ACTION = re.compile(
    r"```|</\w+>|^[ \t]*(?:(?:action|tool|command)\b[^\n]{0,20}:|\{\s*\")", re.IGNORECASE | re.MULTILINE
)
# How examples are written when they are not terse: a reply that is data, or both sides under a label.
_DATA = re.compile(r"\s*(?:\{|\[\s*[\[{\"\]]|```|<(?!think)\w+[ >]|SELECT )")
_LABEL = re.compile(r"[^\W\d]+(?: [^\W\d]+){0,3}[:：]")
_ANNOUNCED = re.compile(r"\b(?:examples|voorbeelden|beispiele|exemples|ejemplos|exemplos|esempi)|примеры|示例|例子")
_ANNOUNCING, _ANNOUNCED_EXAMPLES = 1500, 5
_PLAN_CALL = re.compile(r"todo|to_do|plan(?![a-z])|task_?list", re.IGNORECASE)
_LIST = re.compile(r"^[ \t]*(?:\d+[.)]|[-*]) .*\n\s*+(?:\d+[.)]|[-*]) ", re.MULTILINE)
_CHECKBOX = re.compile(r"[-*] \[[ x]\] ")


class Outline:
    def __init__(self, conversation: Conversation, features: Features) -> None:
        self._conversation, self._features = conversation, features

    @cached_property
    def observations(self) -> frozenset[int]:
        """User messages that are a tool's output, from an agent that makes its calls in text."""
        shape, messages = self._conversation.shape, self._conversation.messages
        marked = np.flatnonzero(self._features.cues & Cue.OUTPUT).tolist()
        outputs = [index for index in marked if shape[index - 1 : index + 1] == "au"]
        answered = (i for i in outputs if i >= len(shape) - _LATELY and _ACTION.search(messages[i - 1].content))
        return frozenset(outputs if len(list(islice(answered, _ROUNDS))) == _ROUNDS else ())

    @cached_property
    def is_agent(self) -> bool:
        return bool(self.observations) or self._conversation.shape[-_LATELY:].count("ct") >= _ROUNDS

    @cached_property
    def spoken(self) -> list[int]:
        """The user's own messages."""
        spoken: list[int] = np.flatnonzero(self._spoken).tolist()
        return spoken

    @cached_property
    def _spoken(self) -> NDArray[np.bool_]:
        spoken: NDArray[np.bool_] = self._features.cues & Cue.USER > 0
        spoken[list(self.observations)] = False
        return spoken

    @cached_property
    def task(self) -> int:
        """The newest of them, or -1."""
        return self.spoken[-1] if self.observations and self.spoken else self._conversation.question

    @cached_property
    def own(self) -> NDArray[np.bool_]:
        """For each message before the task, whether it is the user's own."""
        return self._spoken[: max(self.task, 0)]

    @cached_property
    def examples(self) -> list[range]:
        """Opening turns that show the model what to do. One alone may be chance, unless its form gives it away."""
        opening = _OPENING_TURN.finditer(self._conversation.shape, self._conversation.head)
        turns = list(takewhile(self._is_example, (range(*turn.span()) for turn in islice(opening, _MOST_EXAMPLES))))
        return turns if len(turns) > 1 or any(map(self._is_formal, turns)) else []

    def _is_example(self, turn: range) -> bool:
        conversation, found, prompt, reply = self._conversation, self._features.cues, turn[0], turn[-1]
        if self._is_formal(turn):
            return True
        if conversation.shape[prompt : turn.stop] != "ua" or prompt in self.observations:
            return False
        if self._announced and prompt < conversation.head + 2 * _ANNOUNCED_EXAMPLES:
            return True
        chatty = int(found[reply]) & ~int(found[prompt]) & (Cue.QUESTION | Cue.PERSONAL | Cue.THANKS)
        return conversation.tokens[reply] <= 1.3 * conversation.tokens[prompt] + 10 and not chatty

    def _is_formal(self, turn: range) -> bool:
        messages, start = self._conversation.messages, self._conversation.head
        prompt, reply = messages[turn[0]], messages[turn[-1]]
        if prompt.name.startswith("example"):
            return True
        if len(turn) != 2 or reply.letter != "a" or self.observations:
            return False
        label, first = _LABEL.match(prompt.content), messages[start + 2 * (turn[0] == start)]
        return bool(_DATA.match(reply.content) or (label and first.content.startswith(label[0])))

    @cached_property
    def _announced(self) -> bool:
        """A brief system prompt, or the first message, speaks of examples."""
        opening = [message.content for message in self._conversation.messages[: self._conversation.head + 1]]
        return any(len(text) <= _ANNOUNCING and _ANNOUNCED.search(text.lower()) for text in opening)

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
        """Earlier results of repeated calls, where the new result may only point to one."""
        conversation = self._conversation
        if "t" not in conversation.shape[-2:]:
            return []
        rounds = conversation.indexes("c")
        repeats = filter(self._may_point, rounds[-AGENT_ROUNDS:])
        return [result for index in repeats for result in self._original(index, rounds)]

    def _may_point(self, call: int) -> bool:
        """A brief result that says so. The newest is given the benefit of the doubt if it is a single line."""
        conversation, results = self._conversation, self._conversation.block(call)[1:]
        brief = [conversation.messages[i].content.strip() for i in results if conversation.tokens[i] <= _POINTER]
        newest = results.stop == len(conversation)
        return any(_POINTING.search(text) or (newest and "\n" not in text) for text in brief)

    def _original(self, repeat: int, rounds: list[int]) -> range:
        conversation = self._conversation
        calls = set(conversation.messages[repeat].calls)
        shortest = min((conversation.tokens[index] for index in conversation.block(repeat)[1:]), default=0)
        for index in reversed(rounds):
            if index < repeat and not calls.isdisjoint(conversation.messages[index].calls):
                results = conversation.block(index)[1:]
                if conversation.size(results) > 3 * shortest:
                    return results
        return range(0)
