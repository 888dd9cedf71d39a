"""The library's ask loop, with the official SDK making the calls."""

import asyncio

import openai
import pytest

import winnow
from harness.formats import as_api
from harness.needs import ANSWER, NEEDED, TAG, conversation
from harness.replies import APIS, Text, data_of, event
from harness.upstreams import answering, chat_upstream


@pytest.fixture(scope="module")
def pruner():
    return winnow.Pruner()


@pytest.fixture
def upstream():
    with chat_upstream() as upstream:
        upstream.script(answering(TAG), answering(ANSWER))
        yield upstream
        assert [NEEDED in request.text for request in upstream.requests[:2]] == [False, True]


def request(**fields):
    return {"model": "m", "messages": conversation(), **fields}


def text_of(chunks):
    return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])


def test_complete_calls_again_and_the_next_turn_keeps_what_was_asked_for(pruner, upstream):
    client = openai.OpenAI(base_url=upstream.url, api_key="key")
    body = request()
    reply = pruner.complete(body, lambda result: client.chat.completions.create(**result.body))
    assert reply.choices[0].message.content == ANSWER
    body["messages"] += [reply.choices[0].message, {"role": "user", "content": "And the oven timer?"}]
    pruner.complete(body, lambda result: client.chat.completions.create(**result.body))
    assert NEEDED in upstream.requests[2].text


def test_acomplete_calls_again(pruner, upstream):
    client = openai.AsyncOpenAI(base_url=upstream.url, api_key="key")
    reply = asyncio.run(pruner.acomplete(request(), lambda result: client.chat.completions.create(**result.body)))
    assert reply.choices[0].message.content == ANSWER


def test_stream_gives_one_replys_events(pruner, upstream):
    client = openai.OpenAI(base_url=upstream.url, api_key="key")
    chunks = pruner.stream(request(stream=True), lambda result: client.chat.completions.create(**result.body))
    assert text_of(chunks) == ANSWER


def test_astream_gives_one_replys_events(pruner, upstream):
    async def read():
        client = openai.AsyncOpenAI(base_url=upstream.url, api_key="key")
        chunks = pruner.astream(request(stream=True), lambda result: client.chat.completions.create(**result.body))
        return [chunk async for chunk in chunks]

    assert text_of(asyncio.run(read())) == ANSWER


def test_a_tag_in_the_last_reply_is_removed_from_the_sdks_object(pruner, upstream):
    upstream.reset()
    upstream.script(answering(TAG), answering("<recall>8</recall>"), answering(f"{ANSWER}{TAG}"))
    client = openai.OpenAI(base_url=upstream.url, api_key="key")
    reply = pruner.complete(request(), lambda result: client.chat.completions.create(**result.body), budget=6000)
    assert reply.choices[0].message.content == ANSWER


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_the_other_apis_streams_are_stitched(pruner, api):
    replies = APIS[api]
    calls = iter([replies.events([Text(f"Wait. {TAG}")], 1), replies.events([Text(ANSWER)], 2)])
    body = as_api(api, conversation(), stream=True, store=False)
    events = pruner.stream(body, lambda _: data_of(b"".join(next(calls))), api=api)
    assert replies.hear(b"".join(map(event, events))).text == f"Wait. \n\n{ANSWER}"


def test_prune_sends_no_invitation(pruner):
    result = pruner.prune(request())
    assert result.tokens_saved > 0
    assert "<recall>" not in str(result.body)
