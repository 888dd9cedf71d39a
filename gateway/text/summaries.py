"""The light summariser: a sentence from the most typical message of each stretch of the conversation."""

import re
from collections.abc import Sequence

import numpy as np

from gateway.conversation import Message
from gateway.text.analysis import Analyser
from gateway.text.postings import vectors
from gateway.text.tokens import count

_LINE_TOKENS = 32
_LINE_CHARACTERS = 160
_READ_CHARACTERS = 1200
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？]|$)", re.MULTILINE)


class ExtractiveSummariser:
    def __init__(self, analyser: Analyser) -> None:
        self._analyser = analyser

    def summarise(self, messages: Sequence[Message], tokens: int) -> str:
        spoken = [message for message in messages if message.content.strip()]
        if not spoken:
            return ""
        embedded = vectors(self._analyser.analyse(spoken))
        lines: dict[str, None] = {}
        for stretch in np.array_split(np.arange(len(spoken)), max(1, min(len(spoken), tokens // _LINE_TOKENS))):
            typical = spoken[stretch[np.argmax(embedded[stretch] @ embedded[stretch].sum(axis=0))]]
            line = f"{typical.role}: {_fullest_sentence(typical.content)}"
            if (size := count(line) + 1) <= tokens and line not in lines:
                lines[line] = None
                tokens -= size
        return "\n".join(lines)

    def prepare(self, messages: Sequence[Message], tokens: int) -> None:
        """Quick enough to need no head start."""


def _fullest_sentence(text: str) -> str:
    sentences = _SENTENCE.findall(text.lstrip()[:_READ_CHARACTERS])
    best: str = max(sentences, key=lambda sentence: min(len(sentence), _LINE_CHARACTERS))
    return best if len(best) <= _LINE_CHARACTERS else f"{best[:_LINE_CHARACTERS].rsplit(' ', 1)[0]}…"
