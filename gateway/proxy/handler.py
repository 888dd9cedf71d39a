"""A request under /v1, from its first byte to its last. Nothing else writes to an API's client.

Whatever happens, it gets one answer in its API's own shape and one audit line, and ends when its client leaves.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace

from starlette.types import Receive, Send

from gateway.apis import MESSAGES, RESPONSES, WIRES, wire_at
from gateway.apis.base import Request
from gateway.apis.fields import check_text, check_values
from gateway.config.files import parse_count
from gateway.config.routes import Target
from gateway.errors import ContextOverflow, InvalidRequest, TooLarge, UpgradeRefused, WinnowError, described
from gateway.proxy import listing, passthrough
from gateway.proxy.admission import ANONYMOUS, ClientLeft, Incoming, decompress, receive_body, scope_of
from gateway.proxy.asking import Asking
from gateway.proxy.calls import Attempt, Batch, Forwarding, Metering, Response, Retrying, Transport, unread
from gateway.proxy.planner import Planned, Planner
from gateway.proxy.recording import (
    CLIENT_LEFT,
    ERROR_EVENT,
    Outcome,
    Subject,
    Timing,
    audit_record,
    own_headers,
    session_of,
)
from gateway.proxy.responses import Remembering, RemovingNotes, StoredResponses, addressed
from gateway.proxy.services import Services
from gateway.proxy.transports.base import JSON, Headers, Outbound
from gateway.pruner import Discarded, Options

logger = logging.getLogger("winnow")

COMPACT_PATH = f"{RESPONSES.path}/compact"
COUNT = "count"
PASSTHROUGH = "passthrough"
# The audit's name for each POST that holds a conversation.
_APIS = {
    **{wire.path: wire.name for wire in WIRES},
    COMPACT_PATH: RESPONSES.name,
    f"{MESSAGES.path}/count_tokens": COUNT,
    f"{RESPONSES.path}/input_tokens": COUNT,
}


class Handler:
    """Answers one request."""

    def __init__(self, services: Services, incoming: Incoming, receive: Receive, send: Send) -> None:
        self._services = services
        # A reload replaces these in `services`, and must not change a request halfway.
        self._config = services.config
        self._access = services.access
        self._catalog = services.catalog
        self._incoming = incoming
        self._receive = receive
        self._send = send
        self._wire = wire_at(incoming.path)
        api = _APIS.get(incoming.path, PASSTHROUGH) if incoming.method == "POST" else PASSTHROUGH
        self._subject = Subject(api, ANONYMOUS)
        self._attempts: Sequence[Attempt] = ()
        self._discarded: Sequence[Discarded] = ()
        self._open_calls = AsyncExitStack()
        self._began = time.perf_counter()
        self._waited = 0.0
        self._overhead_ms = 0.0
        self._first_token_ms: float | None = None
        self._answering = False
        self._needs_record = True

    async def run(self) -> None:
        try:
            async with self._open_calls:
                client = self._access.client(self._incoming.headers)
                self._subject = replace(self._subject, client=client, session=session_of(self._incoming, None))
                body = await self._read_body()
                with self._while_client_stays():
                    response = await self._answer(body)
                    self._open_calls.push_async_callback(response.close)
                    await self._relay(response)
        except ClientLeft:
            pass
        except Exception as error:
            await self._refuse(error)
        finally:
            self._record(CLIENT_LEFT)

    async def _answer(self, body: bytes) -> Response:
        if listing.is_listing(self._incoming):
            return await self._list_models()
        if "websocket" in self._incoming.headers.get("upgrade", "").lower():
            # Codex tries one first, and turns to HTTP at once only on this status. That is no failure to audit.
            self._needs_record = False
            raise UpgradeRefused("Winnow takes no WebSockets. Send the request over HTTP.")
        if self._subject.api == PASSTHROUGH:
            return await self._pass_on(body)
        if self._subject.api == COUNT:
            return await self._count(body)
        return await self._converse(body)

    async def _converse(self, body: bytes) -> Response:
        services = self._services
        planner, planned = await self._plan(body)
        meter = Metering(Forwarding(services.upstreams, planner.target, self._wire), planner, self._catalog)
        self._attempts = meter.attempts
        self._open_calls.push_async_callback(meter.close)
        asking = Asking(Retrying(meter, planner, self._catalog), planner)
        self._discarded = asking.discarded
        transport: Transport = asking
        if self._wire is RESPONSES and planned.pruned.request.compacts:
            transport = RemovingNotes(transport)
        if self._wire is RESPONSES:
            transport = Remembering(transport, self._stored(), self._subject.session, planner.target.shadow)
        return await transport.send(planned)

    async def _count(self, body: bytes) -> Response:
        """Of the request as it would be forwarded, since that is what would be billed. Nothing is settled."""
        try:
            planner, planned = await self._plan(body)
        except ContextOverflow:
            # A client may be counting to learn by how much its request is too long.
            return await self._pass_on(body)
        return await self._send_unread(planner.target, planned.outbound)

    async def _pass_on(self, body: bytes) -> Response:
        """For a call that holds no conversation to prune."""
        incoming = self._incoming
        passthrough.check_call(incoming)
        response_id = addressed(incoming)
        if response_id:
            model = await self._stored().model_of(response_id)
            named = passthrough.Named(model, lambda _: body) if model else None
            problem = "Winnow has no record of this response for you"
        else:
            named = await self._services.threads.sized(body, lambda: passthrough.named_model(incoming, body))
            problem = "This call names no model"
        if named:
            self._subject = replace(self._subject, model=named.model)
            target = self._config.target(named.model)
            self._subject = replace(self._subject, routed=True)
            if target.model != named.model:
                body = named.renamed(target.model)
        else:
            target = passthrough.unnamed_target(self._config, incoming, problem)
        self._overhead_ms = self._ms_until(time.perf_counter())
        call = Outbound(incoming.path + incoming.query, incoming.headers, body, incoming.method)
        return await self._send_unread(target, call)

    async def _list_models(self) -> Response:
        body = await listing.listing(self._services.upstreams.http, self._config, self._incoming)
        # Clients poll this, and it runs no model.
        self._needs_record = False
        return Response(200, [JSON], body)

    async def _send_unread(self, target: Target, call: Outbound) -> Response:
        reply = await self._services.upstreams.send(target, call)
        self._subject = replace(self._subject, stream=reply.streamed)
        return unread(reply)

    async def _plan(self, body: bytes) -> tuple[Planner, Planned]:
        services = self._services
        request = await services.threads.sized(body, lambda: self._parse(body))
        session = session_of(self._incoming, request)
        self._subject = replace(self._subject, model=request.model, stream=request.stream, session=session)
        target = self._config.target(request.model)
        options = await self._options(target)
        if self._wire is RESPONSES and request.history_upstream:
            await self._stored().check_continuation(request)
        elif request.stored:
            options = replace(options, prunes_stored=await self._stored().may_prune(session))
        planner = Planner(services.pruner, services.store, services.threads, self._incoming, self._wire, target)
        planned = await planner.plan(request, options, spent=time.perf_counter() - self._began - self._waited)
        self._overhead_ms = self._ms_until(planned.ready - self._waited)
        return planner, planned

    def _parse(self, body: bytes) -> Request:
        request = self._wire.parse(check_values(body))
        check_text(request)
        if self._incoming.path == COMPACT_PATH:
            return replace(request, compacts=True, can_ask=False, stored=False)
        return request

    async def _options(self, target: Target) -> Options:
        headers = self._incoming.headers
        policy = self._config.policy(headers.get("x-winnow-policy") or target.policy)
        self._subject = replace(self._subject, routed=True, policy=policy.name, shadow=target.shadow)
        scope = scope_of(self._subject.client, target.name)
        # An upstream may load a model to say how large its window is. That time is no overhead of Winnow's.
        asked = time.perf_counter()
        model = await self._catalog.describe(target, self._incoming.secret)
        self._waited = time.perf_counter() - asked
        budget = _budget(headers.get("x-winnow-budget"), target)
        return Options(policy, model, budget, scope, self._incoming.time, answers_asks=True)

    def _stored(self) -> StoredResponses:
        return StoredResponses(self._services.store, self._subject.client)

    async def _read_body(self) -> bytes:
        headers = self._incoming.headers
        body = await receive_body(self._receive, int(headers.get("content-length", 0)))
        self._began = time.perf_counter()
        encoding = headers.pop("content-encoding", None)
        return await asyncio.to_thread(decompress, body, encoding) if encoding else body

    @contextmanager
    def _while_client_stays(self) -> Iterator[None]:
        task = asyncio.current_task()
        assert task

        async def watch() -> None:
            await self._receive()
            task.cancel()

        watcher = asyncio.create_task(watch())
        try:
            yield
        except asyncio.CancelledError:
            if not watcher.done() or task.uncancel():
                raise
            raise ClientLeft from None
        finally:
            watcher.cancel()

    async def _relay(self, response: Response) -> None:
        if response.stream is None:
            if response.status < 300:
                self._first_token_ms = self._ms_until(time.perf_counter())
            await self._write_whole(Outcome.relayed(response.status), response.headers, response.body)
            return
        await self._write_head(response.status, response.headers)
        try:
            await self._relay_events(response.stream)
        except WinnowError as error:
            if not self._attempts:
                raise  # The reply is in no API's events, so only a broken connection can say that it is cut short.
            await self._open_calls.aclose()
            if self._needs_record:
                self._record(Outcome.of(error))
                await self._write(self._wire.error_event(error))
        self._record(Outcome.relayed(response.status))
        await self._write(b"", more=False)

    async def _relay_events(self, stream: AsyncIterator[Batch]) -> None:
        async for batch in stream:
            if batch.started and self._first_token_ms is None:
                self._first_token_ms = self._ms_until(time.perf_counter())
            # A client may leave as soon as it has the last event.
            if batch.last:
                self._record(_ending(self._attempts[-1]))
            if batch.events:
                await self._write(b"".join(batch.events))

    async def _refuse(self, cause: Exception) -> None:
        error = self._as_error(cause)
        if self._answering:
            # An answer that has begun is left unfinished, and the server then breaks the connection.
            self._record(Outcome.of(error))
        else:
            await self._write_whole(Outcome.of(error), [JSON], self._wire.error(error))

    def _as_error(self, cause: Exception) -> WinnowError:
        if isinstance(cause, TooLarge) and self._subject.api == self._wire.name:
            # This is the error on which clients shorten their history.
            return ContextOverflow(str(cause))
        if isinstance(cause, WinnowError):
            return cause
        if isinstance(cause, RecursionError):
            return InvalidRequest("Invalid request body: it is nested too deeply.")
        request_id = self._incoming.request_id
        logger.error("Request %s met a fault in Winnow: %s", request_id, described(cause))
        return WinnowError(f"A fault in Winnow ended this request. Its log has the place, under {request_id}.")

    async def _write_whole(self, outcome: Outcome, headers: Headers, body: bytes) -> None:
        self._record(outcome)
        await self._write_head(outcome.status, [*headers, (b"content-length", b"%d" % len(body))])
        await self._write(body, more=False)

    async def _write_head(self, status: int, headers: Headers) -> None:
        self._answering = True
        own = own_headers(self._incoming, self._subject, self._attempts, self._overhead_ms)
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers, *own]})

    async def _write(self, body: bytes, more: bool = True) -> None:
        """Waits while the client is not reading, which in turn holds the upstream back."""
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def _record(self, outcome: Outcome) -> None:
        """The first outcome counts. It is written before the answer's end, so that no finished request lacks a line."""
        if not self._needs_record:
            return
        self._needs_record = False
        audit = self._services.audit
        timing = Timing(self._overhead_ms, self._first_token_ms, self._ms_until(time.perf_counter()))
        try:
            record = audit_record(
                self._incoming, self._subject, self._attempts, self._discarded, outcome, timing, audit.store_text
            )
        except Exception as error:
            audit.lose(self._incoming.request_id, error)
        else:
            audit.write(record, self._subject.routed)

    def _ms_until(self, moment: float) -> float:
        return round((moment - self._began) * 1000, 2)


def _ending(attempt: Attempt) -> Outcome:
    """Of a stream whose last events came of this call."""
    response = attempt.response
    if response is None or response.progress.failed:
        return ERROR_EVENT
    return Outcome.relayed(response.status)


def _budget(header: str | None, target: Target) -> int | None:
    if header is None:
        return target.budget
    try:
        budget = parse_count(header)
    except ValueError:
        budget = None
    if not isinstance(budget, int | float) or not 1 <= budget < 2**40:
        raise InvalidRequest("Invalid x-winnow-budget: expected a number of tokens, such as 8000.", "x-winnow-budget")
    return min(int(budget), target.budget or int(budget))
