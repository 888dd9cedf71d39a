"""Bodies that are too much, or no request at all."""

import asyncio
import copy
import gzip
import json
import random
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from aiohttp import web

from gateway.apis.fields import MAX_BODY, MAX_VALUES, check_values
from gateway.errors import SlowRequest, TooLarge
from gateway.proxy.admission import receive_body
from harness.calls import HELLO, ask, code, post, saved
from harness.conversations import SYSTEM, assistant, chat, history, tool_round, user
from harness.servers import running_gateway
from harness.upstreams import chat_upstream

OVERFLOW = (400, "context_length_exceeded")
BAD_BODIES = 10_000


async def anything(request):
    return web.json_response({"id": "accepted"})


@pytest.fixture(scope="module")
def upstream():
    with chat_upstream(anything) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def gateway(new_home, upstream):
    models = {"model": {"context_window": 100_000}, "tiny": {"context_window": 300}}
    config = {"defaults": {"base_url": upstream.url}, "models": models, "audit": {"console": False}}
    with running_gateway(new_home(), config) as gateway:
        yield gateway


def encoded(messages=HELLO, **fields):
    return json.dumps({"model": "model", "messages": messages, **fields}).encode()


def test_a_declared_size_past_the_limit_is_refused_before_the_body_is_sent(gateway):
    async def call():
        reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
        writer.write(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000001\r\n\r\n")
        answer = await asyncio.wait_for(reader.readuntil(b"}"), 60)
        writer.close()
        return answer

    answer = asyncio.run(call())
    assert answer.startswith(b"HTTP/1.1 400") and b"prompt is too long" in answer and b"100 MB" in answer


def test_a_chunked_body_past_the_limit_is_an_overflow_for_a_history_and_too_large_otherwise(gateway):
    assert code(post(gateway, iter([b" " * 10**6] * 101))) == OVERFLOW
    assert code(post(gateway, iter([b" " * 10**6] * 101), "embeddings")) == (413, "request_too_large")


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_a_compressed_body_is_forwarded_plain_and_limited_by_its_plain_size(gateway, upstream, encoding, compress):
    headers = {"content-encoding": encoding}
    assert post(gateway, compress(encoded()), headers=headers).status_code == 200
    assert upstream.last.body == encoded() and "content-encoding" not in upstream.last.headers
    assert code(post(gateway, compress(bytes(MAX_BODY + 1), 1), headers=headers)) == OVERFLOW
    assert code(post(gateway, compress(encoded())[:25], headers=headers)) == (400, "invalid_request")


def test_an_unknown_compression_is_named(gateway):
    assert code(post(gateway, encoded(), headers={"content-encoding": "br"})) == (415, "unsupported_encoding")


def test_too_many_messages_or_values_are_an_overflow(gateway):
    many = post(gateway, encoded([user("a")] * 100_001))
    assert code(many) == OVERFLOW and "100,000" in many.text
    dense = post(gateway, encoded(metadata=[0] * MAX_VALUES))
    assert code(dense) == OVERFLOW and "2,000,000" in dense.text


def test_punctuation_inside_strings_is_not_counted_as_values():
    texts = ["\\", ',{["' * MAX_VALUES, '\\"']
    body = json.dumps(texts).encode()
    assert check_values(body) is body
    with pytest.raises(TooLarge):
        check_values(json.dumps([*texts, *[0] * MAX_VALUES]).encode())


@pytest.mark.parametrize("padding", range(2))
def test_an_escape_is_understood_wherever_the_body_is_cut_into_pieces(padding):
    body = json.dumps([" " * padding + '"' * MAX_VALUES + "," * MAX_VALUES, "\\" * 300_001]).encode()
    assert check_values(body) is body


@pytest.mark.parametrize("place", [b'"tools":[%b]', b'"other":%b', b'"messages":[{"role":"user","other":%b}]'])
def test_nesting_is_taken_to_500_levels_and_no_depth_is_a_fault(gateway, place):
    def status(depth):
        deep = place % (b'{"a":' * depth + b"1" + b"}" * depth)
        return post(gateway, b"%b,%b}" % (encoded()[:-1], deep)).status_code

    assert (status(500), status(100_000)) == (200, 400)
    assert {status(depth) for depth in range(960, 1000, 2)} <= {200, 400}


def test_a_body_that_never_arrives_is_given_up_on(monkeypatch):
    monkeypatch.setattr("gateway.proxy.admission.BODY_TIMEOUT", 0.01)
    with pytest.raises(SlowRequest):
        asyncio.run(receive_body(asyncio.Queue().get, 10))


def test_a_million_tokens_with_images_are_pruned_while_small_requests_are_answered(gateway, upstream):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2_000_000}}
    pictures = [message for n in range(5) for message in (user([image]), assistant(f"That is picture {n}."))]
    body = encoded([SYSTEM, *pictures, *history(10_000), user("And the compost heap?")])
    assert saved(ask(gateway, chat(1000))) > 0
    with ThreadPoolExecutor(1) as pool:
        huge, finished = pool.submit(post, gateway, body), []
        while not huge.done():
            finished.append(ask(gateway))
    assert saved(huge.result()) > 1_000_000
    # By the gateway's own clock: small requests that began and ended while it was working on the huge one.
    lines = gateway.audit()
    order = [line["request_id"] for line in lines]
    later = lines[order.index(huge.result().headers["x-winnow-request-id"]) + 1 :]
    assert {response.status_code for response in finished} == {200} and len(later) >= 10


TEXT = {"type": "text", "text": "Look at this. " * 5, "cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,a", "detail": "low"}}
SCHEMA = {"name": "read", "parameters": {"type": "object"}}
TURNS = [*history(2), user("And now?")]
SOUND = {
    "chat/completions": {
        "messages": [SYSTEM, user([TEXT, IMAGE]), *tool_round("c", "read", {"path": "a"}, "result"), *TURNS],
        "tools": [{"type": "function", "function": SCHEMA}],
        "stream_options": {"include_usage": False},
        "max_tokens": 5,
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            user([{"type": "input_text", "text": "Read it."}]),
            {"type": "reasoning", "id": "r", "summary": []},
            {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "result"},
            *TURNS,
        ],
        "tools": [{"type": "function", **SCHEMA}],
        "max_output_tokens": 5,
    },
    "messages": {
        "system": [TEXT],
        "messages": [
            user([TEXT]),
            assistant(
                [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "a"}},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}]),
            assistant("Done."),
            *TURNS,
        ],
        "thinking": {"type": "adaptive"},
        "max_tokens": 5,
    },
    "embeddings": {"input": ["a"]},
}
SOUND["messages/count_tokens"] = SOUND["messages"]
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    float("inf"),
    "",
    " ",
    "\0",
    "\ud800",
    "<|endoftext|>",
    "a" * 3000,
    "tool",
    "system",
]
ODD += [[], {}, [None], [[]], [{}], {"type": None}, {"type": "text"}, {"type": []}, {"role": "tool"}, {"\udc00": 1}]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def bad_call(rng):
    path = rng.choice(list(SOUND))
    value = json.loads(
        json.dumps({"model": rng.choice(["model", "tiny"]), "stream": rng.random() < 0.3, **SOUND[path]})
    )
    for _ in range(rng.randint(1, 3)):
        holder, key = rng.choice(list(places(value)))
        if rng.random() < 0.25:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD))
    body = json.dumps(value).encode()
    if rng.random() < 0.2:
        cut = rng.randrange(len(body))
        body = body[:cut] + rng.choice([b"", rng.randbytes(2) + body[cut:], body[cut + 1 :], b"\xff" + body[cut:]])
    policy = rng.choice(["auto", "dycp", "acm", "recent", "off"])
    return path, body, {"x-winnow-policy": policy, "content-type": "application/json"}


def test_ten_thousand_bad_bodies_give_no_fault_and_no_hang(gateway, upstream):
    rng, statuses, faults = random.Random(0), Counter(), []
    calls = (bad_call(rng) for _ in range(BAD_BODIES))

    async def lane(session):
        for path, body, headers in calls:
            async with session.post(f"{gateway.url}/v1/{path}", data=body, headers=headers) as response:
                answer = await response.json()
            statuses[response.status] += 1
            if response.status >= 500 or "x-winnow-fallback" in response.headers:
                faults.append((path, body, headers))
            assert response.status == 200 or answer["error"]["message"]

    async def run():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)) as session:
            await asyncio.gather(*(lane(session) for _ in range(8)))

    before = len(gateway.audit())
    asyncio.run(run())
    assert not faults, (len(faults), faults[0], gateway.output()[-2000:])
    assert min(statuses[200], statuses[400]) > BAD_BODIES / 5
    assert len(gateway.audit()) - before == BAD_BODIES
