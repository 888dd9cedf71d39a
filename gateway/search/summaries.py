"""Summaries of messages: picked from their own sentences, or written by a model and cached."""

import logging
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from gateway.conversation import Message, digest
from gateway.search.analysis import Analyser
from gateway.search.index import vectors
from gateway.search.tokens import count, encode, encoding
from gateway.state.memory import Cached, Locks
from gateway.state.store import Store

logger = logging.getLogger("winnow")

SUMMARY_TTL = 86_400
# More are turned away, not queued: a conversation asks again on its next turn.
_PREPARED_AT_ONCE = 4
# A piece's summary is at most this share of what the model reads, so each round of merging shortens the text.
_PIECE_SHARE = 0.25

_LINE_TOKENS = 32
_LINE_CHARACTERS = 160
_READ_CHARACTERS = 1200
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？]|$)", re.MULTILINE)


class Summariser(Protocol):
    def summarise(self, messages: Sequence[Message], tokens: int) -> str:
        """In at most `tokens`."""

    def prepare(self, messages: Sequence[Message], tokens: int) -> None:
        """Returns at once. The same messages are likely to be summarised soon."""


class Condenser(Protocol):
    """A model that shortens text."""

    name: str
    capacity: int
    """The most tokens that it reads at once."""

    def condense(self, text: str, tokens: int) -> str: ...


class ExtractiveSummariser:
    """The light summariser: a sentence from the most typical message of each stretch of the conversation."""

    def __init__(self, analyser: Analyser) -> None:
        self._analyser = analyser

    def summarise(self, messages: Sequence[Message], tokens: int) -> str:
        spoken = [message for message in messages if message.content.strip()]
        if not spoken:
            return ""
        embedded = vectors(self._analyser.analyse(spoken))
        lines: dict[str, None] = {}
        stretches = max(1, min(len(spoken), tokens // _LINE_TOKENS))
        for stretch in np.array_split(np.arange(len(spoken)), stretches):
            centre = embedded[stretch].sum(axis=0)
            typical = spoken[stretch[np.argmax(embedded[stretch] @ centre)]]
            line = f"{typical.role}: {_fullest_sentence(typical.content)}"
            size = count(line) + 1
            if size <= tokens and line not in lines:
                lines[line] = None
                tokens -= size
        return "\n".join(lines)

    def prepare(self, messages: Sequence[Message], tokens: int) -> None:
        """Quick enough to need no head start."""


def _fullest_sentence(text: str) -> str:
    sentences = _SENTENCE.findall(text.lstrip()[:_READ_CHARACTERS])
    best: str = max(sentences, key=lambda sentence: min(len(sentence), _LINE_CHARACTERS))
    return best if len(best) <= _LINE_CHARACTERS else f"{best[:_LINE_CHARACTERS].rsplit(' ', 1)[0]}…"


class Abstracts:
    """One model's summaries, for all clients."""

    def __init__(self, condenser: Condenser, store: Store) -> None:
        self._condenser = condenser
        self._writing = Locks()
        self._written = Cached(store, "summary2", capacity=2**21, ttl=SUMMARY_TTL)
        self._preparing: set[tuple[bytes, tuple[str, ...], int]] = set()

    def write(self, scope: bytes, lines: Sequence[str], tokens: int) -> str:
        """Text that the model cannot read at once is summarised in pieces, and then their summaries are."""
        capacity = self._condenser.capacity
        while count("\n".join(lines)) > tokens:
            parts = [part for line in lines for part in _parts(line, capacity - 1)]
            pieces = list(_pieces(parts, capacity))
            if len(pieces) == 1:
                return self._condensed(scope, pieces[0], tokens)
            each = min(tokens, int(capacity * _PIECE_SHARE))
            summaries = [self._condensed(scope, piece, each) for piece in pieces]
            lines = [summary for summary in summaries if summary]
        return "\n".join(lines)

    def prepare(self, scope: bytes, lines: Sequence[str], tokens: int) -> None:
        def run() -> None:
            try:
                self.write(*task)
            except Exception as error:
                logger.warning("%s could not prepare a summary (%s).", self._condenser.name, type(error).__name__)
            finally:
                self._preparing.discard(task)

        task = (scope, tuple(lines), tokens)
        if task not in self._preparing and len(self._preparing) < _PREPARED_AT_ONCE:
            self._preparing.add(task)
            threading.Thread(target=run, name="summary", daemon=True).start()

    def _condensed(self, scope: bytes, text: str, tokens: int) -> str:
        def compute(_: list[int]) -> list[bytes]:
            summary = self._condenser.condense(text, tokens).strip()
            return [_clipped(summary, tokens).encode(errors="replace")]

        if count(text) <= tokens:
            return text
        key = digest(scope, self._condenser.name.encode(), str(tokens).encode(), text.encode())
        with self._writing[key]:
            return self._written.fill([key], compute)[0].decode(errors="replace")


@dataclass(frozen=True)
class ModelSummariser:
    abstracts: Abstracts
    scope: bytes = field(repr=False)

    def summarise(self, messages: Sequence[Message], tokens: int) -> str:
        return self.abstracts.write(self.scope, _transcript(messages), tokens) if tokens > 0 else ""

    def prepare(self, messages: Sequence[Message], tokens: int) -> None:
        self.abstracts.prepare(self.scope, _transcript(messages), tokens)


def _transcript(messages: Sequence[Message]) -> list[str]:
    return [f"{message.name or message.role}: {message.text.strip()}" for message in messages if message.text.strip()]


def _parts(text: str, tokens: int) -> list[str]:
    ids = encode(text)
    pieces = [ids[start : start + tokens] for start in range(0, len(ids), tokens)]
    return [encoding().decode(piece.tolist(), "ignore") for piece in pieces]


def _pieces(lines: Sequence[str], capacity: int) -> Iterator[str]:
    """Each piece ends, in its second half, at the line with the least hash.

    Content decides, not position: when a window slides or grows, its inner pieces stay the same and are in the cache.
    """
    start = 0
    while start < len(lines):
        stop = start
        size = 0
        ends = []
        while stop < len(lines):
            size += count(lines[stop]) + 1
            if size > capacity and stop > start:
                break
            stop += 1
            if size > capacity / 2:
                ends.append(stop)
        if stop < len(lines):
            stop = min(ends, key=lambda end: digest(lines[end - 1].encode()), default=stop)
        yield "\n".join(lines[start:stop])
        start = stop


def _clipped(summary: str, tokens: int) -> str:
    """A model counts in tokens of its own, and may not keep to a limit at all."""
    while count(summary) > tokens:
        head = _parts(summary, tokens)[0][: len(summary) - 1]
        summary = head.rpartition(" ")[0] or head
    return summary
