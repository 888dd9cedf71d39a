"""Passing an upstream's reply to the client, as it comes."""

import re
from collections.abc import Awaitable, Callable

from gateway.apis.base import Progress, Wire
from gateway.errors import UpstreamError
from gateway.models.model import Usage
from gateway.proxy.exchange import Exchange
from gateway.proxy.transports.base import Reply

Settle = Callable[[Usage | None], Awaitable[None]]

# An event can hold a whole generated image. One longer than this is taken never to end.
MAX_EVENT = 2**26

_BLANK = b" \t\r\n\xef\xbb\xbf"
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Events:
    """Cuts a stream into whole events. Only those are sent on, so that an error event can follow at any point."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        rest, start, events = self.rest, 0, []
        searched = max(0, len(rest) - 2)
        rest += chunk
        while found := _EVENT_END.search(rest, max(start, searched)):
            events.append(bytes(rest[start : found.end()]))
            start = found.end()
        del rest[:start]
        if len(rest) > MAX_EVENT:
            raise UpstreamError("The upstream sent a stream that is not server-sent events.")
        return events


async def relay(exchange: Exchange, wire: Wire, reply: Reply, hide_usage: bool, settle: Settle) -> None:
    """`settle` is called for an accepted request before the client sees the end, and so before its next request."""
    _check_head(reply)
    # The SDKs read a stream whatever its content type, so some servers get that wrong.
    if reply.status < 300 and (reply.streamed or (exchange.facts.stream and not _says_json(reply))):
        await _stream(exchange, wire, reply, hide_usage, settle)
        return
    body = await reply.read()
    if reply.status < 300:
        # No stricter than this: some servers write -Infinity, and their clients accept it.
        if not (body.lstrip(_BLANK).startswith(b"{") and body.rstrip().endswith(b"}")):
            raise UpstreamError("The upstream's reply is not JSON. Check its route's `base_url`.")
        exchange.facts.ttft_ms = exchange.elapsed_ms()
        await settle(wire.usage(body))
    await exchange.answer(reply.status, reply.headers, body)


async def relay_raw(exchange: Exchange, reply: Reply) -> None:
    """For a reply that Winnow has no need to read."""
    _check_head(reply)
    await exchange.start(reply.status, reply.headers)
    async for chunk in reply.chunks():
        await exchange.write(chunk)
    exchange.facts.status = reply.status
    await exchange.write(b"", more=False)


def _says_json(reply: Reply) -> bool:
    return any(name == b"content-type" and b"json" in value for name, value in reply.headers)


def _check_head(reply: Reply) -> None:
    if not all(_NAME.fullmatch(name) and not _CONTROL.search(value) for name, value in reply.headers):
        raise UpstreamError("The upstream garbled the headers of its reply.")
    # A client that was shown a redirect would follow it with its keys, and around the gateway.
    if reply.status // 100 not in (2, 4, 5):
        raise UpstreamError(
            f"The upstream answered with status {reply.status}, and Winnow follows no redirect. "
            "Give its route the final `base_url`."
        )


async def _stream(exchange: Exchange, wire: Wire, reply: Reply, hide_usage: bool, settle: Settle) -> None:
    facts, progress, events, settled = exchange.facts, Progress(), Events(), False

    async def conclude(error: UpstreamError | None) -> None:
        nonlocal settled
        if not settled:
            settled = True
            facts.status, facts.error = (error.status, error.code) if error else (reply.status, None)
            await settle(progress.usage)
            exchange.record()

    async def forward(whole: list[bytes]) -> None:
        shown = [event for event in whole if not (wire.follow(event, progress) and hide_usage)]
        if progress.started and facts.ttft_ms is None:
            facts.ttft_ms = exchange.elapsed_ms()
        if progress.ended or progress.failed:
            await conclude(UpstreamError("The upstream sent an error event.") if progress.failed else None)
        if shown:
            await exchange.write(b"".join(shown))

    try:
        await exchange.start(reply.status, reply.headers)
        async for chunk in reply.chunks():
            await forward(events.feed(chunk))
        # The last event may lack its blank line.
        wire.follow(bytes(events.rest), progress)
        if not (progress.ended or progress.failed or progress.complete):
            raise UpstreamError("The upstream ended its stream before the answer was complete.")
        await forward([bytes(events.rest)])
        await conclude(None)
    except UpstreamError as error:
        if not settled:
            await conclude(error)
            await exchange.write(wire.error_event(error))
    finally:
        # The client has left, but the upstream has read the prompt and will charge for it.
        if not settled:
            await settle(progress.usage)
    await exchange.write(b"", more=False)
