"""One line of the audit log."""

from datetime import UTC, datetime

from gateway.audit.facts import Facts

VERSION = 1


def record(facts: Facts) -> dict[str, object]:
    tokens_in = facts.conversation.total if facts.conversation else 0
    tokens_out = facts.plan.tokens if facts.plan else tokens_in
    return {
        "v": VERSION,
        "time": datetime.fromtimestamp(facts.time, UTC).isoformat(timespec="milliseconds"),
        "request_id": facts.request_id,
        "model": facts.model,
        "policy": facts.policy,
        "status": facts.status,
        "error": facts.error,
        "fallback": facts.fallback,
        "tokens_in": tokens_in,
        "tokens_out": tokens_out,
        "tokens_saved": tokens_in - tokens_out,
        "overhead_ms": facts.overhead_ms,
        "ttft_ms": facts.ttft_ms,
        "usage": facts.usage.reported if facts.usage else None,
        "cost": facts.bill.cost,
        "cost_without": facts.bill.cost_without,
    }
