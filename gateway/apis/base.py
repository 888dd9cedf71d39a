"""A request as Winnow has read it, and what Winnow needs of an API's wire format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from gateway.conversation import MarkField, Message, Rewrite
from gateway.errors import WinnowError
from gateway.jsonio import Fields
from gateway.models.model import Usage

Json = dict[str, Any]

ANTHROPIC: MarkField = "cache_control"
OPENAI: MarkField = "prompt_cache_breakpoint"
MARK_FIELDS = (ANTHROPIC, OPENAI)
# The types of the parts that hold Claude's signed thinking.
THINKING = ("thinking", "redacted_thinking")


@dataclass(frozen=True, slots=True)
class Mark:
    """A cache breakpoint: Anthropic's `cache_control`, or OpenAI's `prompt_cache_breakpoint`."""

    field: MarkField
    value: Json


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class WireMessage(Message):
    """A message, with what a wire format needs to know of it without reading its source again."""

    marks: tuple[Mark, ...] = ()
    markable: tuple[MarkField, ...] = MARK_FIELDS
    """The kinds of mark that it can carry."""
    signed: bool = False
    """It holds Claude's thinking, whose signature covers all that came before it."""
    loads: tuple[str, ...] = ()
    """The names of the deferred tools that it brings into the prompt."""
    citable: bool = False
    """It holds a document or a search result, which citations name by their positions in the request."""
    cites: bool = False
    """It holds such a citation, or a document that invites one."""


@dataclass(frozen=True, slots=True)
class Marks:
    """The client's own cache breakpoints."""

    placed: Sequence[tuple[int, Mark]] = ()
    """In the prompt's order, by message. Tools come before the first message and the request's own after the last."""
    ttl: float | None = None
    declined: bool = False
    """The client has turned the provider's own breakpoint off and set none, and so wants no caching."""


@dataclass(frozen=True, slots=True)
class Request:
    body: bytes
    fields: Fields
    model: str
    messages: Sequence[WireMessage]
    """At the grain of chat completions, whatever the API, so that a conversation gets the same plan in each."""
    schemas: Sequence[bytes] = ()
    """JSON that takes room in the prompt: tools and response formats."""
    stream: bool = False
    output: int | None = None
    marks: Marks = Marks()
    history_upstream: bool = False
    """The provider holds or rewrites the history, so the messages go as they came."""
    stored: bool = False
    """The provider keeps the prompt with its response, and the client may go on from that by its id."""
    hides_usage: bool = False
    """Its stream would report no usage unless Winnow asked."""
    can_ask: bool = True
    """The reply is free text that the gateway may take as an ask, and follow with another call."""
    compacts: bool = False
    """The API itself says that the client wants a summary to stand for its history."""
    service_tier: str = ""
    server_tools: bool = False
    """The provider may run tools of its own, such as web search, whose results count in the usage it reports."""
    remedy: Literal["drop_block", "strip"] | None = None
    """For signed thinking, once the upstream has refused the request without it."""

    @property
    def cache_ttl(self) -> float | None:
        return self.marks.ttl

    @property
    def marks_cache(self) -> bool:
        """The client sets cache breakpoints itself."""
        return bool(self.marks.placed)

    @property
    def signed(self) -> bool:
        return any(message.signed for message in self.messages)


@dataclass(slots=True)
class Progress:
    """What a stream has said so far."""

    started: bool = False
    """The first token has come."""
    usage: Usage | None = None
    complete: bool = False
    """The answer is whole. Usage may follow, but a stream that closes cleanly now has not broken off."""
    ended: bool = False
    """The last event has come."""
    failed: bool = False


class Wire(Protocol):
    name: str
    path: str
    """Below /v1, and below a route's `base_url`."""

    def parse(self, body: bytes) -> Request:
        """Raises InvalidRequest, naming the field."""

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        """The very bytes that came, if nothing is to change."""

    def headers(
        self, request: Request, rewrite: Rewrite | None, model: str, own: Mapping[str, str]
    ) -> Mapping[str, str]:
        """The client's own, with any that the rendered body needs."""
        return own

    def mend(self, request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
        """The request to try next, if the upstream has refused something that Winnow may have caused."""

    def usage(self, reply: bytes) -> Usage | None:
        """Of a reply that was not streamed."""

    def follow(self, event: bytes, progress: Progress) -> bool:
        """Notes one server-sent event. True if it does nothing but report usage."""

    def error(self, error: WinnowError) -> bytes: ...

    def error_event(self, error: WinnowError) -> bytes:
        """Ends a stream in a way that makes the API's own SDK raise."""
