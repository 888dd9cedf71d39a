"""Requests at the limits are answered, with bounded work and memory."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from gateway.apis import CHAT
from gateway.cancellation import Cancelled, TimeLimit
from gateway.config.policy import load_policy
from gateway.engine import Options
from gateway.models.model import Model
from gateway.search import tokens
from gateway.search.features import READ_IN_TIME
from harness.calls import ask, code, post
from harness.conversations import chat, user
from harness.largest import SHAPES, accepting, chat_of, encoded, log, peak_memory, tool_results
from harness.servers import running_gateway
from harness.upstreams import Received, chat_upstream
from tests.conftest import need

# What docs/production.md says that one request may need, and a worker with it.
REQUEST_MEMORY = 10**9
WORKER_MEMORY = 12 * 10**8
WINDOW = 50_000


def options(budget=None):
    return Options(load_policy("auto", Path()), Model(WINDOW), budget)


@pytest.fixture(scope="module")
def upstream():
    with chat_upstream(accepting) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def capped(new_home, upstream):
    need(sys.platform == "linux", "needs Linux, to cap another process's memory")
    home = new_home()
    (home / "hasty.yaml").write_text("{extends: auto, deadline: 1s}")
    route = {"base_url": upstream.url, "context_window": WINDOW, "policy": "hasty.yaml"}
    with running_gateway(home, {"models": {"model": route}}) as gateway:
        assert ask(gateway, chat(100)).is_success
        process = psutil.Process(gateway.process.pid)
        cap = process.memory_info().data + REQUEST_MEMORY
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        yield gateway
        assert peak_memory(gateway) < WORKER_MEMORY


def test_text_past_the_limit_is_refused_under_a_memory_cap(capped):
    refusal = post(capped, SHAPES["too-much-text"]())
    assert code(refusal) == (400, "context_length_exceeded")
    assert "32,000,000 characters" in refusal.text


@pytest.mark.parametrize("shape", ["longest-result", "longest-run", "most-messages", "most-photos"])
def test_a_request_at_the_limits_is_answered_under_a_memory_cap(capped, upstream, shape):
    response = post(capped, SHAPES[shape]())
    assert response.status_code == 200, response.text
    assert response.headers.get("x-winnow-fallback") != "error"
    assert upstream.last.tokens <= WINDOW
    upstream.reset()


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths = []
    encoding = tokens.encoding()
    encode = encoding.encode_to_numpy

    def counting(text, **settings):
        lengths.append(len(text))
        return encode(text, **settings)

    monkeypatch.setattr(encoding, "encode_to_numpy", counting)
    return lengths


@pytest.mark.parametrize(
    "body",
    [lambda: tool_results(1, 5_000_000), lambda: tool_results(10, 5_000_000), lambda: chat_of(8000)],
    ids=["one result", "ten results", "a chat"],
)
def test_the_fallback_reads_a_bounded_part_and_still_fills_its_budget(pruner, tokenised, body):
    request = CHAT.parse(body())
    pruned = pruner.fall_back(request, options(budget=20_000))
    assert sum(tokenised) < 2 * READ_IN_TIME
    forwarded = Received("POST", "", {}, CHAT.render(request, pruned.rewrite, "model", False))
    assert 15_000 < forwarded.tokens <= 20_000
    newest = request.messages[-1].content
    assert forwarded.messages[-1]["content"].endswith(newest[-100:])
    assert newest[:100] in forwarded.messages[-1]["content"]


def test_planning_stops_at_the_next_text_once_it_is_cancelled(pruner, tokenised):
    limit = TimeLimit()
    limit.cancel()
    for policy in ("auto", "recent"):
        request = CHAT.parse(chat_of(500))
        with pytest.raises(Cancelled):
            limit.run(lambda p=policy, r=request: pruner.plan(r, Options(load_policy(p, Path()), Model(WINDOW))))
    assert not tokenised


def test_a_text_beyond_any_window_is_sized_by_a_sample(pruner, tokenised):
    part = log(tokens.MOST_READ // 8) + json.dumps(chat(2000))[: tokens.MOST_READ // 8]
    exact = 8 * tokens.count(part)
    tokenised.clear()
    request = CHAT.parse(encoded([user(part * 8), *chat(2)[1:]]))
    size = pruner.plan(request, options()).conversation.tokens[0]
    assert size == pytest.approx(exact, rel=0.03)
    assert sum(tokenised) < 1.5 * tokens.MOST_READ
