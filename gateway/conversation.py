"""The vocabulary: messages as any API has them, and the plan of what to forward."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

Role = Literal["system", "user", "assistant", "tool"]
MarkField = Literal["cache_control", "prompt_cache_breakpoint"]
Span = tuple[int, int]
Turn = range

_SURROGATE = re.compile("[\ud800-\udfff]")
# A turn opens at a user message. In an agent's run each further tool round is a turn of its own.
# This reads a shape backwards.
_TURN = re.compile("u|c(?=t)")


def clean(text: str) -> str:
    """Lone surrogates are valid in JSON, and fatal to tokenizers."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"\xff".join(parts)).digest()[:16]


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: str
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image, a file or audio. It has an estimated size, and is never read as text."""

    kind: Literal["image", "audio", "file"]
    tokens: int
    key: bytes
    name: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Message:
    role: Role
    content: str
    calls: tuple[Call, ...]
    attachments: tuple[Attachment, ...]
    name: str
    unseen: str
    """Text that takes room in the prompt but is not the message's own, such as reasoning."""
    text: str
    """The content and the calls: what relevance is judged on."""
    letter: str
    """The role's initial, or `c` for an assistant message that calls tools."""
    key: bytes
    """A digest of what the message says, whatever its API, ids and cache marks."""
    source: bytes
    """The message as it came. Only its own wire format reads this."""
    call_id: str = ""
    """For a tool result, the id of the call that it answers. `Conversation.callers` pairs the two."""
    running: bool = False
    """A tool result that leaves its call open, so that further results may follow in later turns."""
    lasting: bool = False
    """It must stay whole and in place, because it loads a tool or holds a document that citations count."""
    editable: bool = True
    """An `Edit` takes effect on it. It does not on a screenshot or another output with no text of its own."""

    @classmethod
    def of(
        cls,
        role: Role,
        content: str,
        *,
        calls: Iterable[Call] = (),
        attachments: Iterable[Attachment] = (),
        name: str = "",
        unseen: str = "",
        source: bytes = b"",
        **more: Any,
    ) -> Self:
        """`more` has any of the fields that have defaults."""
        content = clean(content)
        name = clean(name)
        unseen = clean(unseen)
        attachments = tuple(attachments)
        calls = tuple(Call(clean(call.name), clean(call.arguments), call.id) for call in calls)
        text = "\n".join([content, *(f"{call.name} {call.arguments}" for call in calls)])
        letter = "c" if calls else role[0]
        key = digest(letter.encode(), name.encode(), text.encode(), unseen.encode(), *(a.key for a in attachments))
        return cls(role, content, calls, attachments, name, unseen, text, letter, key, source, **more)


@dataclass(frozen=True, eq=False)
class Conversation:
    messages: Sequence[Message]
    tokens: Sequence[int]
    """Of each message, with its framing and attachments."""
    overhead: int = 0
    """Tokens of the request that belong to no message: tool and response schemas, and the opening of the reply."""

    def __len__(self) -> int:
        return len(self.messages)

    @cached_property
    def shape(self) -> str:
        """A letter for each message: system, user, assistant, call or tool result."""
        return "".join([message.letter for message in self.messages])

    @cached_property
    def keys(self) -> list[bytes]:
        return [message.key for message in self.messages]

    @cached_property
    def total(self) -> int:
        return self.overhead + sum(self.tokens)

    @cached_property
    def head(self) -> int:
        """How many system messages it opens with."""
        return len(self.shape) - len(self.shape.lstrip("s"))

    @cached_property
    def history(self) -> int:
        """The tokens of the messages after those."""
        return self.total - self.overhead - sum(self.tokens[: self.head])

    @cached_property
    def question(self) -> int:
        """The index of the newest user message, or -1."""
        return self.shape.rfind("u")

    @cached_property
    def starts(self) -> list[int]:
        """Where each turn starts."""
        return list(self.newest_starts())[::-1]

    def newest_starts(self) -> Iterator[int]:
        """The same from the newest back, for those who need only a few."""
        last = len(self) - 1
        yield from (last - found.start() for found in _TURN.finditer(self.shape[: self.head : -1]))
        yield from [self.head] if self.head <= last else []

    @cached_property
    def turns(self) -> list[Turn]:
        return list(map(range, self.starts, [*self.starts[1:], len(self)]))

    @cached_property
    def callers(self) -> dict[int, tuple[int, Call]]:
        """For each tool result that answers a call: the index of the message that made the call, and the call.

        Clients reuse ids and leave them out. So the unanswered calls of the newest round come first, by id, then any
        earlier call by id, and then the unanswered calls in their order.
        """
        callers: dict[int, tuple[int, Call]] = {}
        by_id: dict[str, tuple[int, Call]] = {}
        unanswered: dict[str, deque[tuple[int, Call]]] = {}
        for index in self.indexes("ct"):
            message = self.messages[index]
            if message.calls:
                unanswered = {}
                for call in message.calls:
                    by_id[call.id] = (index, call)
                    unanswered.setdefault(call.id, deque()).append((index, call))
                continue
            call_id = message.call_id
            if not call_id or call_id not in by_id:
                call_id = next(iter(unanswered), call_id)
            if call_id in unanswered:
                callers[index] = unanswered[call_id].popleft()
                if not unanswered[call_id]:
                    del unanswered[call_id]
            elif call_id in by_id:
                callers[index] = by_id[call_id]
        return callers

    def block(self, index: int) -> range:
        """A call with all its results, or a message alone. Pairing is by position, since clients reuse ids."""
        shape = self.shape
        start = index
        stop = index + 1
        if shape[index] in "us":
            return range(start, stop)
        while shape[start] in "ts" and start > self.head:
            start -= 1
        while stop < len(shape) and shape[stop] in "ts":
            stop += 1
        return range(start, stop)

    def indexes(self, letters: str) -> list[int]:
        return [found.start() for found in re.finditer(f"[{letters}]" if letters[1:] else letters, self.shape)]

    def size(self, indexes: Iterable[int]) -> int:
        return sum(map(self.tokens.__getitem__, indexes))


@dataclass(frozen=True, slots=True)
class Excerpt:
    """The passages of one message's content that stand for the whole of it."""

    index: int
    spans: tuple[Span, ...]
    tokens: int


@dataclass(frozen=True, slots=True)
class Summary:
    """ACM's two older tiers: the entities of the messages in `listed`, and a summary of those in `summarised`.

    A policy says only where and how long. The engine has the texts written, and never stores them with a plan.
    """

    listed: Span
    summarised: Span
    entity_tokens: int
    summary_tokens: int
    entities: str = field(default="", compare=False)
    text: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Note:
    """Text that Winnow adds to the kept message `host`. It holds positions, and is spelled out from the request."""

    kind: Literal["outline", "recall", "summary", "withdrawal"]
    host: int
    tokens: int = field(compare=False)
    after: bool = False
    """As a further part after the host's own text, which then stays in the provider's cache."""
    covers: tuple[Span, ...] = ()
    """The messages that an outline stands for. Those that it neither quotes nor labels, it marks as left out."""
    quoted: tuple[int, ...] = ()
    excerpts: tuple[Excerpt, ...] = ()
    """For those of `quoted` that are not quoted whole."""
    labelled: tuple[int, ...] = ()
    """Given by their opening words alone, or as one line for a tool round."""
    explains: bool = False
    """It opens by saying that the conversation is abridged, and how to ask if the plan has a tag."""
    summary: Summary | None = None

    @property
    def whole(self) -> Sequence[int]:
        """The messages that it quotes in full."""
        if not self.excerpts:
            return self.quoted
        return sorted(set(self.quoted).difference(cut.index for cut in self.excerpts))


@dataclass(frozen=True, slots=True)
class Ask:
    """What a model asked to be shown: messages by their numbers, or whatever matches some words."""

    ranges: tuple[range, ...] = ()
    words: str = ""


@dataclass(frozen=True, slots=True)
class Plan:
    """What is forwarded, and why. Rendering, the audit record and `explain` all read this one value."""

    kept: tuple[int, ...]
    tokens: int
    reason: str
    notes: tuple[Note, ...] = ()
    excerpts: tuple[Excerpt, ...] = ()
    """For those of `kept` that cannot be forwarded whole."""
    why: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Indexes of messages, under the reason each was kept or quoted for."""
    scores: Any = ()
    """Relevance to the question, for each message: a sequence or an array of floats."""
    stubs: Mapping[int, int] = field(default_factory=dict)
    """The tool results among `kept` that are reduced to a stub, each with the stub's tokens."""
    rereads: int = 0
    """How many results that had been abridged this request reads again."""
    tag: str = ""
    """The name of the tag in which the prompt invites the model to ask. Empty if it holds no invitation."""
    withdrawn: bool = False
    """A line at the prompt's end takes the invitation back for this call."""

    @classmethod
    def whole(cls, conversation: Conversation, reason: str) -> "Plan":
        return cls(tuple(range(len(conversation))), conversation.total, reason)

    def changes(self, conversation: Conversation) -> bool:
        return len(self.kept) < len(conversation) or bool(self.notes or self.excerpts or self.stubs)

    def sizes(self, conversation: Conversation) -> list[int]:
        """The tokens that each message takes in its place, without its notes. They are 0 unless it is kept."""
        sizes = [0] * len(conversation)
        for index in self.kept:
            sizes[index] = conversation.tokens[index]
        for index, tokens in self.stubs.items():
            sizes[index] = tokens
        for cut in self.excerpts:
            sizes[cut.index] = cut.tokens
        return sizes

    def whole_messages(self) -> set[int]:
        """The messages that reach the model in full, in their place or quoted."""
        whole = set(self.kept).difference(self.stubs, (cut.index for cut in self.excerpts))
        for note in self.notes:
            whole.update(note.whole)
        return whole


@dataclass(frozen=True, slots=True)
class Edit:
    """How a kept message is to differ from the client's."""

    before: str = ""
    """Goes ahead of the message's own text."""
    after: str = ""
    """Follows the message's content as a text part of its own."""
    content: str | None = None
    """Replaces the message's content, attachments included."""


@dataclass(frozen=True, slots=True)
class Rewrite:
    """A plan spelled out, for a wire format to write."""

    kept: Sequence[int]
    edits: Mapping[int, Edit]
    breakpoints: Sequence[int] = ()
    """Kept messages that end a prefix worth caching, where the provider needs to be told."""
    mark: MarkField = "cache_control"
    mark_ttl: float | None = None
    """Seconds that the breakpoints ask for, if more than the provider's default."""
    marks_only: bool = False
    """Nothing but cache marks differs from the client's request, now or on an earlier turn."""
