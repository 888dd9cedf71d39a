"""Anthropic's SDK, through the gateway, against a strict server."""

import asyncio

import anthropic
import pytest

from harness.conversations import FACT, SYSTEM, agent_run, assistant, chat, history, user
from harness.formats import TOOL, as_api
from harness.standins.anthropic import BINDING_BETA, event, events_of, marks_of, text, thought, tokens_of, tool_use
from harness.upstreams import ANSWER, streaming
from tests.apis.conftest import KEY
from tests.wire.forwarding import PRUNING

MODEL = "claude-fable-5-1"
MARK = {"type": "ephemeral"}


def request(messages, model=MODEL, **fields):
    return as_api("messages", messages, [TOOL], model, **fields)


def terms(policy, budget=None):
    return {"x-winnow-policy": policy, **({"x-winnow-budget": str(budget)} if budget else {})}


def ask(world, body, headers, stream=False):
    """The reply, and the HTTP response."""
    if not stream:
        raw = world.anthropic.messages.with_raw_response.create(**body, extra_headers=headers)
        return raw.parse(), raw
    with world.anthropic.messages.stream(**body, extra_headers=headers) as events:
        return events.get_final_message(), events.response


def work(world, upstream, body, headers, rounds, stream=False):
    """An agent's loop, with thinking in every round and a new task in every eighth. Gives the tokens saved in each."""
    saved = []
    for number, result in enumerate(agent_run(rounds)[3::2]):
        calls = [tool_use(f"toolu_{number}_{n}", "read_file", {"path": f"{number}.py"}) for n in range(1 + number % 2)]
        upstream.claude.replies.append([thought(f"Step {number}."), *([text(ANSWER)] if number % 8 == 7 else calls)])
        reply, response = ask(world, body, headers, stream)
        saved.append(int(response.headers["x-winnow-tokens-saved"]))
        uses = [block.id for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": own, "content": result["content"]} for own in uses]
        body["messages"] += [assistant(reply.content), user(results or f"Now check part {number}.")]
    return saved


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("policy", PRUNING)
def test_a_long_run_with_tools_and_signed_thinking_is_pruned_and_never_refused(world, policy, stream):
    body = request([SYSTEM, user(f"Mend the export ({policy}, {stream}).")], thinking={"type": "adaptive"})
    saved = work(world, world.claude, body, terms(policy, 2500), 20, stream)
    assert saved[-1] > 3000
    assert world.claude.claude.refusals == []
    assert len(world.claude.requests) == 20
    assert max(tokens_of(each.json) for each in world.claude.requests) <= 2500
    assert {str(each.json["system"]).count(SYSTEM["content"]) for each in world.claude.requests} == {1}


def test_the_server_would_refuse_a_cut_that_ignored_the_signatures(world):
    body = request([SYSTEM, user("Mend the export by hand.")])
    work(world, world.claude, body, terms("off"), 4)
    del body["messages"][1:3]
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        strict = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
        ask(world, {**body, "thinking": strict}, {**terms("off"), "anthropic-beta": BINDING_BETA})


@pytest.mark.parametrize(("later", "rejected"), [(terms("recent"), 0), (terms("off"), 2)], ids=["known", "forgotten"])
def test_a_conversation_that_was_once_cut_can_later_go_whole(world, later, rejected):
    body = request([SYSTEM, user(f"Mend the export, then go whole under {later}.")])
    assert any(work(world, world.claude, body, terms("recent", 1500), 8))
    assert work(world, world.claude, body, later, 2) == [0, 0]
    assert len(world.claude.claude.refusals) == rejected


def test_an_upstream_without_drop_block_gets_the_conversation_without_its_thinking(world):
    body = request([SYSTEM, user("Mend the export without the beta.")], "no-beta")
    assert any(work(world, world.no_beta, body, terms("recent", 1500), 8))
    assert b"signature" not in world.no_beta.last.body


def test_a_cut_never_invalidates_claudes_thinking_behind_the_responses_api(world):
    items, saved = [user("Mend the export through litellm.")], []
    for number, result in enumerate(agent_run(8)[3::2]):
        world.claude.claude.replies.append([thought(f"Step {number}."), tool_use(f"toolu_{number}", "read_file", {})])
        body = {**as_api("responses", [SYSTEM], [TOOL], "translated"), "input": items}
        raw = world.openai.responses.with_raw_response.create(**body, extra_headers=terms("recent", 1500))
        saved.append(int(raw.headers["x-winnow-tokens-saved"]))
        output = {"type": "function_call_output", "call_id": f"toolu_{number}", "output": result["content"]}
        items = [*items, *raw.parse().output, output]
    assert saved[-1] > 0
    assert b"signature" in world.claude.last.body
    assert world.claude.claude.refusals == []


@pytest.mark.parametrize("client_marks", [False, True])
def test_a_held_prefix_is_read_from_the_cache(world, client_marks):
    run, usages = agent_run(70, seed=10 + client_marks), []
    for stop in range(100, len(run) + 1, 2):
        body = request(run[:stop])
        if client_marks:
            body["system"] = [{**text(body["system"]), "cache_control": MARK}]
            for place in (2, -3, -1):
                body["messages"][place]["content"][0]["cache_control"] = MARK
        reply, response = ask(world, body, terms("auto", 6000))
        usages.append(reply.usage)
        assert len(marks_of(world.claude.last.json)) <= 4
    read = sum(usage.cache_read_input_tokens for usage in usages)
    assert read > sum(usage.input_tokens + usage.cache_creation_input_tokens for usage in usages)
    line = world.gateway.audit_of(response)
    assert (line["api"], line["cached_tokens"], line["measured"]) == (
        "messages",
        usages[-1].cache_read_input_tokens,
        True,
    )


def test_a_short_request_arrives_as_it_was_sent_with_anthropics_headers(world):
    sent = b'{"model": "claude-fable-5-1",  "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}'
    headers = {"x-api-key": KEY, "anthropic-version": "2023-06-01", "anthropic-beta": "one,two"}
    assert world.http.post("/messages?beta=true", content=sent, headers=headers).json()["content"] == [text(ANSWER)]
    assert (world.claude.last.path, world.claude.last.body) == ("/v1/messages?beta=true", sent)
    assert {name: world.claude.last.headers[name] for name in headers} == headers


def test_first_token_time_and_usage_come_from_the_streams_events(world):
    start, *rest = events_of(world.claude.claude.answer(request([user("Hi")])))
    world.claude.script(streaming(start, lambda _: asyncio.sleep(0.3), *rest))
    reply, response = ask(world, request([user("Hi")]), {}, stream=True)
    line = world.gateway.audit_of(response)
    assert line["ttft_ms"] >= 300
    assert (line["prompt_tokens"], line["usage"]["output_tokens"]) == (reply.usage.input_tokens, 5)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ([], "before the answer was complete"),
        ([event("error", error={"type": "overloaded_error"})], "overloaded_error"),
    ],
)
def test_a_stream_that_breaks_off_raises_in_the_sdk(world, ending, words):
    world.claude.script(streaming(*events_of(world.claude.claude.answer(request([user("Hi")])))[:4], *ending))
    with pytest.raises(anthropic.APIStatusError, match=words):
        ask(world, request([user("Hi")]), {}, stream=True)


def test_the_gateways_own_errors_have_anthropics_shape(world):
    with pytest.raises(anthropic.NotFoundError) as unrouted:
        ask(world, request([user("Hi")], "nowhere"), {})
    assert (unrouted.value.body["type"], unrouted.value.body["error"]["type"]) == ("error", "not_found_error")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(world, request([user("word " * 900)]), terms("auto", 500))
    assert world.claude.requests == []


def count(world, body, headers):
    fields = {name: value for name, value in body.items() if name != "max_tokens"}
    return world.anthropic.messages.with_raw_response.count_tokens(**fields, extra_headers=headers)


def test_a_count_is_of_what_would_be_forwarded_and_is_not_audited_as_a_saving(world):
    body = request(chat(60, seed=21))
    counted = count(world, body, terms("dycp"))
    reply, _ = ask(world, body, terms("dycp"))
    assert FACT in str(world.claude.last.json)
    assert counted.parse().input_tokens == reply.usage.input_tokens < tokens_of(body) / 2
    assert count(world, body, terms("off")).parse().input_tokens == tokens_of(body)
    line = world.gateway.audit_of(counted)
    assert (line["api"], line["status"], line["tokens_saved"], line["cost"]) == ("count", 200, 0, None)


def test_what_cannot_fit_is_counted_whole(world):
    body = request([user("word " * 900)])
    assert count(world, body, terms("auto", 500)).parse().input_tokens == tokens_of(body)


def test_counting_leaves_the_stored_plan_alone(world):
    talk, bodies = [SYSTEM, *history(100, seed=22)], []
    for key, counting in (("one", False), ("other", True)):
        headers = {"x-api-key": key, **terms("auto")}
        for stop in (196, 198, 200):
            ask(world, request(talk[:stop]), headers)
            if counting:
                count(world, request([*talk[: stop - 1], user("Is the pear tree ripe?")]), headers | terms("auto", 900))
        bodies.append([each.json for each in world.claude.requests if each.path == "/v1/messages"][-1])
    assert bodies[0] == bodies[1]
