"""A call to an upstream, and its reply."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

Headers = Sequence[tuple[bytes, bytes]]


@dataclass(frozen=True, slots=True)
class Outbound:
    path: str
    """Below the route's `base_url`, with any query."""
    headers: Mapping[str, str]
    """The client's, by lower-case name. The upstream decides which of them to send on."""
    body: bytes
    method: str = "POST"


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
