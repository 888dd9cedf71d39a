"""What each message is, judged by its form: its role, its size, the files that it names and the lines that it has.

A wrong guess here costs savings and never content, since whatever is abridged is marked and can be asked for.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from gateway import cancellation
from gateway.config.policy import ToolRules
from gateway.conversation import Call, Conversation, Message
from gateway.policies.auto import tuning
from gateway.state.memory import Memo

Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]

# Clients change too often for these names to be complete. They add to what form shows, and never take from it.
_GOVERNING_TOOL = re.compile(r"(?i)skill|agent|task|plan|todo|question|ask_?user|ticket|issue|memory")
_GOVERNING_FILE = re.compile(
    r"\b[A-Z][A-Z_]{3,}\.mdc?\b|(?i:(?:skills?|rules|plans?|instructions|conventions)[/.]\S{0,80}?md)"
)
# Codex loads a deferred tool by printing its entry in this list.
_TOOL_LIST = "ALL_TOOLS"
_HARNESS_NOTICE = re.compile(r"<([\w-]{0,20}(?:reminder|instructions|INSTRUCTIONS)[\w-]{0,20})>")
_EDITING_TOOL = re.compile(r"(?i)edit|write_?file|^write$|patch|replace")
_PATH_LIKE = re.compile(r"(?<![\w./-])[\w./-]++(?!\()")
_EXTENSION = re.compile(r"\w\.[A-Za-z][a-z\d]{0,7}\.?$")
_PATH_ARGUMENT = re.compile(r'"\w{0,20}(?:[Ff]ile|[Pp]ath)\w{0,20}": ?"([^"\s]{1,300})"')
_ESCAPED_SPACE = re.compile(r"\\+[nrt]")
_LINE_NUMBER = re.compile(r"^[ \t]*(?:[\w./-]{1,200}[:-])?\d+[→\t:-]|^[+-]", re.MULTILINE)
_SENTENCE_ENDS = (". ", "! ", "? ", "。", "！", "？", "।")
_CODE = re.compile(r"```(?:[^\n`]*\n){5}")
_TABLE = re.compile(r"\| ?:?-{3}")
_TASK = re.compile("(?:^|a)s*u")
_ASKING_TAG = re.compile(r"(?i)</?(recall\w{0,9})")
# Only so many characters of a message are read for its files and its lines.
_READ = 400_000
# A call names what it reads within so many.
_READING_CALL = 600


class Kind(IntEnum):
    SYSTEM = 0
    TYPED = 1
    PASTE = 2
    SHORT_REPLY = 3
    LONG_REPLY = 4
    CALL = 5
    SHORT_RESULT = 6
    BULKY_RESULT = 7
    LASTING_RESULT = 8
    """It governs the work or cannot be had again: a skill, rules, the user's answer, a subagent's report, a plan."""


@dataclass(frozen=True)
class Traits:
    """What one message shows by itself. Each part is worked out when first asked for, and then remembered."""

    message: Message
    kind: Kind
    tags: frozenset[str]
    """The tags that it uses and that an invitation therefore cannot."""

    @cached_property
    def lines(self) -> frozenset[int]:
        """Hashes of a result's lines, without their numbers, or of a reply's sentences."""
        cancellation.check()
        text = self.message.content[:_READ]
        text = _LINE_NUMBER.sub("", text) if self.message.role == "tool" else _sentence_per_line(text)
        lines = map(bytes.strip, text.encode().splitlines())
        return frozenset([hash(line) for line in lines if len(line) >= tuning.TELLING_LINE])

    @cached_property
    def paths(self) -> dict[Call, list[str]]:
        """Of the files that each of its calls names."""
        return {call: _call_paths(call) for call in self.message.calls}

    @cached_property
    def named_files(self) -> frozenset[str]:
        paths = chain(_paths(self.message.content), *self.paths.values())
        return frozenset(map(file_name, paths))

    @cached_property
    def edited_files(self) -> frozenset[str]:
        """A call of several lines carries content. That content has dotted words too, but seldom with a folder."""
        edited = []
        for call, paths in self.paths.items():
            if call.arguments.count("\\n") > 1 or _EDITING_TOOL.search(call.name):
                edited += [*paths[:1], *(path for path in paths if "/" in path)]
        return frozenset(map(file_name, edited))

    @cached_property
    def governing_calls(self) -> list[Call]:
        return list(filter(_governs, self.message.calls))

    @cached_property
    def notice(self) -> int | None:
        """A hash of what a harness has appended to a result, such as a folder's rules."""
        found = _HARNESS_NOTICE.search(self.message.content)
        return hash(self.message.content[found.start() :]) if found else None

    @cached_property
    def has_code(self) -> bool:
        return bool(_CODE.search(self.message.content))

    @cached_property
    def has_table(self) -> bool:
        return bool(_TABLE.search(self.message.content))


# Traits hold the messages that the APIs remember, so there is room for as many.
_known: Memo[bytes, Traits] = Memo(24 * 2**20, lambda traits: 2 * len(traits.message.source) + 200)


@dataclass(frozen=True)
class Classification:
    """Each field has an entry for each message."""

    traits: Sequence[Traits]
    kinds: NDArray[np.uint8]
    sizes: Counts
    requests: Counts
    """How many replies there had been when it came, which is the conversation's clock."""
    tasks: list[int]
    """Unlike the others: the user messages that follow a finished reply. Text beside a tool's result is no new task."""

    @property
    def now(self) -> int:
        return int(self.requests[-1])

    def among(self, *kinds: Kind) -> Mask:
        table = np.zeros(len(Kind), bool)
        table[list(kinds)] = True
        return table[self.kinds]

    def indexes(self, *kinds: Kind) -> list[int]:
        return listed(self.among(*kinds))


def classify(conversation: Conversation, rules: ToolRules) -> Classification:
    traits = traits_of(conversation)
    kinds = np.frombuffer(bytearray([each.kind for each in traits]), np.uint8)
    kinds[_lasting_results(conversation, traits, rules)] = Kind.LASTING_RESULT
    letters = np.frombuffer(conversation.shape.encode(), np.uint8)
    requests = np.cumsum((letters == ord("a")) | (letters == ord("c")))
    return Classification(traits, kinds, np.array(conversation.tokens), requests, task_starts(conversation))


def task_starts(conversation: Conversation) -> list[int]:
    return [found.end() - 1 for found in _TASK.finditer(conversation.shape)]


def traits_of(conversation: Conversation, start: int = 0) -> list[Traits]:
    def read(index: int) -> Traits:
        cancellation.check()
        message = conversation.messages[index]
        tags = frozenset(map(str.lower, _ASKING_TAG.findall(message.text))) if "<" in message.text else frozenset()
        return Traits(message, _kind(message, conversation.tokens[index]), tags)

    return _known.fill(conversation.keys[start:], lambda gaps: (read(start + gap) for gap in gaps))


def listed(mask: Mask) -> list[int]:
    indexes: list[int] = np.flatnonzero(mask).tolist()
    return indexes


def file_name(path: str) -> str:
    """One file goes by several paths."""
    return path.rpartition("/")[2]


def _sentence_per_line(text: str) -> str:
    for end in _SENTENCE_ENDS:
        text = text.replace(end, f"{end}\n")
    return text


def _call_paths(call: Call) -> list[str]:
    """An argument that says it is a path is one, whatever it looks like."""
    return list(dict.fromkeys([*_PATH_ARGUMENT.findall(call.arguments[:_READ]), *_paths(call.arguments)]))


def _paths(text: str) -> list[str]:
    cancellation.check()
    words = _PATH_LIKE.findall(_ESCAPED_SPACE.sub(" ", text[:_READ]))
    return [word.rstrip(".") for word in dict.fromkeys(words) if "." in word and _EXTENSION.search(word[-12:])]


def matches(tool: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(tool.lower(), glob.strip().lower()) for glob in globs)


def _kind(message: Message, size: int) -> Kind:
    match message.letter:
        case "u":
            return Kind.PASTE if size > tuning.PASTE or message.attachments else Kind.TYPED
        case "a":
            return Kind.LONG_REPLY if size > tuning.SHORT_REPLY else Kind.SHORT_REPLY
        case "c":
            return Kind.CALL
        case "t":
            return Kind.BULKY_RESULT if size > tuning.SHORT_RESULT else Kind.SHORT_RESULT
    return Kind.SYSTEM


def _governs(call: Call) -> bool:
    if _GOVERNING_TOOL.search(call.name):
        return True
    arguments = call.arguments[:_READING_CALL]
    return _TOOL_LIST in arguments or bool(_GOVERNING_FILE.search(arguments))


def _lasting_results(conversation: Conversation, traits: Sequence[Traits], rules: ToolRules) -> list[int]:
    callers = conversation.callers
    uses = Counter(call.name for _, call in callers.values())
    always = {name for name in uses if matches(name, rules.keep)}
    never = {name for name in uses if matches(name, rules.drop)} - always
    notices: set[int | None] = {None}
    lasting = []
    for index, (caller, call) in callers.items():
        is_bulky = traits[index].kind == Kind.BULKY_RESULT
        if call.name in never:
            continue
        if call.name in always or call in traits[caller].governing_calls:
            lasting.append(index)
        elif is_bulky and (uses[call.name] <= tuning.RARE_TOOL or traits[index].notice not in notices):
            notices.add(traits[index].notice)
            lasting.append(index)
    return lasting
