"""What passes through the gateway untouched, in both directions."""

import asyncio
import json
import threading

import openai
import pytest
from aiohttp import web

from harness.conversations import SYSTEM, chat, user
from harness.servers import eventually
from harness.upstreams import ANSWER, answering, chunk, event, failing, streaming
from tests.chat.asking import body, is_subsequence, tokens

HELLO = [SYSTEM, user("Hello.")]
LIMITS = {"x-ratelimit-remaining-tokens": "41", "x-ratelimit-reset-requests": "6m0s", "x-request-id": "req_7"}


def test_the_sdk_gets_the_answer_and_the_upstream_gets_the_callers_key(client, upstream):
    reply = client.chat.completions.create(model="large", messages=HELLO)
    assert reply.choices[0].message.content == ANSWER
    assert (upstream.last.path, upstream.last.headers["authorization"]) == ("/v1/chat/completions", "Bearer sk-own")


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("policy", ["auto", "dycp", "acm", "recent", "off"])
def test_a_request_that_needs_no_pruning_is_forwarded_byte_for_byte(post, upstream, policy, stream):
    sent = (
        f'{{ "stream" : {stream},\n\t"messages": [ {{"content": "caf\\u00e9 \\/ café", "role": "user"}} ],\r\n'
        '"seed": 123456789012345678901234567890, "top_p": 1.0E0, "model":"large" }\n'
    ).encode()
    assert post(sent, policy=policy).status_code == 200
    assert upstream.last.body == sent


def test_off_forwards_a_long_request_whole_whatever_the_budget(post, upstream):
    sent = body(chat(100), "capped")
    assert tokens(post(sent, policy="off"), "saved") == 0
    assert upstream.last.body == sent


def test_pruning_changes_only_messages_and_leaves_the_kept_ones_as_they_came(post, upstream):
    messages = [{**message, "x_vendor": {"place": place}} for place, message in enumerate(chat(100))]
    odd = b'"seed":123456789012345678901234567890,"top_p":1.0E0,"vendor":{ "a" : [1, null, "\\u00e9"] }'
    post(b"{%b,%b" % (odd, body(messages)[1:]))
    assert odd in upstream.last.body
    assert list(upstream.last.json) == ["seed", "top_p", "vendor", "model", "messages"]
    assert len(upstream.last.messages) < len(messages) / 2
    assert is_subsequence(upstream.last.messages, messages)
    assert all(json.dumps(message).encode() in upstream.last.body for message in upstream.last.messages)


def test_a_route_renames_the_model_and_nothing_else(post, upstream):
    post(body(HELLO, "alias", user="u1"))
    assert upstream.last.json == {"model": "the-real-name", "messages": HELLO, "user": "u1"}


def test_the_upstream_sees_the_clients_headers_but_not_winnows(client, upstream):
    own = {"openai-organization": "org-1", "x-winnow-policy": "recent", "x-winnow-budget": "900"}
    client.chat.completions.create(model="large", messages=HELLO, extra_headers=own)
    assert upstream.last.headers["openai-organization"] == "org-1"
    assert not [name for name in upstream.last.headers if name.lower().startswith("x-winnow")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 401, 404, 422, 429, 500, 503, 529])
def test_an_error_comes_back_as_the_upstream_sent_it_and_is_not_retried(post, gateway, upstream, status, stream):
    sent, headers = b'{ "error": {"message": "No.", "vendor": 1.50} }', {**LIMITS, "retry-after": "7"}

    async def refuse(request):
        return web.Response(status=status, body=sent, content_type="application/json", headers=headers)

    upstream.script(refuse)
    response = post(body(chat(60), stream=stream))
    assert (response.status_code, response.content, len(upstream.requests)) == (status, sent, 1)
    assert {name: response.headers[name] for name in headers} == headers
    assert gateway.audit_of(response)["status"] == status


def test_the_sdk_raises_the_upstreams_own_error(client, upstream):
    upstream.script(failing(429, "Slow down.", "rate_limit_exceeded"))
    with pytest.raises(openai.RateLimitError, match="Slow down") as raised:
        client.chat.completions.create(model="large", messages=HELLO)
    assert raised.value.code == "rate_limit_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_rate_limit_headers_come_back_with_an_answer(post, upstream, stream):
    upstream.script(answering(headers=LIMITS))
    response = post(body(HELLO, stream=stream))
    assert {name: response.headers[name] for name in LIMITS} == LIMITS


def test_a_stream_comes_back_byte_for_byte_however_it_is_split(post, upstream):
    sent = b"".join(
        [
            b": keep-alive\n\n",
            chunk(prompt_filter_results=[]),
            'data: {"choices": [{"index": 0, "delta": {"content": "€ 你好"}}],\r\ndata: "x": 1.50}\r\n\r\n'.encode(),
            chunk({}, "stop"),
            event(b"[DONE]"),
        ]
    )

    async def pause(request):
        await asyncio.sleep(0.001)

    upstream.script(streaming(*(step for at in range(0, len(sent), 7) for step in (sent[at : at + 7], pause))))
    assert post(body(chat(60), stream=True)).content == sent


def test_each_chunk_reaches_the_client_before_the_next_is_written(client, upstream):
    read = threading.Semaphore(0)

    async def wait_for_the_client(request):
        assert await asyncio.to_thread(read.acquire, timeout=60)

    steps = [step for word in "abc" for step in (chunk({"content": word}), wait_for_the_client)]
    upstream.script(streaming(*steps, event(b"[DONE]")))
    words = []
    for piece in client.chat.completions.create(model="large", messages=HELLO, stream=True):
        words.append(piece.choices[0].delta.content)
        read.release()
    assert words == ["a", "b", "c"]


def test_usage_asked_for_on_the_clients_behalf_is_audited_and_hidden(client, gateway, upstream):
    stream = client.chat.completions.create(model="large", messages=chat(60), stream=True)
    pieces = list(stream)
    assert upstream.last.json["stream_options"] == {"include_usage": True}
    assert all(piece.choices and piece.usage is None for piece in pieces)
    assert gateway.audit_of(stream.response)["usage"]["prompt_tokens"] == upstream.last.tokens


def test_usage_that_the_client_asked_for_reaches_it(client, upstream):
    options = {"include_usage": True}
    *_, last = client.chat.completions.create(model="large", messages=chat(60), stream=True, stream_options=options)
    assert (last.choices, last.usage.prompt_tokens) == ([], upstream.last.tokens)


def test_an_unrouted_model_gets_a_404_that_names_the_fix_and_its_key_goes_nowhere(client, upstream):
    with pytest.raises(openai.NotFoundError, match=r"gpt-unheard-of.*`models:` in config\.yaml") as raised:
        client.chat.completions.create(model="gpt-unheard-of", messages=HELLO)
    assert (raised.value.code, raised.value.param, upstream.requests) == ("model_not_found", "model", [])


@pytest.mark.parametrize("stream", [False, True])
def test_the_headers_the_audit_line_and_the_console_line_agree(post, gateway, upstream, stream):
    post(body(chat(100)), policy="off")
    whole = upstream.last.tokens
    response = post(body(chat(100), stream=stream))
    line = gateway.audit_of(response)
    assert (line["v"], line["model"], line["policy"], line["status"]) == (1, "large", "dycp", 200)
    assert response.headers["x-winnow-policy"] == "dycp"
    assert [tokens(response, which) for which in ("in", "out", "saved")] == [
        line["tokens_in"],
        line["tokens_out"],
        line["tokens_in"] - line["tokens_out"],
    ]
    assert (line["tokens_in"], line["tokens_out"]) == (whole, upstream.last.tokens)
    assert 0 < float(response.headers["x-winnow-overhead-ms"]) == line["overhead_ms"] <= line["ttft_ms"]
    assert (line["cost"], line["cost_without"]) == pytest.approx((upstream.last.tokens * 2e-6, whole * 2e-6))
    (console,) = eventually(lambda: [text for text in gateway.output().splitlines() if line["request_id"] in text])
    assert f"{whole:,} -> {upstream.last.tokens:,} tokens" in console


def test_first_token_latency_is_timed_to_the_first_token_not_to_the_first_chunk(post, gateway, upstream):
    async def think(request):
        await asyncio.sleep(0.2)

    opening = chunk({"role": "assistant", "content": ""})
    upstream.script(streaming(opening, think, chunk({"content": "Yes."}), event(b"[DONE]")))
    assert gateway.audit_of(post(body(HELLO, stream=True)))["ttft_ms"] >= 190


def _message(**fields):
    return body([SYSTEM, {"role": "user", "content": "Hello.", **fields}])


@pytest.mark.parametrize(
    ("sent", "param"),
    [
        (b"", None),
        (b'{"model": "large", "messages": [', None),
        (b"[]", None),
        (b"\xff\xfe", None),
        (b'{"model": "large", "messages": [{"role": "user", "content": "Hello."}], "top_p": NaN}', None),
        (json.dumps({"messages": HELLO}).encode(), "model"),
        (body(HELLO, 7), "model"),
        (b'{"model": "large"}', "messages"),
        (body("Hello."), "messages"),
        (body([]), "messages"),
        (body([SYSTEM, "Hello."]), "messages[1]"),
        (body([SYSTEM, {"content": "Hello."}]), "messages[1].role"),
        (_message(role="narrator"), "messages[1].role"),
        (_message(content=7), "messages[1].content"),
        (_message(content=["Hello."]), "messages[1].content[0]"),
        (_message(content=[{"text": "Hello."}]), "messages[1].content[0].type"),
        (_message(content=[{"type": "text", "text": None}]), "messages[1].content[0].text"),
        (_message(name=7), "messages[1].name"),
        (_message(role="assistant", tool_calls={}), "messages[1].tool_calls"),
        (_message(role="assistant", tool_calls=[{"id": "a"}]), "messages[1].tool_calls[0].function"),
        (body(HELLO, stream="yes"), "stream"),
        (body(HELLO, stream=True, stream_options=[]), "stream_options"),
        (body(HELLO, max_tokens="100"), "max_tokens"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_malformed_body_gets_openais_error_with_the_field_named(post, upstream, sent, param):
    response = post(sent)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert (param or "request body") in error["message"]
    assert (set(error), upstream.requests) == ({"message", "type", "param", "code"}, [])


@pytest.mark.parametrize(
    ("header", "value", "hint"),
    [
        ("policy", "dcyp", "did you mean 'dycp'"),
        ("policy", "frugal.yaml", "Unknown policy"),
        ("budget", "plenty", "such as 8000"),
        ("budget", "0", "such as 8000"),
        ("budget", "-5", "such as 8000"),
    ],
)
def test_a_mistaken_header_is_named(post, upstream, header, value, hint):
    response = post(body(HELLO), **{header: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"], upstream.requests) == (400, f"x-winnow-{header}", [])
    assert hint in error["message"]
