"""Sending a call again when the upstream's refusal is one that Winnow can mend. The client retries the rest."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from gateway import jsonio
from gateway.apis.base import Request
from gateway.apis.fields import event_data
from gateway.models.catalog import Catalog
from gateway.proxy.calls import Batch, Response, Transport
from gateway.proxy.planner import Planned, Planner
from gateway.pruner import Options, Pruned

RETRIES = 3
# Some upstreams refuse a prompt inside a 200 stream, just after its opening events. Those events wait for the first
# token, but no longer than this many seconds: a model may think for minutes, and the client needs to hear something.
OPENING_WAIT = 2.0
# The stream for a prompt of fewer tokens than this is not held at all.
FITS_ANY_WINDOW = 500


@dataclass(frozen=True, slots=True)
class Refusal:
    status: int
    body: bytes


@dataclass(frozen=True, slots=True)
class Retrying:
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
