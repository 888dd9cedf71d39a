"""One reply for the client out of one or more upstream calls, with the model's asks taken out. There is no I/O here.

An event waits until text or a tool call shows that the reply is no ask, and then passes as the bytes that came.
When an ask is complete, whatever still waits is dropped, and the next call carries on where the client is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gateway import jsonio
from gateway.apis.asks import Scanner, merged_asks, split_asks
from gateway.apis.base import Json
from gateway.apis.fields import encode_event, event_data, reply_data
from gateway.conversation import Ask

# Stands for a reply that was only an ask, when no further call may be made. Providers refuse an empty message.
UNANSWERED = "[The model asked for earlier messages of this conversation, and they could not be sent.]"

Slot = tuple[Json, str]
"""An object of a reply, and its field that holds some of the answer's text."""


class EventKind(Enum):
    WAITS = auto()
    """It opens the reply or a block, or is signed reasoning: of use only if this call is the one that answers."""
    FOLLOWS = auto()
    """It waits only if something ahead of it does."""
    REASONS = auto()
    """Unsigned reasoning, which may be shown whichever call answers."""
    CLOSES = auto()
    """It ends a block of text."""
    CALLS = auto()
    """It starts a tool call."""
    ENDS = auto()
    FAILS = auto()


_FINAL = (EventKind.CALLS, EventKind.ENDS, EventKind.FAILS)
_AFTER_TEXT = (EventKind.CLOSES, *_FINAL)


@dataclass(slots=True)
class Event:
    data: Json
    kind: EventKind = EventKind.FOLLOWS
    slots: Sequence[Slot] = ()
    reasoning: str = ""
    source: bytes = b""
    """The event as it came. Empty for one that Winnow made or changed."""

    @property
    def text(self) -> str:
        return "".join([holder[name] for holder, name in self.slots])

    def set(self, holder: Json, name: str, value: object) -> None:
        """Sets a field of `data`, or of an object inside it."""
        if holder.get(name) != value:
            holder[name] = value
            self.source = b""

    def set_text(self, text: str) -> None:
        for holder, name in self.slots:
            self.set(holder, name, text)
            text = ""


class Stitcher(ABC):
    """Serves one request. For each upstream call: `begin`, then `feed` its events or give its body to `whole`."""

    def begin(self, tag: str, may_ask: bool) -> None:
        """Without `may_ask`, a tag is removed and nothing more. With an empty `tag`, all text passes."""
        self.ask: Ask | None = None
        """Set once the model has asked. The rest of this call is then of no use."""
        self.started = False
        """The client has been given a token of this call."""
        self._tag = tag
        self._may_ask = may_ask
        self._scanner = Scanner(tag)
        self._held: list[Event] = []
        self._live = False
        self._edited = False
        self._answered = False
        self._unanswered = False
        self._output: list[str] = []
        # Of the current block of text: what the client has, what it may have next, and the held events that brought it.
        self._said: list[str] = []
        self._ready = ""
        self._carriers: list[Event] = []

    @property
    def output(self) -> str:
        """The text and the reasoning that this call has produced."""
        return "".join(self._output)

    @property
    def holding(self) -> bool:
        """The client is waiting for Winnow, and not only for the upstream."""
        return not self._live or bool(self._held)

    @property
    def has_spare_text(self) -> bool:
        """A held event ends in what may be a tag, but starts with text that is none."""
        return bool(self._ready.strip())

    def feed(self, source: bytes) -> list[bytes]:
        """Takes one server-sent event, and returns the events that the client may now have."""
        if self.ask:
            return []
        data = event_data(source)
        event = self._read(data) if data else Event(data, EventKind.ENDS if b"data:" in source else EventKind.FOLLOWS)
        event.source = source
        return self._take(event)

    def spare_text(self) -> list[bytes]:
        """For when the upstream pauses: splits the held text, so that only what may be a tag goes on waiting."""
        self._place_text()
        return self._release()

    def finish(self) -> list[bytes]:
        """For a stream that stops without its last event."""
        return [] if self.ask else self._take(Event({}, EventKind.FAILS))

    def whole(self, body: bytes) -> bytes:
        """A reply that was not streamed, without its tags. Empty if the model asked."""
        if not self._tag or self._tag.lower().encode() not in body.lower():
            return body
        reply = reply_data(body)
        parts = list(self._parts(reply))
        self._output = [part.reasoning + part.text for part in parts]
        asks: list[Ask] = []
        called = False
        for part in parts:
            called = called or part.kind is EventKind.CALLS
            text, found = split_asks(part.text, self._tag)
            if not called:
                asks += found
            if text != part.text:
                self._edited = True
                part.set_text(text)
        if asks and self._may_ask:
            self.ask = merged_asks(asks)
            return b""
        if not self._edited:
            return body
        if not (called or any(part.text.strip() for part in parts)):
            next(part for part in parts if part.slots).set_text(UNANSWERED)
        self._tidy(reply)
        return jsonio.dumps(reply)

    def _take(self, event: Event) -> list[bytes]:
        kind = event.kind
        text = event.text
        self._output.append(event.reasoning + text)
        self._held.append(event)
        if text:
            self._carriers.append(event)
        for piece in self._scanner.feed(text, last=kind in _AFTER_TEXT):
            if isinstance(piece, str):
                self._ready += piece
            elif self._may_ask and kind is not EventKind.FAILS:
                self.ask = piece
                return self._interrupt()
        if kind is EventKind.CALLS:
            self._may_ask = False
            self._answered = True
        if kind is EventKind.WAITS:
            self._live = False
        if kind in _AFTER_TEXT:
            return self._end_text(kind)
        if self._scanner.held or not (self._live or kind is EventKind.REASONS or self._ready.strip()):
            return []
        self._place_text()
        return self._release()

    def _end_text(self, kind: EventKind) -> list[bytes]:
        emptied = self._scanner.removed and not (self._said or self._ready.strip())
        if emptied and self._answered:
            self._ready = ""
            self._drop_block()
        elif emptied:
            self._ready = UNANSWERED
            self._unanswered = True
        shown = kind in _FINAL or self._live or bool(self._ready.strip())
        self._place_text()
        self._scanner = Scanner(self._tag)
        released = self._release() if shown else []
        self._said = []
        return released

    def _place_text(self) -> None:
        """Makes the held events carry exactly the text that is ready."""
        ready = self._ready
        carriers = self._carriers
        if ready != "".join([event.text for event in carriers]):
            self._edited = True
            for event in carriers:
                event.set_text("")
                self._drop_logprobs(event)
            if carriers:
                carriers[0].set_text(ready)
            else:
                self._held.insert(0, self._delta(ready))
        if ready:
            self._said.append(ready)
            self._answered = self._answered or not ready.isspace()
        self._ready = ""
        self._carriers = []

    def _release(self) -> list[bytes]:
        held = self._held
        self._held = []
        self._live = True
        self.started = self.started or self._answered or any(event.reasoning for event in held)
        return self._written(held)

    def _interrupt(self) -> list[bytes]:
        """Brings what the client has of this call to an orderly end, short of ending the reply."""
        events = []
        text = "".join(self._said)
        if text:
            rest = self._ready + _separator(text + self._ready)
            text += rest
            events.append(self._delta(rest))
        self._ready = ""
        return self._written(events) + self._written(self._closing(text))

    def _written(self, events: list[Event]) -> list[bytes]:
        written = []
        for event in events:
            if event.data and self._relay(event):
                written.append(event.source or encode_event(event.data))
            elif event.source and not event.data:
                written.append(event.source)
        return written

    @abstractmethod
    def _read(self, data: Json) -> Event:
        """What an event of the stream is."""

    @abstractmethod
    def _parts(self, reply: Json) -> Iterable[Event]:
        """The reasoning, texts and tool calls of a whole reply, in their order."""

    @abstractmethod
    def _delta(self, text: str) -> Event:
        """Adds text to the current block."""

    @abstractmethod
    def _closing(self, text: str) -> list[Event]:
        """Ends whatever blocks the client has open. `text` is all that the open block of text holds."""

    @abstractmethod
    def _relay(self, event: Event) -> bool:
        """Fits an event to what the client has had. False if it is to be left out."""

    def _drop_logprobs(self, event: Event) -> None:  # noqa: B027
        """They would spell out the text that was removed."""

    def _drop_block(self) -> None:  # noqa: B027
        """The current block held only a tag. An API that refuses an empty one must leave it out."""

    def _tidy(self, reply: Json) -> None:  # noqa: B027
        """Does both of those for a whole reply that a tag was removed from."""


def _separator(text: str) -> str:
    """Lets the next call's answer start a paragraph, outside any code fence that the tag was in."""
    if text.count("```") % 2:
        return "```\n\n" if text.endswith("\n") else "\n```\n\n"
    newlines = len(text) - len(text.rstrip("\n"))
    return "\n" * max(0, 2 - newlines)
