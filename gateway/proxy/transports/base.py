"""A call to an upstream, the key that it is made with, and its reply."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.apis import wire_at
from gateway.apis.base import Wire

Headers = Sequence[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
EVENTS = (b"content-type", b"text/event-stream")
DONE = b"data: [DONE]\n\n"

KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# Local servers take placeholders such as "x" or "ollama", and to hide those would garble their errors.
_SHORTEST_SECRET = 8


@dataclass(frozen=True, slots=True)
class Outbound:
    path: str
    """Below the route's `base_url`, with any query."""
    headers: Mapping[str, str]
    """The client's, by lower-case name. The upstream decides which of them to send on."""
    body: bytes
    method: str = "POST"

    @property
    def api(self) -> str:
        """The path without its query."""
        return self.path.partition("?")[0]

    @property
    def wire(self) -> Wire:
        """Whose shape its errors have."""
        return wire_at(self.path)


class Reply(Protocol):
    """Reading raises UpstreamError if the upstream breaks off or goes quiet."""

    status: int
    headers: Headers
    """Those that the client should see."""
    streamed: bool
    """The body is server-sent events."""

    def chunks(self) -> AsyncIterator[bytes]: ...

    async def read(self) -> bytes:
        """The whole body, as often as it is asked for."""

    def close(self) -> None:
        """Cancels the call if it is still running."""


@dataclass(slots=True)
class WholeReply:
    """A reply that is complete before anyone reads it."""

    body: bytes
    status: int = 200
    headers: Headers = (JSON,)
    streamed: bool = False

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self.body

    async def read(self) -> bytes:
        return self.body

    def close(self) -> None:
        pass


def callers_key(headers: Mapping[str, str]) -> str | None:
    value = next((headers[name] for name in KEY_HEADERS if headers.get(name)), "")
    scheme, _, rest = value.partition(" ")
    key = rest if scheme.lower() == "bearer" else value
    return key.strip() or None


def without_key(text: bytes, key: str | None) -> bytes:
    return text.replace(key.encode(), b"[key]") if key and len(key) >= _SHORTEST_SECRET else text
