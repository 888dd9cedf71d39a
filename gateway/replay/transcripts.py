"""A conversation as the series of requests that its client sent."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gateway import jsonio
from gateway.apis import RESPONSES, WIRES
from gateway.apis.base import Request, Wire
from gateway.conversation import Message, digest
from gateway.models.model import Usage

NO_MODEL = "(none)"
# A request is known again in a later one by this many messages before its last, which a client may rewrite.
_ANCHOR = 8
_WIRES = {wire.name: wire for wire in WIRES}


@dataclass(frozen=True, slots=True)
class SavedRequest:
    """A request in a file, with what the file says of its reply. The parts of its body are kept as JSON."""

    place: str
    """The file, and where in it."""
    api: str
    model: str | None
    fields: jsonio.Fields
    """The body without the model and the messages."""
    messages: Sequence[bytes]
    reply: Sequence[bytes] = ()
    time: float | None = None
    usage: Usage | None = None
    output_tokens: int | None = None
    repeated: bool = False
    """Another file has it too, as when a session was forked. It was sent, and paid for, only once."""

    @property
    def wire(self) -> Wire:
        return _WIRES[self.api]

    def body(self, model: str | None = None) -> bytes:
        key = "input" if self.wire is RESPONSES else "messages"
        name = jsonio.dumps(model or self.model or NO_MODEL)
        return jsonio.join_object({"model": name, **self.fields, key: jsonio.join_array(self.messages)})

    def parse(self) -> Request:
        return self.wire.parse(self.body())

    def parse_reply(self) -> Sequence[Message]:
        return replace(self, fields={}, messages=self.reply).parse().messages if self.reply else ()


@dataclass(frozen=True)
class Snapshot:
    """A conversation as it stood at one moment: an exported chat, a list of messages, or a line of a request log."""

    whole: SavedRequest
    replies: Sequence[range]
    """Where the model's replies are among its messages."""
    times: Sequence[float | None] = ()
    """When each message was written, if the file says."""
    original: Any = None
    """The request as a dict, or the messages as a list if the file has no more than those."""

    def parse(self) -> Request:
        """The whole of it, and a request just as the file has it."""
        if not isinstance(self.original, dict):
            return self.whole.parse()
        return self.whole.wire.parse(jsonio.dumps({**self.original, "model": self.whole.model or NO_MODEL}))

    def request_before(self, reply: range) -> SavedRequest:
        whole = self.whole
        if not reply:
            return replace(whole, time=self.times[-1]) if self.times else whole
        return SavedRequest(
            whole.place,
            whole.api,
            whole.model,
            whole.fields,
            whole.messages[: reply.start],
            whole.messages[reply.start : reply.stop],
            time=self.times[reply.start - 1] if self.times else None,
        )


@dataclass
class Transcript:
    requests: list[SavedRequest] = field(default_factory=list)
    """In the order in which they were sent. Each usually extends the one before."""
    agent: str | None = None
    """The coding agent whose log this is. Such a log leaves out the agent's own prompt and tools."""


def is_from_model(message: Any) -> bool:
    """In Responses, reasoning and calls are items with no role."""
    if not isinstance(message, dict):
        return False
    kind = str(message.get("type"))
    return message.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def find_replies(messages: Sequence[Any]) -> list[range]:
    """A request was sent before each. If the last message has no reply yet, an empty range stands for that one."""
    replies: list[range] = []
    prompted = False
    for index, message in enumerate(messages):
        if not is_from_model(message):
            prompted = prompted or message.get("role") not in ("system", "developer")
        elif replies and replies[-1].stop == index:
            replies[-1] = range(replies[-1].start, index + 1)
        elif prompted:
            replies.append(range(index, index + 1))
    if not replies or replies[-1].stop < len(messages):
        replies.append(range(len(messages), len(messages)))
    return replies


def link(snapshots: Iterable[Snapshot]) -> Iterator[Transcript]:
    """In a request log each line repeats its conversation so far. This gives each request once, by conversation."""
    transcripts: list[Transcript] = []
    by_anchor: dict[bytes, Transcript] = {}
    for snapshot in snapshots:
        transcript, new = _continued(snapshot, by_anchor)
        if transcript is None:
            transcript = Transcript()
            transcripts.append(transcript)
        transcript.requests += new
        by_anchor[_anchor(new[-1])] = transcript
    return iter(transcripts)


def _continued(snapshot: Snapshot, by_anchor: dict[bytes, Transcript]) -> tuple[Transcript | None, list[SavedRequest]]:
    """The transcript that the snapshot continues, if any, and the requests that it adds."""
    *earlier, last = snapshot.replies
    new = [snapshot.request_before(last)]
    for reply in reversed(earlier):
        request = snapshot.request_before(reply)
        anchor = _anchor(request) if by_anchor else b""
        if anchor in by_anchor:
            transcript = by_anchor[anchor]
            _add_reply(transcript, anchor, request.reply)
            return transcript, new[::-1]
        new.append(request)
    return None, new[::-1]


def _add_reply(transcript: Transcript, anchor: bytes, reply: Sequence[bytes]) -> None:
    """A logged request's reply is first seen in the request after it."""
    last = transcript.requests[-1]
    if not last.reply and _anchor(last) == anchor:
        transcript.requests[-1] = replace(last, reply=reply)


def _anchor(request: SavedRequest) -> bytes:
    """Blind to system messages, which some clients change in every request."""
    *before, last = request.parse().messages
    keys = [message.key for message in before[-_ANCHOR:] if message.role != "system"]
    return digest(*keys or [last.key])
