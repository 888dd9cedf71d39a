"""Entities: paths, identifiers, figures and names, found by pattern or by a spaCy pipeline."""

import re
import textwrap
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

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

# spaCy takes about a gigabyte for each 100,000 characters that it reads at once.
_LONGEST_READ = 10_000
# "One" and "first" would top every list, and say nothing on their own.
_BARE_NUMBERS = ("CARDINAL", "ORDINAL")


class Recogniser(Protocol):
    def entities(self, messages: Sequence[Message]) -> Sequence[Sequence[str]]:
        """Of each message. From a tool's output, only bare identifiers."""


class PatternRecogniser:
    def __init__(self) -> None:
        self._found: Memo[bytes, tuple[str, ...]] = Memo(2**22, lambda found: 70 * len(found))

    def entities(self, messages: Sequence[Message]) -> Sequence[Sequence[str]]:
        return self._found.fill([m.key for m in messages], lambda gaps: (_find(messages[i]) for i in gaps))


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
        weight = _HALF_LIFE / (_HALF_LIFE + age)
        if message.role == "tool":
            weight *= 0.5 * _FEW / max(len(own), _FEW)
        for entity in own:
            weights[entity] += weight
    chosen = ""
    for entity in sorted(weights, key=weights.__getitem__, reverse=True)[: 2 * tokens]:
        if entity not in chosen:
            # Only names need a comma between them, and it costs a token.
            listed = f" {entity}," if entity.istitle() or " " in entity else f" {entity}"
            tokens -= count(listed)
            if tokens < 0:
                break
            chosen += listed
    return chosen.strip(" ,")


class SpacyRecogniser:
    """It needs the `neural` extra."""

    def __init__(self, pipeline: str) -> None:
        import spacy

        self._nlp = spacy.load(pipeline)
        self._reading = threading.Lock()
        self._found: Memo[bytes, tuple[str, ...]] = Memo(2**23, lambda found: 70 * len(found))

    def entities(self, messages: Sequence[Message]) -> Sequence[Sequence[str]]:
        return self._found.fill([m.key for m in messages], lambda gaps: (self._find(messages[i]) for i in gaps))

    def _find(self, message: Message) -> tuple[str, ...]:
        if message.role == "tool":
            return tuple(dict.fromkeys(identifiers(message.text)))
        # Outside a memory zone the pipeline would keep every word that it has ever read.
        with self._reading, self._nlp.memory_zone():
            documents = self._nlp.pipe(textwrap.wrap(message.content, _LONGEST_READ), batch_size=1)
            spans = (span for document in documents for span in document.ents)
            named = [" ".join(span.text.split()) for span in spans if span.label_ not in _BARE_NUMBERS]
        called = [found for call in message.calls for found in identifiers(call.arguments)]
        return tuple(dict.fromkeys([*named, *called]))
