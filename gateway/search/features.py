"""What a policy may ask about the text of one conversation. It is computed when asked for, and needs no I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Conversation, Excerpt, Message
from gateway.search import tokens
from gateway.search.analysis import Analyser
from gateway.search.index import Analysis, Floats, Index, vectors
from gateway.search.passages import best_passages, spell
from gateway.search.question import queries
from gateway.search.ranker import Relevance, Scores, by_encoder, relevance

# What a follow-up leans on counts for less than its own words.
_EARLIER_ODDS = 1.5
_EARLIER_FIT = 0.9

# Up to this many characters are counted and searched in a few tenths of a second.
READ_IN_TIME = 400_000
# Counting a message costs as much as this many more characters would.
_PER_MESSAGE = 100
_SAMPLE = 50_000
_SMALLEST_SAMPLE = 1000
# An excerpt aims this far under its limit, since its ends may be denser than the whole.
_AIM = 0.9


class Encoder(Protocol):
    """A bi-encoder. Its vectors have length 1."""

    name: str
    """Differs whenever the vectors would: they are cached under it."""

    def passages(self, texts: Sequence[str]) -> NDArray[np.float32]: ...

    def query(self, text: str) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Embeddings:
    """A bi-encoder's vectors for one conversation."""

    passages: Floats
    queries: Mapping[str, Floats]


def _turn_texts(conversation: Conversation) -> list[str]:
    """Of each turn before the newest."""
    messages = conversation.messages
    return ["\n".join(messages[index].text for index in turn) for turn in conversation.turns[:-1]]


class Features:
    """With `lexical` false the ranking rests on embeddings alone."""

    def __init__(
        self,
        conversation: Conversation,
        analyser: Analyser,
        lexical: bool = True,
        analyses: list[Analysis] | None = None,
        embeddings: Embeddings | None = None,
    ) -> None:
        self._conversation = conversation
        self._analyser = analyser
        self._lexical = lexical
        self._analyses = analyses
        self._embeddings = embeddings

    def encoded(self, encoder: Encoder, searches: Sequence[str], by_turn: bool) -> "Features":
        """With an encoder's vectors for the history, the question and `searches`. This alone may block.

        `by_turn` is for `turn_scores` without lexical signals, which embeds whole turns.
        """
        conversation = self._conversation
        passages = _turn_texts(conversation) if by_turn else [message.text for message in conversation.messages]
        texts = self.queries[:1] if by_turn else [*self.queries, *searches]
        embeddings = Embeddings(encoder.passages(passages), {text: encoder.query(text) for text in texts})
        return Features(conversation, self._analyser, self._lexical, self._analyses, embeddings)

    @cached_property
    def _index(self) -> Index:
        """Of the history. What is sent in any case would only set the standard that the rest is held to."""
        conversation = self._conversation
        texts = list(self._analyses or self._analyser.analyse(conversation.messages, stored=False))
        for place in (*range(conversation.head), conversation.question):
            texts[place] = self._analyser.blank
        return self._analyser.index(texts)

    @property
    def cues(self) -> NDArray[np.uint32]:
        """Of each message before the question."""
        return self._index.cues

    @cached_property
    def queries(self) -> list[str]:
        return queries(self._conversation)

    @cached_property
    def relevances(self) -> list[Relevance]:
        """Of each message, to each of `queries`."""
        relevances = list(map(self.search, self.queries))
        # An earlier question matches itself, and must not set the standard for its answer.
        for earlier, source in zip(relevances[1:], self._conversation.indexes("u")[-2::-1], strict=False):
            earlier.coverage[source] = 0
            earlier.match[source] = 0
        return relevances

    @cached_property
    def odds(self) -> Scores:
        """The log-odds that each message is needed, by the question or by one that it follows."""
        newest, *earlier = self.relevances
        return reduce(np.maximum, [other.odds - _EARLIER_ODDS for other in earlier], newest.odds)

    @cached_property
    def fit(self) -> Scores:
        """The same for `Relevance.fit`."""
        newest, *earlier = self.relevances
        return reduce(np.maximum, [other.fit * _EARLIER_FIT for other in earlier], newest.fit)

    @property
    def scores(self) -> Scores | tuple[()]:
        """For the audit: the odds, if they have been worked out."""
        return self.odds if "relevances" in vars(self) else ()

    def search(self, words: str) -> Relevance:
        light = None
        if self._lexical:
            [query] = self._analyser.describe([words])
            light = relevance(self._index, self._index.match(query))
            if not self._embeddings:
                return light
        cosines = self._cosines([message.text for message in self._conversation.messages], words)
        cosines[self._conversation.question] = np.median(cosines)
        return by_encoder(cosines, light)

    def turn_scores(self) -> Scores:
        """The relevance to the question of each turn before the newest."""
        if not self._lexical:
            return self._cosines(_turn_texts(self._conversation), self.queries[0])
        *starts, newest = self._conversation.starts
        return np.logaddexp.reduceat(self.odds[:newest], starts)

    def _cosines(self, passages: Sequence[str], words: str) -> Scores:
        if self._embeddings:
            return self._embeddings.passages @ self._embeddings.queries[words]
        static = vectors(self._analyser.describe([*passages, words]))
        cosines: Scores = static[:-1] @ static[-1]
        return cosines

    def excerpt(self, index: int, limit: int, words: str = "") -> Excerpt:
        """The message within `limit` tokens, or as near as it can get. Attachments go; calls stay whole.

        Its passages are those that match `words`, or else the question.
        """
        message = self._conversation.messages[index]
        bare = Message.of(message.role, "", calls=message.calls, name=message.name, unseen=message.unseen)
        fixed = tokens.size(bare)
        wanted = self._analyser.describe([words] if words else self.queries)
        spans = best_passages(self._analyser, message.content, wanted, limit - fixed)
        return Excerpt(index, spans, fixed + tokens.count(spell(message.content, spans)))


def is_too_long_to_read(messages: Sequence[Message], schemas: Sequence[bytes]) -> bool:
    return sum(map(_reading_cost, messages)) + sum(map(len, schemas)) > READ_IN_TIME


def estimated_conversation(messages: Sequence[Message], schemas: Sequence[bytes], analyser: Analyser) -> Conversation:
    """The newest messages are the likeliest to be sent, so those are counted for as long as there is time."""
    sizes = [analyser.known_size(message) for message in messages]
    allowance = READ_IN_TIME
    for index in reversed(range(len(messages))):
        if not sizes[index] and _reading_cost(messages[index]) <= allowance:
            allowance -= _reading_cost(messages[index])
            sizes[index] = tokens.size(messages[index])
    unknown = [message for message, size in zip(messages, sizes, strict=True) if not size]
    density = tokens.density([text for message in unknown for text in (message.text, message.unseen)], _SAMPLE)
    all_sizes = [size or _estimated_size(message, density) for message, size in zip(messages, sizes, strict=True)]
    overhead = tokens.count(b"".join(schemas).decode(errors="replace"), _SAMPLE)
    return Conversation(messages, all_sizes, tokens.PER_REPLY + overhead)


def _reading_cost(message: Message) -> int:
    return len(message.text) + len(message.unseen) + len(message.name) + _PER_MESSAGE


def _estimated_size(message: Message, density: float) -> int:
    characters = len(message.text) + len(message.unseen) + len(message.name)
    framing = tokens.PER_MESSAGE * (1 + len(message.calls))
    return framing + math.ceil(characters * density) + sum(each.tokens for each in message.attachments)


class EstimatedFeatures(Features):
    """For a request that is too long to be read in the time that is left. Its sizes and excerpts rest on samples."""

    def excerpt(self, index: int, limit: int, words: str = "") -> Excerpt:
        """The start and the end of the message. A text says what it is at the one, and a log ends in its point."""
        message = self._conversation.messages[index]
        content = message.content
        attached = sum(each.tokens for each in message.attachments)
        size = self._conversation.tokens[index] - attached
        density = size / max(len(message.text) + len(message.unseen), 1)
        fixed = size - int(len(content) * density) + tokens.PER_MESSAGE
        half = min(int((limit - fixed) * _AIM / density), len(content)) // 2
        # Many messages may have to be shortened, so each gets only its share of the time.
        most_read = max(READ_IN_TIME * size // self._conversation.total, _SMALLEST_SAMPLE)
        while True:
            spans = ((0, half), (len(content) - half, len(content))) if half > 0 else ()
            total = fixed + tokens.count(spell(content, spans), most_read)
            if total <= limit or not spans:
                return Excerpt(index, spans, total)
            half = int(half * _AIM * limit / total)
