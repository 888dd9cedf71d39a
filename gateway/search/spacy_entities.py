"""Named entities by a spaCy pipeline. It needs the `neural` extra."""

import textwrap
import threading
from collections.abc import Sequence

import spacy

from gateway.conversation import Message
from gateway.search.entities import identifiers
from gateway.state.memory import Memo

# spaCy takes about a gigabyte for each 100,000 characters that it reads at once.
_LONGEST = 10_000
# "One" and "first" would top every list, and say nothing on their own.
_BARE_NUMBERS = ("CARDINAL", "ORDINAL")


class SpacyRecogniser:
    def __init__(self, pipeline: str) -> None:
        self._nlp, self._reading = spacy.load(pipeline), threading.Lock()
        self._found: Memo[bytes, tuple[str, ...]] = Memo(2**23, lambda found: 70 * len(found))

    def entities(self, messages: Sequence[Message]) -> Sequence[Sequence[str]]:
        return self._found.fill([m.key for m in messages], lambda gaps: [self._find(messages[i]) for i in gaps])

    def _find(self, message: Message) -> tuple[str, ...]:
        if message.role == "tool":
            return tuple(dict.fromkeys(identifiers(message.text)))
        # Outside a memory zone the pipeline would keep every word that it has ever read.
        with self._reading, self._nlp.memory_zone():
            documents = self._nlp.pipe(textwrap.wrap(message.content, _LONGEST), batch_size=1)
            spans = (span for document in documents for span in document.ents)
            named = [" ".join(span.text.split()) for span in spans if span.label_ not in _BARE_NUMBERS]
        called = [found for call in message.calls for found in identifiers(call.arguments)]
        return tuple(dict.fromkeys([*named, *called]))
