"""What the pipeline learns about a request as it goes. The audit record is made from this."""

import secrets
import time
from dataclasses import dataclass, field

from gateway.audit.record import VERSION, Record, bounded, outline, reported, stored_text, timestamp
from gateway.conversation import Conversation, Plan
from gateway.models.model import Bill, Usage


@dataclass(slots=True)
class Facts:
    api: str
    client: str
    """A gateway key's name, or a fingerprint of the caller's own key."""
    request_id: str = field(default_factory=lambda: secrets.token_hex(12))
    time: float = field(default_factory=time.time)
    model: str | None = None
    routed: bool = False
    policy: str | None = None
    stream: bool = False
    shadow: bool = False
    """The plan and the bill say what would have happened; the request went as it came."""
    conversation: Conversation | None = None
    plan: Plan | None = None
    fallback: str | None = None
    """Why the policy's own plan was not used."""
    retries: int = 0
    status: int = 499
    """499 until the client has been answered, and again if it leaves before the end."""
    error: str | None = None
    """A code, never the upstream's words."""
    overhead_ms: float = 0.0
    ttft_ms: float | None = None
    duration_ms: float = 0.0
    usage: Usage | None = None
    bill: Bill = field(default_factory=Bill)


def record(facts: Facts, store_text: bool = False) -> Record:
    conversation, plan, usage, bill = facts.conversation, facts.plan, facts.usage, facts.bill
    tokens_in = conversation.total if conversation else 0
    tokens_out = plan.tokens if plan else tokens_in
    return Record(
        v=VERSION,
        time=timestamp(facts.time),
        request_id=facts.request_id,
        api=facts.api,
        client=facts.client,
        model=bounded(facts.model),
        policy=facts.policy,
        stream=facts.stream,
        shadow=facts.shadow,
        status=facts.status,
        error=facts.error,
        fallback=facts.fallback,
        retries=facts.retries,
        tokens_in=tokens_in,
        tokens_out=tokens_out,
        tokens_saved=tokens_in - tokens_out,
        overhead_ms=facts.overhead_ms,
        ttft_ms=facts.ttft_ms,
        duration_ms=facts.duration_ms,
        prompt_tokens=usage.prompt if usage else None,
        cached_tokens=usage.cached if usage else None,
        cost=bill.cost and round(bill.cost, 10),
        cost_without=bill.cost_without and round(bill.cost_without, 10),
        measured=bill.measured,
        usage=reported(usage) if usage else None,
        plan=outline(conversation, plan) if conversation and plan else None,
        text=stored_text(conversation, plan) if store_text and conversation and plan else None,
    )
