"""Entities by pattern: paths, identifiers, figures and names."""

import re
from collections import Counter
from collections.abc import Sequence

from gateway.conversation import Message
from gateway.store.memory import Memo
from gateway.text.tokens import count

# No white space: taken from a tool's output, one of these cannot carry an instruction.
_IDENTIFIER = re.compile(r"(?<![\w./@-])(?=[\w./@-]{4,120}(?![\w./@-]))[\w./@-]*?(?:[_/@\d]|\w\.\w)[\w./@-]*\w")
_NAME = re.compile(r"(?<=[^\W\d][ ,] |[^\W\d]{2} )[A-ZÀ-ÞА-Я][^\W\d]{2,30}(?: [A-ZÀ-ÞА-Я][^\W\d]{2,30}){0,3}")


class PatternRecogniser:
    def __init__(self) -> None:
        self._found: Memo[bytes, tuple[str, ...]] = Memo(2**23, lambda found: 70 * len(found))

    def entities(self, messages: Sequence[Message]) -> Sequence[Sequence[str]]:
        return self._found.fill([m.key for m in messages], lambda gaps: [_find(messages[i]) for i in gaps])


def identifiers(text: str) -> list[str]:
    return _IDENTIFIER.findall(text)


def _find(message: Message) -> tuple[str, ...]:
    names = [] if message.role == "tool" else _NAME.findall(message.content)
    return tuple(dict.fromkeys([*identifiers(message.text), *names]))


def entity_list(found: Sequence[Sequence[str]], tokens: int) -> str:
    """The entities that the most messages mention, the newest first among equals, within `tokens`."""
    chosen = []
    for entity, _ in Counter(entity for own in reversed(found) for entity in own).most_common(tokens // 2):
        if (tokens := tokens - count(f" {entity}") - 1) < 0:
            break
        chosen.append(entity)
    return ", ".join(chosen)
