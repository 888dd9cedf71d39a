"""OpenAI's SDK on the Responses API, through the gateway, against a strict server."""

import asyncio
import threading

import openai
import pytest

from harness.conversations import FACT, SYSTEM, agent_run, chat, user
from harness.formats import TOOL, as_api
from harness.servers import running_gateway
from harness.standins.responses import called, events_of, reasoned, said, tokens_of
from harness.upstreams import ANSWER, streaming
from tests.apis.conftest import HELD, openai_client
from tests.wire.forwarding import PRUNING

HELLO = {"model": "gpt-5", "input": "Hello"}


def ask(client, body, stream=False, **headers):
    """The response, and the HTTP response that carried it."""
    own = {f"x-winnow-{name}": str(value) for name, value in headers.items()}
    if not stream:
        raw = client.responses.with_raw_response.create(**body, extra_headers=own)
        return raw.parse(), raw
    with client.responses.stream(**body, extra_headers=own) as events:
        return events.get_final_response(), events._response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("policy", PRUNING)
def test_a_long_run_with_tools_and_reasoning_is_pruned_and_never_refused(world, policy, stream):
    body = as_api("responses", [SYSTEM, user(f"Mend the export ({policy}, {stream}).")], [TOOL], "gpt-5")
    for number, result in enumerate(agent_run(20)[3::2]):
        calls = [called(f"call_{number}_{n}", "read_file", {"path": f"{number}.py"}) for n in range(1 + number % 2)]
        world.gpt.responder.replies.append(
            [reasoned(f"Step {number}."), *([said(ANSWER)] if number % 8 == 7 else calls)]
        )
        response, http = ask(world.openai, body, stream, policy=policy, budget=2500)
        ids = [item.call_id for item in response.output if item.type == "function_call"]
        outputs = [{"type": "function_call_output", "call_id": own, "output": result["content"]} for own in ids]
        body["input"] += [*response.output, *(outputs or [user(f"Now check part {number}.")])]
    sent = [each.json for each in world.gpt.requests]
    assert world.gpt.responder.refusals == []
    assert max(map(tokens_of, sent)) <= 2500
    assert {each["instructions"] for each in sent} == {SYSTEM["content"]}
    assert {item["encrypted_content"] for item in sent[-1]["input"] if "summary" in item} == {"gAAA" * 200}
    line = world.gateway.audit_of(http)
    assert line["tokens_saved"] == int(http.headers["x-winnow-tokens-saved"]) > 3000
    assert (line["api"], line["prompt_tokens"]) == ("responses", response.usage.input_tokens)


def test_an_old_fact_is_recalled_and_a_count_agrees_with_what_is_forwarded(world):
    body, headers = as_api("responses", chat(120, seed=31), model="gpt-5"), {"x-winnow-budget": "3000"}
    without_store = {name: value for name, value in body.items() if name != "store"}
    counted = world.openai.responses.input_tokens.count(**without_store, extra_headers=headers)
    response, _ = ask(world.openai, body, budget=3000)
    assert FACT in str(world.gpt.last.json)
    assert counted.input_tokens == response.usage.input_tokens <= 3000


def test_a_history_that_is_upstream_passes_through_and_the_audit_says_so(world):
    body = as_api("responses", chat(30), model="gpt-5", previous_response_id="resp_1")
    _, http = ask(world.openai, body, budget=300)
    assert world.gpt.last.json == body
    assert world.gateway.audit_of(http)["plan"]["reason"] == "history is upstream"


def test_a_request_with_only_a_stored_prompt_passes_through(world):
    world.gpt.script(streaming(*events_of(world.gpt.responder.answer(HELLO))))
    sent = {"model": "gpt-5", "prompt": {"id": "pmpt_1"}, "stream": True}
    assert "response.completed" in world.http.post("/responses", json=sent).text
    assert world.gpt.last.json == sent


def test_first_token_time_comes_from_the_first_delta(world):
    events = events_of(world.gpt.responder.answer(HELLO))
    world.gpt.script(streaming(*events[:3], lambda _: asyncio.sleep(0.3), *events[3:]))
    assert world.gateway.audit_of(ask(world.openai, HELLO, stream=True)[1])["ttft_ms"] >= 300


def test_a_stream_that_breaks_off_raises_in_the_sdk(world):
    world.gpt.script(streaming(*events_of(world.gpt.responder.answer(HELLO))[:4]))
    with pytest.raises(openai.APIError, match="before the answer was complete"):
        list(world.openai.responses.create(**HELLO, stream=True))


def test_an_overflow_names_the_input(world):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(world.openai, {**HELLO, "input": "word " * 900}, budget=500)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_retrieved_cancelled_and_deleted_where_it_was_made(world, stream):
    made, responses = ask(world.openai, {**HELLO, "model": "elsewhere"}, stream)[0].id, world.openai.responses
    assert responses.retrieve(made).output_text == ANSWER
    assert list(responses.retrieve(made, stream=True, starting_after=0))[-1].type == "response.completed"
    assert responses.cancel(made).status == "cancelled"
    responses.delete(made)
    with pytest.raises(openai.NotFoundError, match="not found"):
        responses.retrieve(made)
    assert [each.method for each in world.elsewhere.requests] == ["POST", "GET", "GET", "POST", "DELETE", "GET"]
    assert world.gpt.requests == []


def test_a_response_is_found_by_another_worker_while_it_streams_and_after_a_restart(world, home):
    config = {
        "models": {
            name: {**world.config["defaults"], **world.config["models"][name]} for name in ("gpt-*", "elsewhere")
        }
    }
    events = events_of(world.elsewhere.responder.answer(HELLO))
    cancelled = threading.Event()
    world.elsewhere.script(streaming(events[0], lambda _: asyncio.to_thread(cancelled.wait, 60), *events[1:]))
    with running_gateway(home, config, "--workers", 2) as gateway, openai_client(gateway) as client:
        stream = client.responses.create(model="elsewhere", input="Hello", stream=True, background=True)
        made = next(stream).response.id
        for _ in range(6):
            with openai_client(gateway) as other:
                assert other.responses.cancel(made).status == "cancelled"
        cancelled.set()
        assert list(stream)[-1].type == "response.completed"
    with running_gateway(home, config) as gateway, openai_client(gateway) as client:
        assert client.responses.retrieve(made).id == made
    assert world.gpt.requests == []


def test_an_unknown_response_goes_nowhere_until_the_client_names_its_upstream(world):
    made = world.elsewhere.responder.answer(HELLO)["id"]
    with pytest.raises(openai.NotFoundError, match="x-winnow-model"):
        world.openai.responses.retrieve(made)
    assert not any(upstream.requests for upstream in world.ups)
    assert world.openai.responses.retrieve(made, extra_headers={"x-winnow-model": "elsewhere"}).id == made


def test_a_held_key_fetches_a_response_only_for_the_client_that_made_it(world):
    made = ask(world.openai, {**HELLO, "model": "held"})[0].id
    assert world.openai.responses.retrieve(made).id == made
    assert world.gpt.last.headers["authorization"] == f"Bearer {HELD}"
    with openai_client(world.gateway, "another-key") as other, pytest.raises(openai.NotFoundError):
        other.responses.retrieve(made, extra_headers={"x-winnow-model": "held"})
    assert len(world.gpt.requests) == 2
