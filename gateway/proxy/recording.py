"""A request's audit record, and the headers that tell its client the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gateway.apis.base import Request
from gateway.audit.record import VERSION, Record, bounded, pack_plan, pack_ranges, reported, stored_text, timestamp
from gateway.conversation import digest
from gateway.errors import InvalidRequest, UpstreamError, WinnowError
from gateway.proxy.admission import Incoming
from gateway.proxy.calls import Attempt
from gateway.proxy.transports.base import Headers
from gateway.pruner import Discarded

# Claude Code's, then Codex's.
SESSION_HEADERS = ("x-claude-code-session-id", "session_id", "session-id")


@dataclass(frozen=True, slots=True)
class Subject:
    """What a request was about, as far as Winnow came in reading it."""

    api: str
    client: str
    """A gateway key's name, or a fingerprint of the caller's own key."""
    model: str | None = None
    routed: bool = False
    policy: str | None = None
    stream: bool = False
    shadow: bool = False
    """The plan and the bill say what would have happened; the request went as it came."""
    session: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    status: int
    error: str | None = None
    """A code, never the upstream's words."""
    blame: str | None = None

    @classmethod
    def relayed(cls, status: int) -> "Outcome":
        return cls(status, blame="upstream" if status >= 400 else None)

    @classmethod
    def of(cls, error: WinnowError) -> "Outcome":
        if isinstance(error, InvalidRequest):
            return cls(error.status, error.code, "client")
        return cls(error.status, error.code, "upstream" if isinstance(error, UpstreamError) else "winnow")


CLIENT_LEFT = Outcome(499, blame="client")
ERROR_EVENT = Outcome(UpstreamError.status, UpstreamError.code, "upstream")


@dataclass(frozen=True, slots=True)
class Timing:
    """Milliseconds since the request's body had arrived."""

    overhead: float
    first_token: float | None
    duration: float


def session_of(incoming: Incoming, request: Request | None) -> str | None:
    """The client's own name for its session, or else one for the conversation, from how it opens."""
    for name in SESSION_HEADERS:
        if incoming.headers.get(name):
            return bounded(incoming.headers[name])
    if request is None or request.history_upstream:
        return None
    opening = next((message for message in request.messages if message.role == "user"), None)
    return digest(incoming.secret, opening.key).hex()[:12] if opening else None


def audit_record(
    incoming: Incoming,
    subject: Subject,
    attempts: Sequence[Attempt],
    discarded: Sequence[Discarded],
    outcome: Outcome,
    timing: Timing,
    store_text: bool | Literal["full"],
) -> Record:
    """The plan and the usage are the last call's. The cost is that of every call."""
    last = attempts[-1] if attempts else None
    pruned = last.planned.pruned if last else None
    usage = last.response.progress.usage if last and last.response else None
    bills = [attempt.bill for attempt in attempts if attempt.bill]
    tokens_in = pruned.conversation.total if pruned else 0
    tokens_out = pruned.plan.tokens if pruned else 0
    text = None
    if pruned and store_text:
        text = stored_text(pruned.conversation, pruned.plan, pruned.rewrite, full=store_text == "full")
    return Record(
        v=VERSION,
        time=timestamp(incoming.time),
        request_id=incoming.request_id,
        api=subject.api,
        client=subject.client,
        model=bounded(subject.model),
        policy=subject.policy,
        stream=subject.stream,
        shadow=subject.shadow,
        status=outcome.status,
        error=outcome.error,
        fallback=_fallback(attempts),
        retries=sum(1 for attempt in attempts[:-1] if not attempt.accepted),
        tokens_in=tokens_in,
        tokens_out=tokens_out,
        tokens_saved=tokens_in - tokens_out,
        overhead_ms=timing.overhead,
        ttft_ms=timing.first_token,
        duration_ms=timing.duration,
        prompt_tokens=usage.prompt if usage else None,
        cached_tokens=usage.cached if usage else None,
        cost=_total([bill.cost for bill in bills]),
        cost_without=bills[0].cost_without if bills else None,
        measured=bool(bills) and all(bill.measured for bill in bills),
        usage=reported(usage) if usage else None,
        plan=pack_plan(pruned.conversation, pruned.plan) if pruned else None,
        session=subject.session,
        asks=len(discarded),
        asked=_asked(discarded, len(pruned.conversation)) if pruned and discarded else "",
        discarded_tokens=sum(call.tokens for call in discarded),
        discarded_cost=_total([call.cost for call in discarded]) or 0.0,
        rereads=attempts[0].planned.pruned.plan.rereads if attempts else 0,
        blame=outcome.blame,
        text=text,
    )


def own_headers(incoming: Incoming, subject: Subject, attempts: Sequence[Attempt], overhead_ms: float) -> Headers:
    values: dict[str, object] = {
        "request-id": incoming.request_id,
        "policy": subject.policy,
        "fallback": _fallback(attempts),
    }
    if attempts:
        pruned = attempts[-1].planned.pruned
        total = pruned.conversation.total
        sent = total if subject.shadow else pruned.plan.tokens
        values |= {"tokens-in": total, "tokens-out": sent, "tokens-saved": total - sent}
    values["overhead-ms"] = overhead_ms
    return [(f"x-winnow-{name}".encode(), str(value).encode()) for name, value in values.items() if value is not None]


def _asked(discarded: Sequence[Discarded], length: int) -> str:
    """Search words, and numbers that name no message, may quote the conversation and are left out."""
    asks = [call.ask for call in discarded]
    numbers = {number for ask in asks for each in ask.ranges for number in range(each.start, min(each.stop, length))}
    parts = [pack_ranges(sorted(numbers))] if numbers else []
    if any(ask.words for ask in asks):
        parts.append("search")
    return ",".join(parts)


def _fallback(attempts: Sequence[Attempt]) -> str | None:
    reasons = [attempt.planned.fallback for attempt in attempts if attempt.planned.fallback]
    return reasons[-1] if reasons else None


def _total(dollars: Sequence[float | None]) -> float | None:
    known = [amount for amount in dollars if amount is not None]
    return round(sum(known), 10) if known else None
