"""Sending a request again when the model asks for what it lacks. The client gets one answer."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from gateway.apis.fields import reply_data
from gateway.conversation import Ask
from gateway.errors import WinnowError
from gateway.proxy.calls import Batch, Response, Transport
from gateway.proxy.planner import Planned, Planner
from gateway.pruner import AskLoop, Pruned

# Seconds of silence after which the client hears that the reply is still coming. Until then the status is not sent
# either, so that a further call's refusal can keep its own.
KEEP_ALIVE_AFTER = 5.0
# Seconds that text waits for the next event, when its own event ends in what may be a tag.
SPLIT_AFTER = 0.05

_KEEP_ALIVE = b": keep-alive\n\n"


class Asking:
    """Serves one request."""

    _response: Response
    """Of the latest call."""

    def __init__(self, inner: Transport, planner: Planner) -> None:
        self._inner = inner
        self._planner = planner
        self._loop = AskLoop(planner.wire)
        self._stitcher = self._loop.stitcher
        self._reading: asyncio.Future[Batch | None] | None = None
        self.discarded = self._loop.discarded

    async def send(self, planned: Planned) -> Response:
        self._response = await self._inner.send(planned)
        # In shadow mode the plan is only what would have been sent.
        if not self._pruned.plan.tag or self._planner.target.shadow:
            return self._response
        self._loop.begin(self._pruned)
        batches = self._kept_alive(self._stitched())
        first = await anext(batches, None)
        if first is None:
            return self._response
        return replace(self._response, stream=self._resumed(first, batches), close=self._close)

    @property
    def _pruned(self) -> Pruned:
        assert self._response.planned
        return self._response.planned.pruned

    async def _stitched(self) -> AsyncIterator[Batch]:
        """Makes the calls, and gives what the client may have of their streams. The last is left in `_response`."""
        stitcher = self._stitcher
        while self._response.status < 300:
            response = self._response
            if response.stream is None:
                self._response = replace(response, body=stitcher.whole(response.body))
            else:
                async for batch in response.stream:
                    events = [shown for event in batch.events for shown in stitcher.feed(event)]
                    if batch.last:
                        events += stitcher.finish()
                    yield Batch(events, stitcher.started, batch.last and not stitcher.ask)
                    if stitcher.ask:
                        break
            if not stitcher.ask:
                return
            await self._call_again(stitcher.ask)

    async def _call_again(self, ask: Ask) -> None:
        planner = self._planner
        pruned = self._pruned
        progress = self._response.progress
        await self._response.close()
        self._loop.discard(pruned, ask, progress)
        planned = await planner.plan_with(
            pruned.request, pruned.options, lambda: planner.pruner.plan_again(pruned, ask, progress.usage)
        )
        self._response = await self._inner.send(planned)
        self._loop.begin(self._pruned)

    async def _kept_alive(self, batches: AsyncIterator[Batch]) -> AsyncIterator[Batch]:
        """The batches that hold something, and keep-alives for as long as Winnow holds a stream back."""
        streamed = self._response.stream is not None
        written_at = time.monotonic()
        while True:
            if streamed and (self._reading or self._stitcher.holding):
                batch = await self._next_in_time(batches, written_at + KEEP_ALIVE_AFTER)
            else:
                batch = await anext(batches, None)
            if batch is None:
                return
            if batch.events or batch.last:
                yield batch
                written_at = time.monotonic()

    async def _next_in_time(self, batches: AsyncIterator[Batch], deadline: float) -> Batch | None:
        stitcher = self._stitcher
        if self._reading is None:
            # A task, since a time-out inside the stream would end it.
            self._reading = asyncio.ensure_future(anext(batches, None))
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        reading = self._reading
        try:
            await asyncio.wait(
                [reading], timeout=SPLIT_AFTER if stitcher.has_spare_text else deadline - time.monotonic()
            )
        except asyncio.CancelledError:
            reading.cancel()
            raise
        if reading.done():
            self._reading = None
            return reading.result()
        events = stitcher.spare_text() if stitcher.has_spare_text else [_KEEP_ALIVE]
        return Batch(events, stitcher.started)

    async def _resumed(self, first: Batch, rest: AsyncIterator[Batch]) -> AsyncIterator[Batch]:
        yield first
        async for batch in rest:
            yield batch
        if self._response.stream is None:
            yield Batch([self._planner.wire.error_event(_refusal(self._response))], last=True)

    async def _close(self) -> None:
        if self._reading:
            self._reading.cancel()
        await self._response.close()


def _refusal(response: Response) -> WinnowError:
    """A further call's error, for a client that has had its status already."""
    error = WinnowError(f"The upstream answered a further call with status {response.status}, and with no stream.")
    error.status = response.status if response.status >= 400 else 502
    error.code = "upstream_error"
    match reply_data(response.body).get("error"):
        case {"message": str(message), **details}:
            error.args = (message,)
            error.code = str(details.get("code") or details.get("type") or error.code)
    return error
