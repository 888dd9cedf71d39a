"""Upstreams, clients and policies that go wrong."""

import asyncio
import gzip
import json
import shutil
import threading
import time

import openai
import psutil
import pytest
import yaml
from aiohttp import web

from gateway.proxy.calls import Events
from harness.calls import HELLO, ask, code, raw_call, saved, streamed
from harness.conversations import QUESTION, chat
from harness.servers import eventually, free_port, running_gateway
from harness.upstreams import ANSWER, chat_upstream, chunk, event, failing, streaming

FIRST = chunk({"role": "assistant", "content": "One"})
LAST = chunk({}, "stop")
DONE = event(b"[DONE]")
SECRET = "The safe's combination is 4711."


@pytest.fixture(scope="module")
def server():
    with chat_upstream() as upstream:
        yield upstream


@pytest.fixture
def upstream(server):
    server.reset()
    return server


@pytest.fixture(scope="module")
def embedder():
    with chat_upstream(failing(500, SECRET)) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def gateway(new_home, server, embedder):
    home, remote = new_home(), {"extends": "dycp", "encoder": {"kind": "remote", "model": "embedder"}}
    (home / "remote.yaml").write_text(yaml.safe_dump(remote))
    (home / "hasty.yaml").write_text(yaml.safe_dump({**remote, "deadline": "200ms"}))
    models = {
        "model": {"policy": "dycp"},
        "small": {"context_window": 4000},
        "impatient": {"timeout": "300ms"},
        "absent": {"base_url": f"http://127.0.0.1:{free_port()}/v1"},
        "embedder": {"base_url": embedder.url},
    }
    config = {"defaults": {"base_url": server.url}, "models": models, "policies": ["remote.yaml", "hasty.yaml"]}
    with running_gateway(home, config) as gateway:
        yield gateway
        assert "Traceback" not in gateway.output()


class Hanging:
    """A handler, or a step of a stream, that waits until its caller has gone."""

    def __init__(self):
        self.reached, self.left = threading.Event(), threading.Event()

    async def __call__(self, request):
        self.reached.set()
        while request.transport is not None:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self.left.set()
        return web.Response()


async def die(request):
    request.transport.close()


def raw(reply):
    async def handle(request):
        request.transport.write(reply)
        request.transport.close()
        return web.Response()

    return handle


def test_a_failing_encoder_costs_savings_and_not_the_request(gateway, upstream):
    response = ask(gateway, chat(200), headers={"x-winnow-policy": "remote"})
    assert saved(response) == 0 and upstream.last.messages == chat(200)
    assert response.headers["x-winnow-fallback"] == gateway.audit_of(response)["fallback"] == "error"
    assert "Policy remote gave no plan" in gateway.output() and SECRET not in gateway.output()


def test_without_a_plan_a_history_too_long_is_cut_to_its_newest_turns(gateway, upstream):
    messages = chat(200, seed=1)
    response = ask(gateway, messages, "small", {"x-winnow-policy": "remote"})
    system, *kept = upstream.last.messages
    assert response.headers["x-winnow-fallback"] == "error" and 2000 < upstream.last.tokens < 4000
    assert system == messages[0] and kept[1:] == messages[1 - len(kept) :] and kept[-1]["content"] == QUESTION


def test_an_encoder_past_the_deadline_is_not_waited_for(gateway, upstream, embedder):
    release = threading.Event()

    async def slow(request):
        await asyncio.to_thread(release.wait, 60)
        return web.Response(status=500)

    embedder.script(slow)
    response = ask(gateway, chat(200, seed=2), headers={"x-winnow-policy": "hasty"})
    release.set()
    assert saved(response) == 0
    assert response.headers["x-winnow-fallback"] == gateway.audit_of(response)["fallback"] == "deadline"


@pytest.mark.parametrize("policy", ["hasty", "remote"], ids=["the deadline passes", "the client leaves"])
def test_work_that_nobody_waits_for_stops(gateway, upstream, embedder, policy):
    reached = threading.Event()
    release = threading.Event()

    async def embed(request):
        reached.set()
        await asyncio.to_thread(release.wait, 60)
        texts = request["received"].json["input"]
        return web.json_response({"data": [{"index": n, "embedding": [1, len(text)]} for n, text in enumerate(texts)]})

    messages = chat(300, seed=len(policy))
    # The first pass leaves only the encoder's work to do.
    assert saved(ask(gateway, messages)) > 0
    embedder.reset()
    embedder.script(*[embed] * 20)
    before = len(gateway.audit())
    with raw_call(gateway, headers={"x-winnow-policy": policy}, messages=messages) as connection:
        assert policy == "hasty" or reached.wait(60)
        assert policy == "remote" or connection.recv(100).startswith(b"HTTP/1.1 200")
    eventually(lambda: gateway.audit()[before:])
    release.set()
    time.sleep(1)
    # All 600 messages would take ten calls. The two that are stored together are finished.
    assert len(embedder.requests) <= 2
    embedder.reset()


def test_requests_are_pruned_while_the_cache_is_unusable_and_marked_until_it_heals(gateway, upstream):
    folder, seeds = gateway.home / "cache", iter(range(100, 10_000))

    def mark():
        response = ask(gateway, chat(100, next(seeds)))
        assert saved(response) > 0 and gateway.audit_of(response)["fallback"] == response.headers.get(
            "x-winnow-fallback"
        )
        return response.headers.get("x-winnow-fallback")

    assert mark() is None
    folder.rename(gateway.home / "old")
    folder.write_text("A file where the folder should be.")
    eventually(lambda: mark() == "store")
    folder.unlink()
    shutil.rmtree(gateway.home / "old")
    eventually(lambda: (folder / "cache.db").exists() and mark() is None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_the_upstream_call_and_is_audited(gateway, upstream, stream):
    hanging, before = Hanging(), len(gateway.audit())
    upstream.script(streaming(FIRST, hanging) if stream else hanging)
    with raw_call(gateway, stream=stream) as connection:
        assert hanging.reached.wait(60) and not hanging.left.is_set()
        assert not stream or connection.recv(100).startswith(b"HTTP/1.1 200")
    assert hanging.left.wait(1)
    [line] = eventually(lambda: gateway.audit()[before:])
    assert (line["status"], line["model"]) == (499, "model")


def test_a_client_that_leaves_midway_through_its_body_is_audited_and_nothing_is_sent(gateway, upstream):
    before = len(gateway.audit())
    raw_call(gateway, missing=5).close()
    assert [line["status"] for line in eventually(lambda: gateway.audit()[before:])] == [499]
    assert not upstream.requests


@pytest.mark.parametrize(
    ("model", "steps", "status"),
    [
        ("model", [die], 502),
        ("model", [], 502),
        ("model", [FIRST[:30], die], 502),
        ("model", [LAST[:-10]], 502),
        ("impatient", [Hanging()], 504),
    ],
    ids=["broken", "closed early", "broken inside an event", "closed inside an event", "silent"],
)
def test_an_upstream_that_dies_midstream_makes_the_sdk_raise(gateway, upstream, model, steps, status):
    upstream.script(streaming(FIRST, *steps))
    stream = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key").chat.completions.create(
        model=model, messages=HELLO, stream=True
    )
    assert next(stream).choices[0].delta.content == "One"
    with pytest.raises(openai.APIError, match="upstream"):
        next(stream)
    assert gateway.audit_of(stream.response)["status"] == status


@pytest.mark.parametrize(
    "sent",
    [FIRST + LAST, FIRST + LAST + DONE[:-2], (FIRST + b": alive\n\n" + LAST + DONE).replace(b"\n", b"\r\n")],
    ids=["no end marker", "no last blank line", "CRLF and a comment"],
)
def test_a_complete_stream_arrives_as_it_was_sent(gateway, upstream, sent):
    upstream.script(streaming(*(sent[start : start + 7] for start in range(0, len(sent), 7))))
    response = ask(gateway, stream=True)
    assert response.content == sent and gateway.audit_of(response)["status"] == 200


def test_replies_that_the_sdk_would_accept_are_not_held_to_more(gateway, upstream):
    lax = b'\n{"choices": [{"logprobs": -Infinity}]}\n'
    upstream.script(
        streaming(FIRST, LAST, DONE, headers={"content-type": "text/plain"}),
        streaming(lax, headers={"content-type": "application/json"}),
    )
    assert (ask(gateway, stream=True).content, ask(gateway).content) == (FIRST + LAST + DONE, lax)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_wherever_a_stream_is_cut(newline):
    expected = [text.replace(b"\n", newline) for text in (b"event: a\ndata: 1\n\n", b": ping\n\n", b"data: 2\n\n")]
    stream = b"".join(expected)
    for cut in range(len(stream)):
        events = Events()
        assert events.feed(stream[:cut]) + events.feed(stream[cut:]) == expected


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"\x00\x01 no HTTP at all\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{",
        b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>",
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"HTTP/1.1 999 What\r\nContent-Length: 2\r\n\r\n{}",
        b'HTTP/1.1 200 OK\r\nX-Odd: a\x01b\r\nContent-Length: 7\r\n\r\n{"a":1}',
    ],
)
def test_a_garbled_upstream_gives_502(gateway, upstream, reply):
    upstream.script(raw(reply), raw(reply))
    response = ask(gateway)
    assert code(response) == (502, "upstream_error") and gateway.audit_of(response)["status"] == 502


def test_a_refused_connection_gives_502_and_a_slow_upstream_504(gateway, upstream):
    upstream.script(Hanging())
    assert code(ask(gateway, model="absent")) == (502, "upstream_error")
    assert code(ask(gateway, model="impatient")) == (504, "upstream_timeout")


def test_a_redirect_is_neither_followed_nor_shown_to_the_client(gateway, upstream):
    upstream.script(failing(307, headers={"location": f"{upstream.url}/elsewhere"}))
    response = ask(gateway, headers={"authorization": "Bearer own"})
    assert code(response) == (502, "upstream_error") and "location" not in response.headers
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_compressed_reply_arrives_plain(gateway, upstream, stream):
    plain = FIRST + LAST + DONE if stream else json.dumps({"choices": [{"message": {"content": ANSWER}}]}).encode()
    kind = "text/event-stream" if stream else "application/json"
    upstream.script(streaming(gzip.compress(plain), headers={"content-encoding": "gzip", "content-type": kind}))
    response = ask(gateway, stream=stream)
    assert response.content == plain and "content-encoding" not in response.headers


def test_a_slow_reader_holds_the_upstream_back_and_does_not_grow_memory(gateway, upstream):
    large, sent, process = chunk({"content": "word " * 20_000}), [0], psutil.Process(gateway.process.pid)

    async def count(request):
        sent[0] += len(large)

    def stalled():
        before = sent[0]
        time.sleep(0.5)
        return sent[0] == before > 0

    assert saved(ask(gateway, chat(100))) > 0
    upstream.script(streaming(*[large, count] * 1000, LAST, DONE))
    memory = process.memory_info().rss
    with streamed(gateway) as response:
        eventually(stalled)
        assert sent[0] < 40e6 and process.memory_info().rss - memory < 10e6
        assert sum(map(len, response.iter_raw())) == 1000 * len(large) + len(LAST + DONE)
