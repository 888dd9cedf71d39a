"""What the pipeline needs of an API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.conversation import Message, Rewrite
from gateway.errors import WinnowError
from gateway.jsonio import Fields
from gateway.model import Usage


@dataclass(frozen=True, slots=True)
class Request:
    body: bytes
    fields: Fields
    model: str
    messages: Sequence[Message]
    """At the grain of chat completions, whatever the API, so that a conversation gets the same plan in each."""
    schemas: Sequence[bytes] = ()
    """JSON that takes room in the prompt: tools and response formats."""
    stream: bool = False
    output: int | None = None
    cache_ttl: float | None = None
    marks_cache: bool = False
    """The client sets cache breakpoints itself."""
    history_upstream: bool = False
    hides_usage: bool = False
    """Its stream would report no usage unless Winnow asked."""


@dataclass(slots=True)
class Progress:
    """What a stream has said so far."""

    started: bool = False
    """The first token has come."""
    usage: Usage | None = None
    ended: bool = False
    failed: bool = False


class Wire(Protocol):
    name: str
    path: str
    """Below /v1, and below a route's `base_url`."""

    def parse(self, body: bytes) -> Request:
        """Raises InvalidRequest, naming the field."""

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        """The very bytes that came, if nothing is to change."""

    def usage(self, reply: bytes) -> Usage | None:
        """Of a reply that was not streamed."""

    def follow(self, event: bytes, progress: Progress) -> bool:
        """Notes one server-sent event. True if it does nothing but report usage."""

    def error(self, error: WinnowError) -> bytes: ...

    def error_event(self, error: WinnowError) -> bytes:
        """Ends a stream in a way that makes the API's own SDK raise."""
