"""One client's request, and the means to answer it."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gateway.audit.log import AuditLog
from gateway.proxy.facts import Facts, record
from gateway.proxy.transports.base import Headers


@dataclass(slots=True)
class Exchange:
    method: str
    path: str
    """Below /v1, still percent-encoded."""
    query: str
    """With its question mark, or empty."""
    headers: dict[str, str]
    """By lower-case name, without any gateway key."""
    send: Callable[[dict[str, Any]], Awaitable[None]]
    audit: AuditLog
    facts: Facts
    body: bytes = b""
    began: float = field(default_factory=time.perf_counter)
    waited_ms: float = 0.0
    answering: bool = False
    recorded: bool = False

    def elapsed_ms(self) -> float:
        return round((time.perf_counter() - self.began) * 1000, 2)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For time that is the upstream's and no overhead, as when it loads a model to say how large its window is."""
        before = self.elapsed_ms()
        yield
        self.waited_ms += self.elapsed_ms() - before

    def record(self) -> None:
        """Writes the audit line, once. That comes before the answer's end, so that no finished request lacks one."""
        if not self.recorded:
            self.recorded, self.facts.duration_ms = True, self.elapsed_ms()
            try:
                entry = record(self.facts, self.audit.store_text)
            except Exception as error:
                self.audit.lose(self.facts.request_id, error)
            else:
                self.audit.write(entry, self.facts.routed)

    async def start(self, status: int, headers: Headers) -> None:
        self.answering = True
        await self.send({"type": "http.response.start", "status": status, "headers": [*headers, *self._own_headers()]})

    async def write(self, body: bytes, more: bool = True) -> None:
        """Waits while the client is not reading, which in turn holds the upstream back."""
        if not more:
            self.record()
        await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def answer(self, status: int, headers: Headers, body: bytes) -> None:
        self.facts.status = status
        self.record()
        await self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body, more=False)

    def _own_headers(self) -> Headers:
        facts = self.facts
        values: dict[str, object] = {"request-id": facts.request_id, "policy": facts.policy, "fallback": facts.fallback}
        if facts.conversation and facts.plan:
            total = facts.conversation.total
            sent = total if facts.shadow else facts.plan.tokens
            values |= {"tokens-in": total, "tokens-out": sent, "tokens-saved": total - sent}
        values["overhead-ms"] = facts.overhead_ms
        return [
            (f"x-winnow-{name}".encode(), str(value).encode()) for name, value in values.items() if value is not None
        ]
