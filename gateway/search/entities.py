"""Entities by pattern: paths, identifiers, figures and names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from gateway.conversation import Message
from gateway.search.tokens import count
from gateway.state.memory import Memo

# No white space: taken from a tool's output, one of these cannot carry an instruction.
_WORD = re.compile(r"\w[\w./@-]{2,}\w", re.ASCII)
# A short number says nothing out of its sentence.
_CODED = re.compile(r"(?!\d{1,4}[a-z]?$|_+$).*?(?:[_/@\d]|\w\.\w|[a-z][A-Z])")
_LONGEST = 120
_ESCAPE = re.compile(r"\\[nrt]")
_NAME = re.compile(r"(?<=[^\W\d][^\W\d]|[^\W\d],) ([A-ZÀ-ÞА-Я][^\W\d]{2,30}(?: [A-ZÀ-ÞА-Я][^\W\d]{2,30}){0,3})")
# A mention this many messages back counts half.
_HALF_LIFE = 20
# A message that names more entities than this is a listing, and each of them counts for less.
_FEW = 12


class PatternRecogniser:
    def __init__(self) -> None:
        self._found: Memo[bytes, tuple[str, ...]] = Memo(2**22, lambda found: 70 * len(found))

    def entities(self, messages: Sequence[Message]) -> Sequence[Sequence[str]]:
        return self._found.fill([m.key for m in messages], lambda gaps: [_find(messages[i]) for i in gaps])


def identifiers(text: str) -> list[str]:
    words = dict.fromkeys(_WORD.findall(_ESCAPE.sub(" ", text)))
    return [word for word in words if len(word) <= _LONGEST and _CODED.match(word)]


def _find(message: Message) -> tuple[str, ...]:
    names = _NAME.findall(message.content) if message.letter in "ua" else []
    return tuple(dict.fromkeys([*identifiers(message.text), *names]))


def entity_list(messages: Sequence[Message], found: Sequence[Sequence[str]], tokens: int) -> str:
    """The entities that were mentioned most, and most lately, within `tokens`.

    What was said outweighs what was read.
    """
    weights: defaultdict[str, float] = defaultdict(float)
    for age, (message, own) in enumerate(zip(reversed(messages), reversed(found), strict=True)):
        weight = _HALF_LIFE / (_HALF_LIFE + age) * (0.5 * _FEW / max(len(own), _FEW) if message.role == "tool" else 1)
        for entity in own:
            weights[entity] += weight
    chosen = ""
    for entity in sorted(weights, key=weights.__getitem__, reverse=True)[: 2 * tokens]:
        if entity not in chosen:
            # Only names need a comma between them, and it costs a token.
            listed = f" {entity}," if entity.istitle() or " " in entity else f" {entity}"
            if (tokens := tokens - count(listed)) < 0:
                break
            chosen += listed
    return chosen.strip(" ,")
