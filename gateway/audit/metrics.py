"""The records, counted for Prometheus."""

import os
from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from gateway.audit.record import Record
from gateway.audit.sharing import VARIABLE

# Clients choose model names, so a worker makes labels of only so many. Names that match a route but that no upstream
# has served can take only the first few places, and cannot crowd out real models.
MAX_MODELS = 100
MAX_UNSERVED = 20
OTHER = "other"
_LABELS = ("model", "policy", "mode")
_OVERHEAD = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_FIRST_TOKEN = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTERS = {
    "tokens_in": "Prompt tokens that clients sent, in requests that were served.",
    "tokens_out": "Prompt tokens forwarded. In shadow mode, that would have been.",
    "cached_tokens": "Prompt tokens that providers report having read from their cache.",
    "cost_dollars": "Cost of the input, where the price is known. In shadow mode, what it would have been.",
    "cost_without_dollars": "Estimated cost of the same input without Winnow.",
}


@dataclass(frozen=True, slots=True)
class _Series:
    counters: list[Counter]
    overhead: Histogram
    first_token: Histogram


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._models: set[str] = set()
        counters = [Counter(f"winnow_{name}", text, _LABELS, registry=registry) for name, text in _COUNTERS.items()]
        overhead, first_token = (
            Histogram(f"winnow_{name}_seconds", text, _LABELS, registry=registry, buckets=buckets)
            for name, text, buckets in (
                ("overhead", "Time from a request's arrival to its forwarding.", _OVERHEAD),
                ("first_token", "Time from a request's arrival to the first token of its answer.", _FIRST_TOKEN),
            )
        )
        requests = Counter("winnow_requests", "Requests finished.", (*_LABELS, "status"), registry=registry)
        # Looking a series up by its labels costs more than adding to it.
        self._requests = cache(requests.labels)
        self._series = cache(
            lambda *labels: _Series(
                [counter.labels(*labels) for counter in counters], overhead.labels(*labels), first_token.labels(*labels)
            )
        )
        self._fallbacks = Counter("winnow_fallbacks", "Plans not made by the policy.", ["reason"], registry=registry)
        self.lost = Counter("winnow_audit_lost_records", "Audit records that were not written.", registry=registry)

    def count(self, record: Record, routed: bool) -> None:
        served, model = record.served, record.model or OTHER
        if routed and len(self._models) < (MAX_MODELS if served else MAX_UNSERVED):
            self._models.add(model)
        labels = model if model in self._models else OTHER, record.policy or "", "shadow" if record.shadow else "live"
        self._requests(*labels, record.status).inc()
        if record.fallback:
            self._fallbacks.labels(record.fallback).inc()
        if not (served and record.plan):
            return
        series = self._series(*labels)
        amounts = record.tokens_in, record.tokens_out, record.cached_tokens, record.cost, record.cost_without
        for counter, amount in zip(series.counters, amounts, strict=True):
            if amount and amount > 0:
                counter.inc(amount)
        series.overhead.observe(record.overhead_ms / 1000)
        if record.ttft_ms is not None:
            series.first_token.observe(record.ttft_ms / 1000)

    def exposition(self) -> bytes:
        """Of all the workers together, those that have died too."""
        if VARIABLE not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
