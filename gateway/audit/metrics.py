"""The records, counted for Prometheus."""

import os
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from gateway.audit.record import LEAST_LOSS, Record

# Clients choose model names, so a worker makes labels of only so many. Names that match a route but that no upstream
# has served can take only the first few places, and cannot crowd out real models.
MAX_MODELS = 100
MAX_UNSERVED = 20
MAX_CONVERSATIONS = 20_000
OTHER = "other"
_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# Shared counters are mapped files, and writing to one on a full disk kills the process.
_MEMORY = "/dev/shm"
_LABELS = ("model", "policy", "mode")
_OVERHEAD = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_FIRST_TOKEN = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_COUNTERS = {
    "tokens_in": "Prompt tokens that clients sent, in requests that were served.",
    "tokens_out": "Prompt tokens forwarded. In shadow mode, that would have been.",
    "cached_tokens": "Prompt tokens that providers report having read from their cache.",
    "cost_dollars": "Cost of the input, where the price is known. In shadow mode, what it would have been.",
    "cost_without_dollars": "Estimated cost of the same input without Winnow.",
    "discarded_cost_dollars": "Cost of the output of calls that ended in an ask.",
    "pruned_requests": "Requests of which the model was at first sent only a part.",
    "asking_requests": "Requests in which the model asked for what it lacked.",
    "asks": "Further calls made because the model asked.",
    "rereads": "Tool results that were read again after being stubbed.",
}


@contextmanager
def shared_metrics() -> Iterator[None]:
    """Around the workers' whole lives, so that their metrics add up. Each reads the variable when it starts."""
    parent = _MEMORY if os.access(_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="winnow-metrics-", dir=parent) as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[_FOLDER_VARIABLE]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._models: set[str] = set()
        # What each recent conversation has saved, by its mode and session.
        self._balances: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._counters = {name: self._counter(name, text, *_LABELS) for name, text in _COUNTERS.items()}
        # Looking a series up by its labels costs more than adding to it.
        self._series = cache(self._series_of)
        self._requests = cache(self._counter("requests", "Requests finished.", *_LABELS, "status").labels)
        self._overhead = cache(self._timer("overhead", "its forwarding", _OVERHEAD).labels)
        self._first_token = cache(self._timer("first_token", "the first token of its answer", _FIRST_TOKEN).labels)
        self._fallbacks = self._counter("fallbacks", "Plans not made by the policy.", "reason")
        self._failures = self._counter("failures", "Requests that failed, by whose failure it was.", "blame")
        self._conversations = self._counter("conversations", "Conversations with a known price.", "mode")
        self._losing = Gauge(
            "winnow_losing_conversations",
            "Conversations that have so far cost more than they would have without Winnow.",
            ["mode"],
            registry=self._registry,
            multiprocess_mode="sum",
        )
        self.lost = self._counter("audit_lost_records", "Audit records that were not written.")

    def count(self, record: Record, routed: bool) -> None:
        mode = "shadow" if record.shadow else "live"
        labels = self._model_label(record, routed), record.policy or "", mode
        self._requests(*labels, record.status).inc()
        if record.fallback:
            self._fallbacks.labels(record.fallback).inc()
        if record.blame and record.status != 499:
            self._failures.labels(record.blame).inc()
        if not (record.served and record.plan):
            return
        series = self._series(*labels)
        for name, amount in _amounts(record).items():
            if amount and amount > 0:
                series[name].inc(amount)
        self._overhead(*labels).observe(record.overhead_ms / 1000)
        if record.ttft_ms is not None:
            self._first_token(*labels).observe(record.ttft_ms / 1000)
        if record.session and record.saved is not None:
            self._follow(mode, record.session, record.saved)

    def exposition(self) -> bytes:
        """Of all the workers together, those that have died too."""
        if _FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)

    def _model_label(self, record: Record, routed: bool) -> str:
        model = record.model or OTHER
        most = MAX_MODELS if record.served else MAX_UNSERVED
        if routed and len(self._models) < most:
            self._models.add(model)
        return model if model in self._models else OTHER

    def _follow(self, mode: str, session: str, saved: float) -> None:
        before = self._balances.pop((mode, session), None)
        if before is None:
            self._conversations.labels(mode).inc()
            self._losing.labels(mode)
            before = 0.0
        after = before + saved
        self._balances[mode, session] = after
        if len(self._balances) > MAX_CONVERSATIONS:
            self._balances.popitem(last=False)
        if after < -LEAST_LOSS <= before:
            self._losing.labels(mode).inc()
        elif before < -LEAST_LOSS <= after:
            self._losing.labels(mode).dec()

    def _series_of(self, *labels: str) -> dict[str, Counter]:
        return {name: counter.labels(*labels) for name, counter in self._counters.items()}

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"winnow_{name}", text, labels, registry=self._registry)

    def _timer(self, name: str, end: str, buckets: tuple[float, ...]) -> Histogram:
        text = f"Time from a request's arrival to {end}."
        return Histogram(f"winnow_{name}_seconds", text, _LABELS, registry=self._registry, buckets=buckets)


def _amounts(record: Record) -> dict[str, float | None]:
    return {
        "tokens_in": record.tokens_in,
        "tokens_out": record.tokens_out,
        "cached_tokens": record.cached_tokens,
        "cost_dollars": record.cost,
        "cost_without_dollars": record.cost_without,
        "discarded_cost_dollars": record.discarded_cost,
        "pruned_requests": 1 if record.tokens_saved > 0 or record.asks else 0,
        "asking_requests": 1 if record.asks else 0,
        "asks": record.asks,
        "rereads": record.rereads,
    }
