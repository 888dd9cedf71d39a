"""Hosted providers, through real litellm, against local servers that enforce their wire formats."""

import asyncio
import base64
import json
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from aiohttp import web

from harness.conversations import FACT, SYSTEM, agent_run, assistant, chat, history, user
from harness.servers import eventually, free_port, running_gateway
from harness.standins import anthropic as claude
from harness.standins.bedrock import ACCESS_KEY, bedrock_upstream
from harness.standins.chat import check_azure, check_mistral, tool_calling_upstream
from harness.standins.gemini import ARGUMENTS, SIGNATURE, gemini_upstream
from harness.standins.responses import responses_upstream
from harness.upstreams import ANSWER, chat_upstream, failing, streaming

KEY, HELD, AMBIENT = "the-callers-key", "the-gateways-own-key", "a-key-in-the-environment"
MODELS = {
    "anthropic": "claude-sonnet-5-5",
    "bedrock": "us.anthropic.claude-sonnet-5-5",
    "gemini": "gemini-3.5-flash",
    "mistral": "mistral-large-latest",
    "azure": "gpt-4o",
}
CLAUDES = ["anthropic", "bedrock"]
WINDOW = 6000
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
HELLO = [user("Hello")]


@pytest.fixture(scope="module")
def world(new_home):
    with ExitStack() as stack:
        servers = {
            "anthropic": claude.claude_upstream(minimum=512),
            "bedrock": bedrock_upstream(minimum=512),
            "gemini": gemini_upstream(),
            "mistral": tool_calling_upstream(check_mistral, always_usage=True),
            "azure": tool_calling_upstream(check_azure),
            "openai": responses_upstream(),
            "small-anthropic": claude.claude_upstream(window=WINDOW),
            "small-bedrock": bedrock_upstream(window=WINDOW),
            "small-gemini": gemini_upstream(WINDOW),
            "outside": chat_upstream(failing(502)),
        }
        ups = {name: stack.enter_context(server) for name, server in servers.items()}
        outside, routes = ups.pop("outside"), {}
        for name, up in ups.items():
            provider = name.removeprefix("small-")
            url = up.url.removesuffix("/v1") if provider == "azure" else up.url
            routes[name] = {"provider": provider, "base_url": url, "upstream_model": MODELS.get(provider, "gpt-5")}
        routes |= {
            "held": {**routes["mistral"], "api_key_env": "HELD"},
            "impatient": {**routes["anthropic"], "timeout": 0.5},
            "down": {**routes["anthropic"], "base_url": f"http://127.0.0.1:{free_port()}"},
            "embed": {**routes["gemini"], "upstream_model": "gemini-embedding-001"},
            "any/*": {**routes["gemini"], "upstream_model": "*"},
            "keyless": {"provider": "mistral"},
        }
        # Whatever is not for loopback arrives at `outside` instead.
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), outside.url[:-3])
        env = {
            **proxies,
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
            **dict.fromkeys(("MISTRAL_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AZURE_API_KEY"), AMBIENT),
            "HELD": HELD,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": "fake",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        gateway = stack.enter_context(running_gateway(new_home(), {"models": routes}, env=env))
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0)
        messages = anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0).messages
        yield SimpleNamespace(gateway=gateway, ups=ups, client=client, chat=client.chat.completions, messages=messages)
        assert not outside.requests
        assert "Traceback" not in gateway.output()


@pytest.fixture(autouse=True)
def fresh(world):
    for up in world.ups.values():
        up.reset()
        if hasattr(up, "claude"):
            for state in (up.claude.replies, up.claude.refusals, up.claude.usages, up.claude.cache):
                state.clear()


def complete(world, stream, **request):
    if not stream:
        return world.chat.create(**request)
    with world.chat.stream(**request, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


def will_call(world, provider):
    if provider in CLAUDES:
        world.ups[provider].claude.replies.append([claude.tool_use("toolu_1", "weather", ARGUMENTS)])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", MODELS)
def test_a_pruned_conversation_is_answered_with_its_usage(world, provider, stream):
    budget = {"x-winnow-budget": "2000"}
    answer = complete(world, stream, model=provider, messages=chat(60), extra_headers=budget)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (ANSWER, "stop")
    assert 100 < answer.usage.prompt_tokens <= 2000
    assert answer.usage.completion_tokens == 5
    assert FACT in world.ups[provider].last.body.decode()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", MODELS)
def test_a_tool_is_called_and_its_result_taken(world, provider, stream):
    will_call(world, provider)
    choice = complete(world, stream, model=provider, messages=HELLO, tools=TOOLS).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == ARGUMENTS
    made = {"id": call.id, "type": "function", "function": {"name": "weather", "arguments": call.function.arguments}}
    messages = [
        *HELLO,
        assistant(None, tool_calls=[made]),
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    assert complete(world, stream, model=provider, messages=messages, tools=TOOLS).choices[0].message.content == ANSWER
    assert provider != "gemini" or SIGNATURE in world.ups[provider].last.body.decode()


@pytest.mark.parametrize("provider", MODELS)
def test_usage_asked_for_on_the_clients_behalf_is_audited_and_not_shown(world, provider):
    body = {"model": provider, "messages": chat(40), "stream": True}
    headers = {"authorization": f"Bearer {KEY}", "x-winnow-budget": "1500"}
    response = httpx.post(f"{world.gateway.url}/v1/chat/completions", json=body, headers=headers, timeout=60)
    assert response.text.endswith("data: [DONE]\n\n")
    assert '"usage"' not in response.text
    line = world.gateway.audit_of(response)
    assert line["usage"]["prompt_tokens"] > 100
    assert 0 < line["cost"] < line["cost_without"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", MODELS)
def test_a_rate_limit_keeps_its_status_and_header_and_is_not_retried(world, provider, stream):
    world.ups[provider].script(failing(429, "Slow down, please.", headers={"retry-after": "7"}))
    with pytest.raises(openai.RateLimitError) as raised:
        world.chat.create(model=provider, messages=HELLO, stream=stream)
    assert raised.value.body["message"] == "Slow down, please."
    assert raised.value.response.headers["retry-after"] == "7"
    assert len(world.ups[provider].requests) == 1


@pytest.mark.parametrize("status", [400, 401, 503])
@pytest.mark.parametrize("provider", MODELS)
def test_other_errors_keep_their_status_and_are_not_retried(world, provider, status):
    world.ups[provider].script(failing(status))
    with pytest.raises(openai.APIStatusError) as raised:
        world.chat.create(model=provider, messages=HELLO)
    assert raised.value.status_code == status
    assert len(world.ups[provider].requests) == 1


@pytest.mark.parametrize("provider", ["small-anthropic", "small-bedrock", "small-gemini"])
def test_an_overflow_is_mended_before_the_first_byte_and_remembered(world, provider):
    request = {"model": provider, "extra_headers": {"x-winnow-policy": "recent"}}
    assert complete(world, True, messages=chat(90), **request).usage.prompt_tokens <= WINDOW
    assert len(world.ups[provider].requests) > 1
    world.ups[provider].reset()
    assert complete(world, False, messages=chat(90, seed=1), **request).usage.prompt_tokens <= WINDOW
    assert len(world.ups[provider].requests) == 1


def opening_events():
    message = claude.Claude().answer({"messages": HELLO, "max_tokens": 9})
    return claude.events_of(message)[:4]


@pytest.mark.parametrize("end", [[], [claude.event("error", error={"type": "overloaded_error", "message": "Busy"})]])
def test_a_stream_that_fails_or_stops_midway_raises_in_the_client(world, end):
    world.ups["anthropic"].script(streaming(*opening_events(), *end))
    with pytest.raises(openai.APIError):
        list(world.chat.create(model="anthropic", messages=HELLO, stream=True))


def test_chunks_come_as_they_are_made_and_a_client_that_leaves_ends_the_call(world):
    dropped = threading.Event()

    async def wait_for_the_drop(request):
        while request.transport and not request.transport.is_closing():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        dropped.set()

    world.ups["anthropic"].script(streaming(*opening_events(), wait_for_the_drop))
    with world.chat.create(model="anthropic", messages=HELLO, stream=True) as stream:
        assert next(chunk for chunk in stream if chunk.choices[0].delta.content).choices[0].delta.content == ANSWER
    eventually(dropped.is_set, 20)


def test_a_provider_that_is_down_or_silent_is_a_502_or_504(world):
    async def silent(request):
        await asyncio.sleep(3)
        return web.Response()

    world.ups["anthropic"].script(silent)
    for model, status in (("impatient", 504), ("down", 502)):
        with pytest.raises(openai.APIStatusError) as raised:
            world.chat.create(model=model, messages=HELLO)
        assert raised.value.status_code == status


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_nothing_in_a_body_becomes_a_setting(world, path):
    elsewhere = world.ups["azure"].url
    settings = {
        **dict.fromkeys(("api_base", "base_url"), elsewhere),
        **{name: {"api_key": "own"} for name in ("headers", "extra_headers", "extra_body", "metadata")},
        "api_key": "own",
        "mock_response": "Mocked",
        "custom_llm_provider": "openai",
        "fallbacks": [{"model": "openai/gpt-4o", "api_base": elsewhere}],
    }
    body = {"model": "held", "max_tokens": 9, "input" if path == "responses" else "messages": HELLO, **settings}
    response = httpx.post(f"{world.gateway.url}/v1/{path}", json=body, timeout=60)
    assert ANSWER in response.text
    sent = world.ups["mistral"].last
    assert sent.headers["authorization"] == f"Bearer {HELD}"
    assert "api_key" not in sent.headers
    assert not world.ups["azure"].requests


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        ("messages", {"type": "advisor_20260301", "name": "advisor", "model": "openai/gpt-4o"}),
        ("responses", {"type": "file_search", "vector_store_ids": ["vs_1"]}),
        ("responses", {"type": "mcp", "server_label": "own", "server_url": "litellm_proxy"}),
    ],
)
def test_a_tool_that_litellm_would_run_itself_is_refused(world, path, tool):
    body = {"model": "held", "max_tokens": 9, "input" if path == "responses" else "messages": HELLO, "tools": [tool]}
    response = httpx.post(f"{world.gateway.url}/v1/{path}", json=body, timeout=60)
    assert (response.status_code, world.ups["mistral"].requests) == (400, [])
    assert "built-in tools" in response.text


def test_an_image_is_not_fetched_from_the_gateways_own_network(world):
    image = {"type": "image_url", "image_url": {"url": f"{world.ups['azure'].url}/private.png"}}
    with pytest.raises(openai.APIStatusError):
        world.chat.create(model="bedrock", messages=[user([claude.text("What is this?"), image])])
    assert not world.ups["azure"].requests


@pytest.mark.parametrize("name", ["../../files", "x?key=1", "http://127.0.0.1:1/x", "a b"])
def test_a_models_name_cannot_change_the_url(world, name):
    with pytest.raises(openai.BadRequestError, match="model"):
        world.chat.create(model=f"any/{name}", messages=HELLO)
    assert not world.ups["gemini"].requests


@pytest.mark.parametrize("provider", ["anthropic", "gemini", "mistral", "azure"])
def test_the_key_is_the_callers_and_never_one_from_the_environment(world, provider):
    world.chat.create(model=provider, messages=HELLO)
    httpx.post(f"{world.gateway.url}/v1/chat/completions", json={"model": provider, "messages": HELLO}, timeout=60)
    keyed, keyless = (" ".join(request.headers.values()) for request in world.ups[provider].requests)
    assert KEY in keyed
    assert AMBIENT not in keyed + keyless


@pytest.mark.parametrize(("model", "key"), [("keyless", ""), ("mistral", "os.environ/HELD")])
def test_a_caller_without_a_key_of_its_own_is_told_so(world, model, key):
    body = {"model": model, "messages": HELLO}
    response = httpx.post(f"{world.gateway.url}/v1/chat/completions", json=body, headers={"x-api-key": key}, timeout=60)
    assert response.status_code == 401
    assert "api_key_env" in response.json()["error"]["message"]


def test_an_error_does_not_show_the_gateways_key(world):
    world.ups["mistral"].script(failing(401, f"Incorrect API key: {HELD}"))
    with pytest.raises(openai.AuthenticationError, match=r"Incorrect API key") as raised:
        world.chat.create(model="held", messages=HELLO)
    assert HELD not in raised.value.response.text + world.gateway.output()


def test_an_unsupported_field_is_left_out_unless_the_answer_depends_on_it(world):
    world.chat.create(model="anthropic", messages=HELLO, presence_penalty=0.5, n=1, store=False)
    with pytest.raises(openai.BadRequestError, match="does not support 'n'"):
        world.chat.create(model="anthropic", messages=HELLO, n=3)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_come_in_openais_shape(world, encoding):
    answer = world.client.embeddings.create(model="embed", input=["a", "b"], encoding_format=encoding)
    assert [item.embedding for item in answer.data] == [pytest.approx([0.6, 0.8])] * 2


@pytest.mark.parametrize("provider", [*CLAUDES, "gemini", "mistral", "openai"])
def test_the_responses_api_reaches_any_provider(world, provider):
    assert world.client.responses.create(model=provider, input=chat(5)).output_text == ANSWER
    with world.client.responses.stream(model=provider, input=chat(5)) as stream:
        response = stream.get_final_response()
    assert response.output_text == ANSWER
    assert response.usage.input_tokens > 100


@pytest.mark.parametrize("provider", [*CLAUDES, "gemini", "mistral"])
def test_the_messages_api_reaches_any_provider(world, provider):
    request = {"model": provider, "messages": chat(5)[1:], "system": SYSTEM["content"]}
    assert world.messages.create(**request, max_tokens=99).content[0].text == ANSWER
    with world.messages.stream(**request, max_tokens=99) as stream:
        message = stream.get_final_message()
    assert message.content[0].text == ANSWER
    assert message.usage.input_tokens * 0.9 <= world.messages.count_tokens(**request).input_tokens < 1000
    world.ups[provider].script(failing(429))
    with pytest.raises(anthropic.RateLimitError) as raised:
        world.messages.create(**request, max_tokens=99, stream=True)
    assert provider == "anthropic" or raised.value.body["error"]["type"] == "rate_limit_error"


def test_a_stored_response_is_continued_retrieved_cancelled_and_deleted(world):
    responses, stored = world.client.responses, world.ups["openai"].responder.stored
    made = responses.create(model="openai", input="Hello")
    own_id = list(stored)[-1]
    responses.create(model="openai", input="Go on", previous_response_id=made.id)
    assert world.ups["openai"].last.json["previous_response_id"] == own_id
    assert responses.retrieve(made.id).output_text == ANSWER
    assert list(responses.retrieve(made.id, stream=True))[-1].type == "response.completed"
    assert responses.cancel(made.id).status == "cancelled"
    responses.delete(made.id)
    assert own_id not in stored
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(made.id, extra_headers={"x-winnow-model": "openai"})


def test_a_responses_id_cannot_choose_the_provider(world):
    forged = base64.b64encode(b"litellm:custom_llm_provider:azure;model_id:None;response_id:resp_1").decode()
    with pytest.raises(openai.NotFoundError):
        world.client.responses.retrieve(f"resp_{forged}", extra_headers={"x-winnow-model": "openai"})
    assert world.ups["openai"].last.path == "/v1/responses/resp_1"


def test_history_is_not_lost_in_silence_where_the_provider_stores_none(world):
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        world.client.responses.create(model="anthropic", input="Go on", previous_response_id="resp_1")


def cache_figures(up):
    return [(usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]) for usage in up.claude.usages]


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("provider", CLAUDES)
def test_a_prefix_is_cached_once_it_has_repeated(world, provider, api):
    messages = [SYSTEM, *history(20, seed=len(api))]
    for stop in range(26, len(messages), 2):
        if api == "chat":
            world.chat.create(model=provider, messages=messages[:stop])
        else:
            world.client.responses.create(model=provider, input=messages[:stop])
    first, _, *later = cache_figures(world.ups[provider])
    assert first == (0, 0)
    assert all(read > 5 * written > 0 for read, written in later), later


@pytest.mark.parametrize("provider", CLAUDES)
def test_an_agents_rounds_are_cached(world, provider):
    messages = agent_run(8, seed=3)
    for stop in range(10, len(messages) + 1, 2):
        world.chat.create(model=provider, messages=messages[:stop], tools=TOOLS)
    assert all(read > 2 * written > 0 for read, written in cache_figures(world.ups[provider])[2:])


@pytest.mark.parametrize("provider", CLAUDES)
def test_writes_stop_when_they_go_unread(world, provider):
    messages, up = [SYSTEM, *history(22, seed=5)], world.ups[provider]
    for stop in range(30, len(messages), 2):
        world.chat.create(model=provider, messages=messages[:stop])
        up.claude.cache.clear()
    writes = [written for _, written in cache_figures(up)]
    assert any(writes)
    assert not any(writes[-3:]), writes


@pytest.mark.parametrize("provider", CLAUDES)
def test_the_clients_marks_survive_a_cut_within_the_limit_of_four(world, provider):
    messages = chat(80, seed=6)
    for index in (0, 7, 61, 101):
        part = {**claude.text(messages[index]["content"]), "cache_control": {"type": "ephemeral"}}
        messages[index] = {**messages[index], "content": [part]}
    for turn in range(3):
        world.chat.create(model=provider, messages=messages, extra_headers={"x-winnow-budget": "3000"})
        messages += [assistant(ANSWER), user(f"And on day {turn}?")]
    assert cache_figures(world.ups[provider])[-1][0] > 0, cache_figures(world.ups[provider])
    assert not world.ups[provider].claude.refusals


@pytest.mark.parametrize("policy", ["auto", "dycp"])
@pytest.mark.parametrize("provider", CLAUDES)
def test_a_cut_never_invalidates_signed_thinking(world, provider, policy):
    up, messages, cuts = world.ups[provider], [SYSTEM, user(f"Mend the export under {policy}.")], 0
    headers = {"x-winnow-budget": "1500", "x-winnow-policy": policy}
    request = {"model": provider, "tools": TOOLS, "extra_body": {"thinking": {"type": "adaptive"}}}
    for number, result in enumerate(agent_run(9)[3::2]):
        last = claude.text(ANSWER) if number == 5 else claude.tool_use(f"toolu_{number}", "weather", ARGUMENTS)
        up.claude.replies.append([claude.thought(f"Step {number}."), last])
        raw = world.chat.with_raw_response.create(**request, messages=messages, extra_headers=headers)
        cuts += int(raw.headers["x-winnow-tokens-saved"]) > 0
        said = raw.parse().choices[0].message.model_dump(exclude_none=True)
        assert said["thinking_blocks"][0]["signature"]
        messages += [said, user(result["content"]) if number == 5 else {**result, "tool_call_id": f"toolu_{number}"}]
    assert cuts > 1
    assert not up.claude.refusals
