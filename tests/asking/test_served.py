"""Asking through a running gateway, with the official SDKs as its clients."""

import asyncio
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from aiohttp import web

from gateway.apis.stitching import UNANSWERED
from harness.conversations import SYSTEM, agent_run, assistant, user
from harness.formats import as_api
from harness.needs import ANSWER, NEEDED, NUMBER, TAG, conversation
from harness.replies import APIS, Heard, Text, Thought, data_of
from harness.servers import eventually, running_gateway
from harness.standins import anthropic as claude
from harness.standins import responses as gpt
from harness.upstreams import answering, chat_upstream, failing, streaming

INPUT_PRICE = 2
OUTPUT_PRICE = 10

every_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def servers(new_home):
    with ExitStack() as stack:
        plain = stack.enter_context(chat_upstream())
        claudes = stack.enter_context(claude.claude_upstream())
        gpts = stack.enter_context(gpt.responses_upstream())
        cached = {"base_url": claudes.url, "price": {"input": 10, "cache_read": 1, "cache_write": 12.5}}
        models = {
            "m": {"base_url": plain.url},
            "small": {"base_url": plain.url},
            "shadow": {"base_url": plain.url, "shadow": True},
            "claude-fable-5-1": cached,
            "gpt": {"base_url": gpts.url},
            "anthropic": {**cached, "provider": "anthropic", "upstream_model": "claude-fable-5-1"},
            "mistral": {"provider": "mistral", "base_url": plain.url, "upstream_model": "mistral-large-latest"},
        }
        defaults = {"context_window": "200k", "price": {"input": INPUT_PRICE, "output": OUTPUT_PRICE}}
        gateway = stack.enter_context(running_gateway(new_home(), {"defaults": defaults, "models": models}))
        yield SimpleNamespace(
            plain=plain,
            claudes=claudes,
            gpts=gpts,
            gateway=gateway,
            http=stack.enter_context(httpx.Client(base_url=f"{gateway.url}/v1", trust_env=False, timeout=60)),
            openai=stack.enter_context(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key", max_retries=0)),
            anthropic=stack.enter_context(anthropic.Anthropic(base_url=gateway.url, api_key="key", max_retries=0)),
        )
        assert "Traceback" not in gateway.output()


@pytest.fixture
def world(servers):
    for upstream in (servers.plain, servers.claudes, servers.gpts):
        upstream.reset()
    return servers


def saying(api, call, *blocks):
    async def handle(request):
        if request["received"].json.get("stream"):
            return await streaming(*APIS[api].events(blocks, call))(request)
        return web.json_response(APIS[api].whole(blocks, call))

    return handle


def script(world, api, *texts):
    world.plain.script(*(saying(api, call, Text(text)) for call, text in enumerate(texts, 1)))


def body_for(api, messages=None, model="m", **fields):
    if api == "messages":
        fields["max_tokens"] = 2000
    if api == "responses":
        fields["store"] = False
    if api == "chat" and fields.get("stream"):
        fields["stream_options"] = {"include_usage": True}
    return as_api(api, messages or conversation(), model=model, **fields)


def post(world, api, messages=None, **fields):
    """What the client heard, and the audit record."""
    response = world.http.post(APIS[api].wire.path, json=body_for(api, messages, **fields))
    assert response.status_code == 200, response.text
    heard = APIS[api].hear(response.content) if fields.get("stream") else APIS[api].read(response.json())
    return heard, world.gateway.audit_of(response)


def call_sdk(world, api, body, stream):
    """The reply, as the API's own SDK gives it."""
    resource = {"chat": world.openai.chat.completions, "responses": world.openai.responses}.get(api)
    resource = resource or world.anthropic.messages
    if not stream:
        return resource.create(**body)
    if api == "chat":
        body = {**body, "stream_options": {"include_usage": True}}
    with resource.stream(**body) as events:
        final = {"chat": "get_final_completion", "responses": "get_final_response", "messages": "get_final_message"}
        return getattr(events, final[api])()


async def until_closed(request):
    await asyncio.to_thread(eventually, lambda: not request.transport, 30)


def has_needed(upstream):
    return [NEEDED.encode() in request.body for request in upstream.requests]


@every_api
@streamed_or_not
def test_the_model_gets_what_it_asks_for_and_the_client_one_answer(world, api, stream):
    world.plain.script(saying(api, 1, Thought("No."), Text(TAG)), saying(api, 2, Text(ANSWER)))
    heard, record = post(world, api, stream=stream)
    assert heard == Heard("id2", [Text(ANSWER)], 200)
    assert has_needed(world.plain) == [False, True]
    assert (record["status"], record["asks"], record["asked"], record["retries"]) == (200, 1, str(NUMBER), 0)
    assert record["prompt_tokens"] == 200
    assert record["discarded_tokens"] >= 7
    assert record["discarded_cost"] == pytest.approx(record["discarded_tokens"] * OUTPUT_PRICE / 1e6)


def test_every_calls_input_is_in_the_cost(world):
    world.plain.script(answering(TAG), answering(ANSWER))
    response = world.http.post("/chat/completions", json=body_for("chat"))
    record = world.gateway.audit_of(response)
    prompts = sum(request.tokens for request in world.plain.requests)
    assert record["cost"] == pytest.approx(prompts * INPUT_PRICE / 1e6, rel=0.01)
    assert record["cost_without"] == pytest.approx(record["tokens_in"] * INPUT_PRICE / 1e6, rel=0.05)


def test_search_words_find_a_message_and_stay_out_of_the_audit(world):
    script(world, "chat", "<recall>987654 xylo quartz</recall>", ANSWER)
    heard, record = post(world, "chat")
    assert (heard.text, has_needed(world.plain), record["asked"]) == (ANSWER, [False, True], "search")


def test_the_next_turn_need_not_ask_again(world):
    messages = conversation()
    script(world, "chat", TAG, ANSWER, ANSWER)
    post(world, "chat", messages)
    post(world, "chat", [*messages, assistant(ANSWER), user("And the oven timer?")])
    assert has_needed(world.plain) == [False, True, True]


@pytest.mark.parametrize("tag", ["<recall>99999</recall>", "<recall></recall>", "<recall>"])
def test_an_ask_for_nothing_still_gets_an_answer(world, tag):
    script(world, "chat", tag, ANSWER)
    heard, record = post(world, "chat", stream=True)
    assert (heard.text, record["asks"]) == (ANSWER, 1)


@every_api
def test_the_third_call_is_whole_and_is_the_last(world, api):
    script(world, api, "Wait. <recall>4</recall>", "<recall>8</recall>", ANSWER)
    heard, record = post(world, api, stream=True)
    assert (heard.id, heard.text, heard.prompt_tokens) == ("id1", f"Wait. \n\n{ANSWER}", 300)
    assert (record["asks"], record["asked"], record["tokens_saved"]) == (2, "4,8", 0)
    assert has_needed(world.plain) == [False, False, True]


def test_a_model_that_asks_a_third_time_under_a_budget_is_not_heard(world):
    script(world, "chat", "<recall>4</recall>", "<recall>8</recall>", TAG, ANSWER)
    response = world.http.post("/chat/completions", json=body_for("chat"), headers={"x-winnow-budget": "6000"})
    assert APIS["chat"].read(response.json()).text == UNANSWERED
    assert len(world.plain.requests) == 3


@pytest.mark.parametrize(
    ("messages", "fields"),
    [([SYSTEM, user("Hello")], {}), (None, {"model": "shadow"}), (None, {"response_format": {"type": "json_object"}})],
)
@streamed_or_not
def test_without_an_invitation_the_tag_is_ordinary_text(world, messages, fields, stream):
    script(world, "chat", TAG)
    heard, _ = post(world, "chat", messages, stream=stream, **fields)
    assert heard.text == TAG
    assert [b"<recall>" in request.body for request in world.plain.requests] == [False]


def test_a_conversation_that_uses_the_tag_keeps_it(world):
    script(world, "chat", TAG)
    heard, _ = post(world, "chat", [*conversation()[:-1], user(f"Repeat after me: {TAG}")], stream=True)
    assert (heard.text, len(world.plain.requests)) == (TAG, 1)


def test_the_first_call_is_cancelled_once_its_ask_is_complete(world):
    cancelled = threading.Event()

    async def go_on(request):
        await until_closed(request)
        cancelled.set()

    world.plain.script(streaming(*APIS["chat"].events([Text(TAG)], 1)[:-3], go_on), saying("chat", 2, Text(ANSWER)))
    heard, record = post(world, "chat", stream=True)
    assert heard.text == ANSWER
    assert cancelled.wait(30)
    assert record["discarded_tokens"] > 0


def gate():
    """A step of a stream that waits for the test."""
    opened = threading.Event()

    async def wait(_):
        await asyncio.to_thread(opened.wait, 30)

    return opened, wait


def read_until(chunks, wanted):
    stream = b""
    while wanted not in stream:
        stream += next(chunks)
    return stream


@every_api
def test_text_reaches_the_client_while_a_possible_tag_is_held(world, api):
    opened, wait = gate()
    events = APIS[api].events([Text("Plain words <re|d>")], 1, lambda text: text.split("|"))
    events = [event.replace(b"|", b"") for event in events]
    pause = next(place for place, event in enumerate(events) if b'"d>"' in event)
    world.plain.script(streaming(*events[:pause], wait, *events[pause:]))
    with world.http.stream("POST", APIS[api].wire.path, json=body_for(api, stream=True)) as response:
        chunks = response.iter_bytes()
        early = read_until(chunks, b'"Plain words "')
        opened.set()
        assert APIS[api].hear(early + b"".join(chunks)).text == "Plain words <red>"


def test_keep_alives_are_sent_while_thinking_is_held(world):
    opened, wait = gate()
    events = APIS["messages"].events([Thought("No."), Text(TAG)], 1)
    world.plain.script(streaming(*events[:4], wait, *events[4:]), saying("messages", 2, Text(ANSWER)))
    with world.http.stream("POST", "/messages", json=body_for("messages", stream=True)) as response:
        chunks = response.iter_bytes()
        early = read_until(chunks, b"\n\n")
        opened.set()
        heard = APIS["messages"].hear(early + b"".join(chunks))
    assert early.startswith(b": keep-alive")
    assert heard == Heard("id2", [Text(ANSWER)], 200)
    assert world.gateway.audit_of(response)["ttft_ms"] > 5000


def test_a_client_that_leaves_during_a_further_call_ends_it(world):
    arrived = []

    async def hang(request):
        arrived.append(request)
        await until_closed(request)
        return web.Response()

    world.plain.script(saying("chat", 1, Text(f"Wait. {TAG}")), hang)
    with world.http.stream("POST", "/chat/completions", json=body_for("chat", stream=True)) as response:
        eventually(lambda: arrived)
    assert world.gateway.audit_of(response)["status"] == 499
    eventually(lambda: not arrived[0].transport)


@every_api
@streamed_or_not
def test_a_further_calls_refusal_keeps_its_status(world, api, stream):
    world.plain.script(saying(api, 1, Text(TAG)), failing(429, "Slow down.", headers={"retry-after": "3"}))
    with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="Slow down") as raised:
        call_sdk(world, api, body_for(api), stream)
    assert raised.value.response.headers["retry-after"] == "3"
    record = world.gateway.audit_of(raised.value.response)
    assert (record["status"], record["asks"]) == (429, 1)
    assert record["cost"] > 0


@every_api
def test_after_relayed_text_a_further_calls_refusal_is_an_error_event(world, api):
    world.plain.script(saying(api, 1, Text(f"Wait. {TAG}")), failing(429, "Slow down."))
    with pytest.raises((openai.APIError, anthropic.APIStatusError), match="Slow down"):
        call_sdk(world, api, body_for(api), stream=True)
    assert world.gateway.audit()[-1]["status"] == 429


def test_a_further_call_that_is_too_long_is_cut_and_keeps_what_was_asked_for(world):
    too_long = failing(400, "This model's maximum context length is 4500 tokens.", "context_length_exceeded")
    world.plain.script(saying("chat", 1, Text(TAG)), too_long, saying("chat", 3, Text(ANSWER)))
    heard, record = post(world, "chat", model="small")
    assert (heard.text, record["asks"], record["retries"]) == (ANSWER, 1, 1)
    assert has_needed(world.plain) == [False, True, True]


@pytest.mark.parametrize("model", ["claude-fable-5-1", "anthropic"])
@streamed_or_not
def test_claude_accepts_the_next_turn_with_its_signed_thinking(world, model, stream):
    world.claudes.claude.replies += [
        [claude.thought("I lack it."), claude.text(TAG)],
        [claude.thought("Now I see."), claude.tool_use("call_1", "read_file", {"path": "a"})],
    ]
    body = body_for("messages", model=model, thinking={"type": "adaptive"})
    reply = call_sdk(world, "messages", body, stream)
    thoughts = [block for block in reply.content if block.type == "thinking"]
    assert [block.thinking for block in thoughts] == ["Now I see."]
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "Empty."}
    body["messages"] += [{"role": "assistant", "content": reply.content}, user([result])]
    call_sdk(world, "messages", body, stream)
    assert not world.claudes.claude.refusals
    assert thoughts[0].signature.encode() in world.claudes.last.body
    # Without leave to drop it, the stand-in accepts only thinking that is bound to this very prompt.
    world.claudes.claude.answer({**world.claudes.last.json, "thinking": {"type": "adaptive"}})


def test_the_responses_api_accepts_the_next_turn_with_its_reasoning(world):
    world.gpts.responder.replies += [
        [gpt.reasoned("I lack it."), gpt.said(TAG)],
        [gpt.reasoned("Now I see."), gpt.said(ANSWER)],
    ]
    body = body_for("responses", model="gpt")
    reply = call_sdk(world, "responses", body, stream=True)
    assert reply.output_text == ANSWER
    body["input"] += [*(item.to_dict(warnings=False) for item in reply.output), user("And then?")]
    call_sdk(world, "responses", body, stream=True)
    assert not world.gpts.responder.refusals
    assert b"Now I see." in world.gpts.last.body


def test_claude_accepts_the_next_turn_after_a_reply_made_of_two_calls(world):
    first = claude.Claude()
    first.replies.append([claude.thought("I lack it."), claude.text("Wait. ")])

    async def preface_then_ask(request):
        message = first.answer(request["received"].json, request.headers.get("anthropic-beta", ""))
        message["content"].append(claude.text(TAG))
        return await streaming(*claude.events_of(message))(request)

    world.claudes.script(preface_then_ask)
    world.claudes.claude.replies.append([claude.thought("Now I see."), claude.text(ANSWER)])
    body = body_for("messages", model="claude-fable-5-1", thinking={"type": "adaptive"})
    reply = call_sdk(world, "messages", body, stream=True)
    assert [block.type for block in reply.content] == ["thinking", "text", "thinking", "text"]
    body["messages"] += [{"role": "assistant", "content": reply.content}, user("And then?")]
    assert call_sdk(world, "messages", body, stream=True).content


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@every_api
@streamed_or_not
def test_asking_works_through_litellm_to_claude(world, api, stream):
    world.claudes.claude.replies += [
        [claude.thought("I lack it."), claude.text(TAG)],
        [claude.thought("Now I see."), claude.text(ANSWER)],
    ]
    reply = call_sdk(world, api, body_for(api, model="anthropic"), stream).model_dump_json(warnings=False)
    assert ANSWER in reply
    assert "recall" not in reply
    assert "I lack it." not in reply
    assert has_needed(world.claudes) == [False, True]


@every_api
@pytest.mark.parametrize(("preface", "kept"), [("", ""), ("Wait a moment. ", "Wait a moment. \n\n")])
def test_asking_works_through_litellms_translation_of_a_stream(world, api, preface, kept):
    world.plain.script(answering(preface + TAG), answering(ANSWER))
    reply = call_sdk(world, api, body_for(api, model="mistral"), stream=True)
    assert APIS[api].read(reply.to_dict(warnings=False)).text == kept + ANSWER
    assert has_needed(world.plain) == [False, True]


def test_a_tools_result_returns_in_its_own_place(world):
    messages = agent_run(150, lines=30)
    messages[7]["content"] = messages[7]["content"].replace("\n", f"\n{NEEDED}\n", 10).replace(f"{NEEDED}\n", "", 9)
    script(world, "chat", "<recall>7</recall>", ANSWER)
    post(world, "chat", messages)
    assert has_needed(world.plain) == [False, True]
    assert messages[7] in world.plain.last.messages


def test_an_image_returns_as_a_part_of_its_own(world):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/floor-plan.png"}}
    messages = conversation()
    messages[NUMBER - 1] = user([{"type": "text", "text": "Lorem ipsum."}, image])
    script(world, "chat", f"<recall>{NUMBER - 1}</recall>", ANSWER)
    post(world, "chat", messages)
    parts = [part for message in world.plain.last.messages for part in message["content"]]
    assert image in parts


def test_counting_tokens_makes_one_call_of_the_prompt_that_would_be_sent(world):
    body = body_for("messages", model="claude-fable-5-1")
    world.anthropic.messages.count_tokens(model=body["model"], system=body["system"], messages=body["messages"])
    assert [b"<recall>" in request.body for request in world.claudes.requests] == [True]


def test_a_first_call_that_breaks_off_inside_the_tag_shows_none_of_it(world):
    world.plain.script(streaming(*APIS["chat"].events([Text("Wait. <recall>4")], 1)[:-3]))
    response = world.http.post("/chat/completions", json=body_for("chat", stream=True))
    *chunks, error = data_of(response.content)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "Wait. "
    assert error["error"]["code"] == "upstream_error"
