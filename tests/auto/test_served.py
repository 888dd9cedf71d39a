"""`auto` behind the real server, against an upstream that keeps a prompt cache."""

import time
from itertools import pairwise

import httpx
import pytest

from gateway.models.model import PromptCache
from harness.conversations import FACT, QUESTION, agent_run, assistant, user
from harness.servers import eventually, running_gateway
from harness.upstreams import answering, chat_upstream
from tests.auto.driving import Meter, burying, exchange, long_reply

PRICES = PromptCache(read=0.1, write=1, ttl=3600)
BRIEF_TTL = 1


@pytest.fixture(scope="module")
def upstream():
    async def caching(request):
        usage = upstream.meter.charge(request["received"].messages, time.monotonic())
        counts = {"prompt_tokens": usage.prompt, "prompt_tokens_details": {"cached_tokens": usage.cached}}
        return await answering(usage=counts)(request)

    with chat_upstream(caching) as upstream:
        yield upstream


@pytest.fixture(autouse=True)
def fresh_cache(upstream):
    upstream.reset()
    upstream.meter = Meter(PRICES)


@pytest.fixture(scope="module")
def config(upstream):
    """It names no policy."""
    defaults = {"base_url": upstream.url, "context_window": "1m", "price": {"input": 1, "cache_read": 0.1}}
    return {"defaults": defaults, "models": {"gpt-lasting": {"cache_ttl": 3600}, "gpt-brief": {"cache_ttl": BRIEF_TTL}}}


@pytest.fixture(scope="module")
def workers(new_home, config):
    with running_gateway(new_home(), config, "--workers=2") as gateway:
        yield gateway


def send(gateway, messages, model="gpt-lasting"):
    """On a connection of its own, so that any worker may take it. Gives the audit line."""
    url, body = f"{gateway.url}/v1/chat/completions", {"model": model, "messages": messages}
    return gateway.audit_of(httpx.post(url, json=body, trust_env=False, timeout=120).raise_for_status())


def test_workers_hold_one_prefix_through_a_tool_loop_and_log_what_it_cost(workers, upstream):
    messages, direct = agent_run(70, lines=100), Meter(PRICES)
    lines = [send(workers, messages[:stop]) for stop in range(2, len(messages) + 1, 2)]
    for stop in range(2, len(messages) + 1, 2):
        direct.charge(messages[:stop])
    sent = [request.messages for request in upstream.requests]
    assert {line["policy"] for line in lines} == {"auto"}
    assert 0 < sum(now[: len(before)] != before for before, now in pairwise(sent)) <= 6
    assert sum(line["cost"] for line in lines) * 1e6 == pytest.approx(upstream.meter.bill, rel=0.01)
    assert sum(line["cost_without"] for line in lines) * 1e6 == pytest.approx(direct.bill, rel=0.03)
    assert upstream.meter.bill < 0.9 * direct.bill


def test_the_prefix_outlasts_a_restart_byte_for_byte(home, config, upstream):
    messages = [*burying(FACT), user(QUESTION)]
    for turn in (messages, [*messages, assistant("Marguerite."), user("Thanks!")]):
        with running_gateway(home, config) as gateway:
            send(gateway, turn)
    first, second = (request.body for request in upstream.requests)
    assert FACT.encode() in first
    assert len(upstream.last.messages) < len(messages) / 4
    assert second.startswith(first[: first.rindex(b"]")])


def test_a_prefix_is_let_go_when_the_routes_cache_has_expired(workers, upstream):
    upstream.meter.ttl = BRIEF_TTL
    messages = [*burying(exchange("Who teaches me?", long_reply(FACT))), user(QUESTION)]
    send(workers, messages, "gpt-brief")
    expiry = time.monotonic() + 1.5 * BRIEF_TTL
    eventually(lambda: time.monotonic() > expiry)
    send(workers, [*messages, assistant("Marguerite."), user("Thanks!")], "gpt-brief")
    first, second = upstream.requests
    assert FACT in first.text
    assert second.messages[: len(first.messages)] != first.messages
