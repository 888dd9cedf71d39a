"""Making a planned call. A transport gives a response as a value, and wraps another to add one concern to it.

Retrying(Metering(Forwarding)) mends what it can, counts every call that it makes, and reads each reply into events.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from gateway import jsonio
from gateway.apis.base import Progress, Request, Wire
from gateway.apis.fields import event_data
from gateway.config.routes import Target
from gateway.errors import UpstreamError
from gateway.models.catalog import Catalog
from gateway.models.model import Bill
from gateway.proxy.planner import Planned, Planner
from gateway.proxy.transports.base import Headers, Reply
from gateway.proxy.transports.dispatch import Upstreams
from gateway.pruner import Options, Pruned

# An event can hold a whole generated image. One longer than this is taken never to end.
MAX_EVENT = 2**26

_BLANK = b" \t\r\n\xef\xbb\xbf"
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")

RETRIES = 3
# Some upstreams refuse a prompt inside a 200 stream, just after its opening events. Those events wait for the first
# token, but no longer than this many seconds: a model may think for minutes, and the client needs to hear something.
OPENING_WAIT = 2.0
# The stream for a prompt of fewer tokens than this is not held at all.
FITS_ANY_WINDOW = 500


@dataclass(frozen=True, slots=True)
class Batch:
    """Whole server-sent events that arrived together, and that go to the client in one write."""

    events: list[bytes]
    started: bool = False
    """The answer's first token is among them, or came before."""
    last: bool = False
    """They end the answer, well or with an error event."""


async def _nothing_to_close() -> None:
    pass


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Headers
    body: bytes = b""
    """Of a response that is not streamed."""
    stream: AsyncIterator[Batch] | None = None
    """Raises UpstreamError if the upstream breaks off."""
    progress: Progress = field(default_factory=Progress)
    """What the reply has said so far."""
    planned: Planned | None = None
    """The call that this answers. After a retry, that is not the one that the caller gave."""
    close: Callable[[], Awaitable[None]] = _nothing_to_close
    """Cancels the call if it still runs. It may be called twice."""


class Transport(Protocol):
    async def send(self, planned: Planned) -> Response:
        """An upstream's refusal is a response. Raises UpstreamError if it gave none."""


class Events:
    """Cuts a stream into whole events. Only those are sent on, so that an error event can follow at any point."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        # A blank line may have begun in the chunk before.
        searched = max(0, len(self.rest) - 2)
        self.rest += chunk
        events = []
        start = 0
        for blank_line in _EVENT_END.finditer(self.rest, searched):
            events.append(bytes(self.rest[start : blank_line.end()]))
            start = blank_line.end()
        del self.rest[:start]
        if len(self.rest) > MAX_EVENT:
            raise UpstreamError("The upstream sent a stream that is not server-sent events.")
        return events


@dataclass(frozen=True, slots=True)
class Forwarding:
    """The innermost transport: one call, to the route's upstream."""

    upstreams: Upstreams
    target: Target
    wire: Wire

    async def send(self, planned: Planned) -> Response:
        reply = await self.upstreams.send(self.target, planned.outbound)
        try:
            return await self._read(reply, planned)
        except BaseException:
            reply.close()
            raise

    async def _read(self, reply: Reply, planned: Planned) -> Response:
        _check_head(reply)
        progress = Progress()
        accepted = reply.status < 300
        # The SDKs read a stream whatever its content type, so some servers get that wrong.
        if accepted and (reply.streamed or (planned.pruned.request.stream and not _says_json(reply))):
            stream = self._stream(reply, progress, planned.hides_usage)
            return Response(reply.status, reply.headers, b"", stream, progress, planned, _closer(reply))
        body = await reply.read()
        if accepted:
            # No stricter than this: some servers write -Infinity, and their clients accept it.
            if not (body.lstrip(_BLANK).startswith(b"{") and body.rstrip().endswith(b"}")):
                raise UpstreamError("The upstream's reply is not JSON. Check its route's `base_url`.")
            progress = Progress(started=True, usage=self.wire.usage(body), complete=True, ended=True)
        return Response(reply.status, reply.headers, body, None, progress, planned, _closer(reply))

    async def _stream(self, reply: Reply, progress: Progress, hides_usage: bool) -> AsyncIterator[Batch]:
        def batch_of(events: list[bytes]) -> Batch:
            shown = []
            for event in events:
                only_usage = self.wire.follow(event, progress)
                if not (only_usage and hides_usage):
                    shown.append(event)
            return Batch(shown, progress.started, progress.ended or progress.failed)

        splitter = Events()
        async for chunk in reply.chunks():
            yield batch_of(splitter.feed(chunk))
        # The last event may lack its blank line.
        rest = batch_of([bytes(splitter.rest)] if splitter.rest else [])
        if not (rest.last or progress.complete):
            raise UpstreamError("The upstream ended its stream before the answer was complete.")
        yield replace(rest, last=True)


def unread(reply: Reply) -> Response:
    """For a reply that Winnow has no need to read. Its chunks pass for events."""

    async def stream() -> AsyncIterator[Batch]:
        async for chunk in reply.chunks():
            yield Batch([chunk])

    try:
        _check_head(reply)
    except UpstreamError:
        reply.close()
        raise
    return Response(reply.status, reply.headers, stream=stream(), close=_closer(reply))


def _closer(reply: Reply) -> Callable[[], Awaitable[None]]:
    async def close() -> None:
        reply.close()

    return close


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


@dataclass(slots=True)
class Attempt:
    """One call that was made for a request."""

    planned: Planned
    response: Response | None = None
    """None if the upstream gave none."""
    bill: Bill | None = None
    """None unless the upstream accepted the call."""

    @property
    def accepted(self) -> bool:
        """The upstream has read the prompt, and will charge for it even if nobody waits for the answer."""
        if self.response is None or self.response.status >= 300:
            return False
        progress = self.response.progress
        return progress.started or progress.usage is not None or not progress.failed


class Metering:
    """Lists every call in `attempts`, and settles each that is accepted.

    That is done before a call's last events go on, so the client's next request finds this one's plan.
    """

    def __init__(self, inner: Transport, planner: Planner, catalog: Catalog) -> None:
        self.attempts: list[Attempt] = []
        self._inner = inner
        self._planner = planner
        self._catalog = catalog

    async def send(self, planned: Planned) -> Response:
        attempt = Attempt(planned)
        self.attempts.append(attempt)
        response = await self._inner.send(planned)
        attempt.response = response
        if response.stream is None:
            await self._close(attempt)
            return response
        return replace(response, stream=self._metered(attempt, response.stream), close=lambda: self._close(attempt))

    async def close(self) -> None:
        """Ends whichever calls are still open."""
        for attempt in self.attempts:
            await self._close(attempt)

    async def _metered(self, attempt: Attempt, stream: AsyncIterator[Batch]) -> AsyncIterator[Batch]:
        async for batch in stream:
            if batch.last:
                await self._settle(attempt)
            yield batch

    async def _close(self, attempt: Attempt) -> None:
        if attempt.response:
            await attempt.response.close()
            await self._settle(attempt)

    async def _settle(self, attempt: Attempt) -> None:
        if attempt.bill or not (attempt.response and attempt.accepted):
            return
        target = self._planner.target
        pruned = attempt.planned.pruned
        usage = attempt.response.progress.usage
        if usage and not pruned.request.history_upstream:
            self._catalog.observe(self._planner.sent(pruned), usage)
        attempt.bill = self._planner.settle(pruned, None if target.shadow else usage)
        # The conversation's next request may go to another worker.
        if pruned.lineage:
            await self._planner.store.share()


@dataclass(frozen=True, slots=True)
class Refusal:
    status: int
    body: bytes


@dataclass(frozen=True, slots=True)
class Retrying:
    """Sends a call again when the upstream's refusal is one that Winnow can mend. The client retries the rest."""

    inner: Transport
    planner: Planner
    catalog: Catalog

    async def send(self, planned: Planned) -> Response:
        retries = 0 if self.planner.target.shadow else RETRIES
        for _ in range(retries):
            response = await self.inner.send(planned)
            refusal = Refusal(response.status, response.body) if response.status >= 400 else None
            if response.stream is not None and _may_overflow(planned.pruned):
                response, refusal = await _look_ahead(response, response.stream)
            mended = await self._mend(planned.pruned, refusal) if refusal else None
            if mended is None:
                return response
            await response.close()
            planned = mended
        return await self.inner.send(planned)

    async def _mend(self, pruned: Pruned, refusal: Refusal) -> Planned | None:
        planner = self.planner
        request = pruned.request
        if refusal.status in (400, 422):
            mended = planner.wire.mend(request, pruned.rewrite, refusal.body)
            if mended:
                return await self._plan(pruned, mended, pruned.options)
        if not _may_shorten(pruned):
            return None
        model = self.catalog.overflowed(planner.sent(pruned), refusal.status, refusal.body)
        if model is None:
            return None
        return await self._plan(pruned, request, replace(pruned.options, model=model))

    async def _plan(self, refused: Pruned, request: Request, options: Options) -> Planned:
        pruner = self.planner.pruner
        return await self.planner.plan_with(request, options, lambda: pruner.plan_retry(refused, request, options))


def _may_overflow(pruned: Pruned) -> bool:
    return pruned.plan.tokens >= FITS_ANY_WINDOW and _may_shorten(pruned)


def _may_shorten(pruned: Pruned) -> bool:
    return pruned.options.policy.algorithm != "off" and not pruned.request.history_upstream


async def _look_ahead(response: Response, stream: AsyncIterator[Batch]) -> tuple[Response, Refusal | None]:
    """Reads up to the stream's first token. Gives the response with nothing lost, and any error that came instead."""
    opening: list[Batch] = []
    give_up = time.monotonic() + OPENING_WAIT

    async def read_opening() -> None:
        async for batch in stream:
            opening.append(batch)
            if batch.started or batch.last or time.monotonic() >= give_up:
                return

    # A task, since a time-out inside the stream would end it.
    reading = asyncio.create_task(read_opening())
    reading.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def replayed() -> AsyncIterator[Batch]:
        while opening:
            yield opening.pop(0)
        await reading
        while opening:
            yield opening.pop(0)
        async for batch in stream:
            yield batch

    async def close() -> None:
        reading.cancel()
        await response.close()

    try:
        await asyncio.wait([reading], timeout=OPENING_WAIT)
    except asyncio.CancelledError:
        reading.cancel()
        raise
    refused = reading.done() and response.progress.failed and not response.progress.started
    return replace(response, stream=replayed(), close=close), _refusal_in(opening[-1]) if refused else None


def _refusal_in(batch: Batch) -> Refusal | None:
    """A failed response repeats the whole request's settings, so only its `error` is taken."""
    for event in batch.events:
        match event_data(event):
            case {"response": {"error": dict(error)}} | {"error": dict(error) | str(error)}:
                return Refusal(400, jsonio.dumps({"error": error}))
            case {"type": "error"} as error:
                return Refusal(400, jsonio.dumps({"error": error}))
    return None
