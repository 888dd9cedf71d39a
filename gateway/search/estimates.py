"""Sizes and excerpts for a request that is too long to be read in the time that is left. They rest on samples."""

import math
from collections.abc import Sequence

from gateway.conversation import Conversation, Excerpt, Message
from gateway.search import tokens
from gateway.search.analysis import Analyser
from gateway.search.features import Features
from gateway.search.passages import spell

# Up to this many characters are counted and searched in a few tenths of a second.
READ_IN_TIME = 400_000
# Counting a message costs as much as this many more characters would.
_PER_MESSAGE = 100
_SAMPLE = 50_000
_SMALLEST_SAMPLE = 1000
# An excerpt aims this far under its limit, since its ends may be denser than the whole.
_AIM = 0.9


def is_too_long(messages: Sequence[Message], schemas: Sequence[bytes]) -> bool:
    return sum(map(_cost, messages)) + sum(map(len, schemas)) > READ_IN_TIME


def estimated(messages: Sequence[Message], schemas: Sequence[bytes], analyser: Analyser) -> Conversation:
    """The newest messages are the likeliest to be sent, so those are counted for as long as there is time."""
    sizes = [analyser.known_size(message) for message in messages]
    allowance = READ_IN_TIME
    for index in reversed(range(len(messages))):
        if not sizes[index] and _cost(messages[index]) <= allowance:
            allowance -= _cost(messages[index])
            sizes[index] = tokens.size(messages[index])
    unknown = [message for message, size in zip(messages, sizes, strict=True) if not size]
    density = tokens.density([text for message in unknown for text in (message.text, message.unseen)], _SAMPLE)
    all_sizes = [size or _size(message, density) for message, size in zip(messages, sizes, strict=True)]
    overhead = tokens.count(b"".join(schemas).decode(errors="replace"), _SAMPLE)
    return Conversation(messages, all_sizes, tokens.PER_REPLY + overhead)


def _cost(message: Message) -> int:
    return len(message.text) + len(message.unseen) + len(message.name) + _PER_MESSAGE


def _size(message: Message, density: float) -> int:
    characters = len(message.text) + len(message.unseen) + len(message.name)
    framing = tokens.PER_MESSAGE * (1 + len(message.calls))
    return framing + math.ceil(characters * density) + sum(each.tokens for each in message.attachments)


class EstimatedFeatures(Features):
    def excerpt(self, index: int, limit: int) -> Excerpt:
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
