"""Passing an upstream's reply to the client, as it comes."""

import re
from collections.abc import Callable

from gateway.errors import UpstreamError
from gateway.exchange import Exchange
from gateway.model import Usage
from gateway.upstream.base import Reply
from gateway.wire.base import Progress, Wire

Settle = Callable[[Usage | None], None]

_EVENT_END = re.compile(rb"\r?\n\r?\n")


async def relay(exchange: Exchange, wire: Wire, reply: Reply, hide_usage: bool, settle: Settle) -> None:
    """`settle` is called for an accepted request before the client sees the end, and so before its next request."""
    if reply.streamed and reply.status < 300:
        await _stream(exchange, wire, reply, hide_usage, settle)
        return
    body = await reply.read()
    if reply.status < 300:
        exchange.facts.ttft_ms = exchange.elapsed_ms()
        settle(wire.usage(body))
    await exchange.answer(reply.status, reply.headers, body)


async def _stream(exchange: Exchange, wire: Wire, reply: Reply, hide_usage: bool, settle: Settle) -> None:
    facts, progress, pending, settled = exchange.facts, Progress(), b"", False
    await exchange.start(reply.status, reply.headers)
    try:
        async for chunk in reply.chunks():
            # Only whole events are sent on, so that an error event can follow at any point.
            pending, start, events = pending + chunk, 0, []
            for found in _EVENT_END.finditer(pending):
                event, start = pending[start : found.end()], found.end()
                if not (wire.follow(event, progress) and hide_usage):
                    events.append(event)
            pending = pending[start:]
            if progress.started and facts.ttft_ms is None:
                facts.ttft_ms = exchange.elapsed_ms()
            if (progress.ended or progress.failed) and not settled:
                facts.status, facts.error = (502, UpstreamError.code) if progress.failed else (reply.status, None)
                settled = True
                settle(progress.usage)
            if events:
                await exchange.write(b"".join(events))
        wire.follow(pending, progress)
        if not (progress.ended or progress.failed):
            raise UpstreamError("The upstream ended its stream before the answer was complete.")
        facts.status = facts.status if settled else reply.status
    except UpstreamError as error:
        if not settled:
            facts.status, facts.error, pending = error.status, error.code, wire.error_event(error)
    finally:
        if not settled:
            settle(progress.usage)
    await exchange.write(pending, more=False)
