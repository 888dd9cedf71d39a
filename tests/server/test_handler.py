"""What agents and browsers need of the handler, and what its record says."""

import asyncio
import json
import threading

import openai
import pytest
import zstandard
from aiohttp import web

from gateway.apis.fields import MAX_BODY
from harness.calls import CLIENT, HELLO, ask, code, post, saved
from harness.conversations import FACT, QUESTION, agent_run, assistant, chat, history, tool_round, user
from harness.servers import running_gateway
from harness.standins import responses
from harness.upstreams import ANSWER, chat_upstream, chunk, event, failing, streaming

KEY = "web-0123456789abcdef"
SIGNED = {"x-winnow-key": KEY}
TOO_LONG = {"message": "Your input exceeds the context window of this model.", "code": "context_length_exceeded"}


@pytest.fixture(scope="module")
def servers():
    with chat_upstream() as chatting, responses.responses_upstream() as responding:
        yield chatting, responding


@pytest.fixture
def upstream(servers):
    servers[0].reset()
    return servers[0]


@pytest.fixture
def gpt(servers):
    servers[1].reset()
    return servers[1]


@pytest.fixture(scope="module")
def gateway(new_home, servers):
    chatting, responding = servers
    models = {
        "model*": {"base_url": chatting.url},
        "gpt*": {"base_url": responding.url},
        "small": {"base_url": responding.url, "policy": "auto", "context_window": "8k"},
        "shadowed": {"base_url": responding.url, "shadow": True},
    }
    config = {"defaults": {"policy": "dycp", "context_window": "200k"}, "models": models}
    with running_gateway(new_home(), config, env={"WINNOW_KEYS": f"web={KEY}"}) as gateway:
        yield gateway
        assert "Traceback" not in gateway.output()


def respond(gateway, items, model="gpt", headers=None, path="responses", **fields):
    body = {"model": model, "input": items, **fields}
    return post(gateway, json.dumps(body), path, {**SIGNED, **(headers or {})})


def test_a_websocket_gets_426_and_is_no_failure_in_the_audit(gateway):
    before = len(gateway.audit())
    headers = {"connection": "Upgrade", "upgrade": "WebSocket", **SIGNED}
    assert CLIENT.get(f"{gateway.url}/v1/responses", headers=headers).status_code == 426
    assert len(gateway.audit()) == before


def test_a_zstd_body_is_read_in_however_many_frames_and_limited_by_its_plain_size(gateway, upstream):
    plain = json.dumps({"model": "model", "messages": HELLO}).encode()
    headers = {"content-encoding": "zstd", **SIGNED}
    compress = zstandard.ZstdCompressor(write_content_size=False).compress
    assert post(gateway, compress(plain[:20]) + compress(plain[20:]), headers=headers).is_success
    assert upstream.last.body == plain
    assert "content-encoding" not in upstream.last.headers
    assert code(post(gateway, compress(plain)[:-9], headers=headers)) == (400, "invalid_request")
    assert code(post(gateway, plain, headers=headers)) == (400, "invalid_request")
    too_much = compress(bytes(MAX_BODY + 1))
    assert code(post(gateway, too_much, headers=headers)) == (400, "context_length_exceeded")


def test_codex_gets_its_own_providers_list_of_models(gateway, upstream):
    upstream.script(streaming(b'{"models": []}', headers={"content-type": "application/json"}))
    listed = CLIENT.get(f"{gateway.url}/v1/models?client_version=1", headers={"x-winnow-model": "model", **SIGNED})
    assert listed.json() == {"models": []}
    assert upstream.last.path == "/v1/models?client_version=1"


@pytest.mark.parametrize("origin", ["https://chat.example", "app://obsidian.md"])
def test_with_gateway_keys_a_preflight_is_answered_and_a_page_can_read_every_reply(gateway, upstream, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-winnow-key"}
    preflight = CLIENT.options(f"{gateway.url}/v1/chat/completions", headers={"origin": origin, **asked})
    assert preflight.is_success
    assert preflight.headers["access-control-allow-headers"] == asked["access-control-request-headers"]
    assert not upstream.requests
    upstream.script(failing(429, headers={"access-control-allow-origin": "https://provider.example"}))
    signed = {"origin": origin, **SIGNED}
    replies = [
        ask(gateway, headers=signed),
        ask(gateway, headers=signed, stream=True),
        ask(gateway, headers={"origin": origin}),
    ]
    assert [reply.status_code for reply in replies] == [429, 200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in (preflight, *replies)} == {"*"}
    assert {reply.headers["access-control-expose-headers"] for reply in replies} == {"*"}
    assert "access-control-allow-origin" not in CLIENT.get(f"{gateway.url}/metrics", headers=signed).headers


@pytest.mark.parametrize("header", ["X-Claude-Code-Session-Id", "session_id", "session-id"])
def test_the_record_names_the_clients_own_session(gateway, header):
    assert gateway.audit_of(ask(gateway, headers={header: "abc-123", **SIGNED}))["session"] == "abc-123"


def test_without_a_header_a_session_is_a_conversation_and_cannot_be_guessed_from_its_text(gateway):
    def session(messages, **headers):
        return gateway.audit_of(ask(gateway, messages, headers={**SIGNED, **headers}))["session"]

    first = session([user("One.")])
    assert session([user("One."), assistant("Yes?"), user("Two.")]) == first
    assert session([user("Two.")]) != first
    assert session([user("One.")], authorization="Bearer another") != first


def test_the_record_says_whose_failure_it_was(gateway, upstream):
    def blame(response):
        return gateway.audit_of(response).get("blame")

    upstream.script(failing(429), streaming(chunk({"content": "One"})))
    assert blame(ask(gateway, headers=SIGNED)) == "upstream"
    assert blame(ask(gateway, headers=SIGNED, stream=True)) == "upstream"
    assert blame(ask(gateway, model="unknown", headers=SIGNED)) == "client"
    assert blame(ask(gateway)) == "client"
    assert blame(ask(gateway, headers=SIGNED)) is None


def test_an_overflow_inside_a_chat_stream_is_retried_unseen(gateway, upstream):
    upstream.script(streaming(chunk({"role": "assistant"}), event({"error": TOO_LONG})))
    response = ask(gateway, chat(80), "model-1", {"x-winnow-policy": "recent", **SIGNED}, stream=True)
    first, second = upstream.requests
    assert second.tokens < first.tokens
    assert "error" not in response.text
    assert response.text.count('"role"') == 1
    line = gateway.audit_of(response)
    assert (line["status"], line["retries"]) == (200, 1)


def test_an_overflow_inside_a_responses_stream_is_retried_and_the_client_sees_one_response(gateway, gpt):
    refused = {"id": "resp_refused", "instructions": "Be brief. " * 500, "output": []}
    created = responses.event("response.created", response=refused)
    failed = responses.event("response.failed", response={**refused, "error": TOO_LONG})
    gpt.script(streaming(created, lambda _: asyncio.sleep(0.05), failed))
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0)
    with client.responses.stream(model="gpt-1", input=chat(80), extra_headers={"x-winnow-policy": "recent"}) as stream:
        assert "resp_refused" not in str(list(stream))
        assert stream.get_final_response().output_text == ANSWER
    assert len(gpt.requests) == 2


@pytest.mark.parametrize(
    "events",
    [
        [chunk({"content": "One"}), event({"error": TOO_LONG})],
        [chunk({"role": "assistant"}), event({"error": {"message": "Overloaded."}})],
    ],
    ids=["after the first token", "no overflow"],
)
def test_any_other_error_inside_a_stream_is_relayed(gateway, upstream, events):
    upstream.script(streaming(*events))
    response = ask(gateway, chat(80), headers=SIGNED, stream=True)
    assert response.content == b"".join(events)
    assert len(upstream.requests) == 1
    assert gateway.audit_of(response)["status"] == 502


def test_opening_events_are_not_held_for_as_long_as_a_model_thinks(gateway, upstream):
    heard = threading.Event()
    opening = chunk({"role": "assistant"})
    rest = chunk({"content": "One"}, "stop") + event(b"[DONE]")
    upstream.script(streaming(opening, lambda _: asyncio.to_thread(heard.wait, 60), rest))
    body = {"model": "model", "messages": chat(20), "stream": True}
    with CLIENT.stream("POST", f"{gateway.url}/v1/chat/completions", json=body, headers=SIGNED) as response:
        chunks = response.iter_raw()
        assert next(chunks) == opening
        heard.set()
        assert b"".join(chunks) == rest


def repeating_the_user(stream):
    """As a compaction does."""

    async def handle(request):
        items = [item for item in request["received"].json["input"] if item.get("role") == "user"]
        output = [*items, {"type": "compaction", "encrypted_content": "gAAA"}]
        reply = {"id": "resp_compacted", "output": output}
        if not stream:
            return web.json_response(reply)
        events = [responses.event("response.output_item.done", item=item) for item in output]
        return await streaming(*events, responses.event("response.completed", response=reply))(request)

    return handle


@pytest.mark.parametrize(
    ("path", "ending", "stream"),
    [("responses/compact", [], False), ("responses", [{"type": "compaction_trigger"}], True)],
)
def test_a_compaction_is_cut_to_the_window_cannot_ask_and_returns_none_of_our_notes(gateway, gpt, path, ending, stream):
    gpt.script(repeating_the_user(stream))
    items = [*chat(200)[1:], *ending]
    response = respond(gateway, items, "small", path=path, stream=stream)
    assert gpt.last.path == f"/v1/{path}"
    assert saved(response) > 10_000
    forwarded = gpt.last.body.decode()
    assert "<earlier_" in forwarded
    assert "<recall" not in forwarded
    assert "earlier_" not in response.text
    assert QUESTION in response.text
    assert gateway.audit_of(response)["api"] == "responses"


def test_the_record_counts_results_that_are_read_again(gateway, upstream):
    run = agent_run(30, lines=300)
    headers = {"x-winnow-policy": "auto", "x-winnow-budget": "40k", **SIGNED}
    assert saved(ask(gateway, run, headers=headers)) > 0
    path = json.loads(run[4]["tool_calls"][0]["function"]["arguments"])
    again = ask(gateway, [*run, *tool_round("again", "read_file", path, run[5]["content"])], headers=headers)
    assert gateway.audit_of(again)["rereads"] == 1


def long_chat(seed):
    return [user(f"This is conversation {seed}."), assistant("Yes."), *chat(80, seed)[1:-1], user("A haiku on snow?")]


def continued(items):
    return [*items, assistant(ANSWER), user("And one on rain?")]


def test_a_stored_response_goes_whole_until_its_conversation_is_seen_to_resend(gateway, gpt):
    items = long_chat(1)
    first = respond(gateway, items)
    assert gpt.last.json["input"] == items
    assert respond(gateway, "Who teaches me?", previous_response_id=first.json()["id"]).is_success
    assert saved(respond(gateway, continued(items))) > 0
    assert saved(respond(gateway, long_chat(2), store=False)) > 0


def test_an_unrelated_short_request_is_no_sign_of_resending(gateway):
    assert respond(gateway, "Summarise the report. " * 500).is_success
    items = [
        user("Here is my diary."),
        assistant("Go on."),
        *history(80, seed=3)[::2],
        assistant("I see."),
        user("So?"),
    ]
    assert gateway.audit_of(respond(gateway, items))["plan"]["reason"] == "the provider stores this response"


@pytest.mark.parametrize("stream", [False, True])
def test_going_on_from_a_pruned_response_is_refused_and_the_conversation_then_stays_whole(gateway, gpt, stream):
    items = long_chat(10 + stream)
    respond(gateway, items)
    items = continued(items)
    assert saved(respond(gateway, items, stream=stream)) > 0
    assert FACT not in str(gpt.last.json)
    made = list(gpt.responder.stored)[-1]
    refusal = respond(gateway, "Who teaches me?", previous_response_id=made)
    assert code(refusal) == (400, "previous_response_not_found")
    assert len(gpt.requests) == 2
    resent = respond(gateway, continued(items))
    assert FACT in str(gpt.last.json)
    assert respond(gateway, "Who teaches me?", previous_response_id=resent.json()["id"]).is_success


def test_a_budget_still_holds_for_a_stored_response_which_then_cannot_be_continued(gateway):
    cut = respond(gateway, long_chat(4), headers={"x-winnow-budget": "2000"})
    assert int(cut.headers["x-winnow-tokens-out"]) <= 2000
    assert respond(gateway, "More.", previous_response_id=cut.json()["id"]).status_code == 400


def test_a_shadowed_response_can_always_be_continued(gateway):
    whole = respond(gateway, long_chat(5), "shadowed", {"x-winnow-budget": "2000"})
    assert respond(gateway, "More.", "shadowed", previous_response_id=whole.json()["id"]).is_success
