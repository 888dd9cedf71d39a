"""A model's window holds, and nothing is cut in silence."""

import base64
import json
import random
import re

import openai
import pytest

from gateway.apis.attachments import IMAGE
from gateway.audit.record import unpack_ranges
from gateway.search.passages import GAP, NOTICE
from gateway.search.tokens import count
from harness.conversations import FACT, QUESTION, SYSTEM, agent_run, assistant, chat, history, tool_round, user
from tests.chat.asking import PRUNING, body, tokens
from tests.chat.conftest import SMALL_WINDOW

DATA = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
FIELDS = {f"field_{n}": {"type": "string", "description": f"What the form says in box {n}."} for n in range(60)}
SCHEMA = {"type": "object", "properties": FIELDS}
FILLER = [message["content"] for message in history(150, seed=3)]
LONG_TEXT = "\n\n".join([*FILLER[:170], FACT, *FILLER[170:]])


@pytest.mark.parametrize("policy", PRUNING)
@pytest.mark.parametrize("messages", [chat(100), agent_run(40)], ids=["chat", "agent"])
def test_every_policy_fits_the_window_less_an_eighth_for_the_answer(post, upstream, policy, messages):
    assert post(body(messages, "small"), policy=policy).status_code == 200
    assert upstream.last.tokens <= SMALL_WINDOW * 7 / 8


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("output", [100, 3000])
def test_the_requested_output_is_left_free_and_forwarded_unchanged(post, upstream, field, output):
    post(body(chat(100), "small", **{field: output}))
    assert SMALL_WINDOW - 300 < upstream.last.tokens + output <= SMALL_WINDOW
    assert upstream.last.json[field] == output


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "fill_form", "parameters": SCHEMA}}]},
        {"functions": [{"name": "fill_form", "parameters": SCHEMA}]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "form", "schema": SCHEMA}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_schemas_take_their_room_from_the_history(post, upstream, fields):
    post(body(chat(100), "small", max_tokens=100, **fields))
    schema = count(json.dumps(SCHEMA, separators=(",", ":")))
    assert SMALL_WINDOW - 400 < upstream.last.tokens + schema + 100 <= SMALL_WINDOW
    assert fields.items() <= upstream.last.json.items()


@pytest.mark.parametrize(
    ("part", "least", "most"),
    [
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}}, 765, IMAGE),
        ({"type": "image_url", "image_url": {"url": "https://example.com/violin.png"}}, 765, IMAGE),
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}", "detail": "low"}}, 85, 85),
        ({"type": "input_audio", "input_audio": {"data": DATA, "format": "mp3"}}, 10, 100),
        (
            {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{DATA}"}},
            500,
            3000,
        ),
    ],
    ids=["image", "linked image", "low detail", "audio", "file"],
)
def test_an_attachment_takes_room_by_its_kind_and_is_never_counted_as_text(post, upstream, part, least, most):
    *earlier, _ = chat(100)
    text = {"type": "text", "text": QUESTION}
    without = tokens(post(body([*earlier, user([text])], "small")), "in")
    size = tokens(post(body([*earlier, user([text, part])], "small", max_tokens=100)), "in") - without
    assert least <= size <= most
    assert upstream.last.messages[-1] == user([text, part])
    assert upstream.last.tokens + size + 100 <= SMALL_WINDOW


@pytest.mark.parametrize("policy", PRUNING)
@pytest.mark.parametrize(
    ("messages", "long"),
    [
        ([SYSTEM, *history(3), user(QUESTION), *tool_round("call_1", "read_diary", {}, LONG_TEXT)], 9),
        ([SYSTEM, user("Read me my diary."), assistant(LONG_TEXT), user(QUESTION)], 2),
    ],
    ids=["tool result", "reply"],
)
def test_a_newest_message_that_cannot_fit_is_cut_to_its_relevant_passages_marked_and_audited(
    post, gateway, upstream, policy, messages, long
):
    response = post(body(messages, "small"), policy=policy)
    (cut,) = [message for message in upstream.last.messages if NOTICE in (message["content"] or "")]
    assert {**cut, "content": LONG_TEXT} == messages[long]
    assert FACT in cut["content"]
    passages = cut["content"].removeprefix(NOTICE).split(GAP)
    assert len(passages) > 1
    assert all(passage.strip() in LONG_TEXT for passage in passages)
    assert upstream.last.tokens <= SMALL_WINDOW * 7 / 8
    assert unpack_ranges(gateway.audit_of(response)["plan"]["shortened"]) == [long]


@pytest.mark.parametrize("policy", PRUNING)
@pytest.mark.parametrize(
    "messages",
    [[SYSTEM, *history(3), user(LONG_TEXT)], [{"role": "system", "content": LONG_TEXT}, user(QUESTION)]],
    ids=["question", "system"],
)
def test_what_must_be_kept_and_cannot_fit_is_refused_with_the_numbers(client, gateway, upstream, policy, messages):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="small", messages=messages, extra_headers={"x-winnow-policy": policy})
    limit, needed = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) tokens", raised.value.body["message"]))
    assert (raised.value.code, upstream.requests) == ("context_length_exceeded", [])
    assert limit == SMALL_WINDOW
    assert 0 < needed - count(LONG_TEXT) < 200
    assert gateway.audit_of(raised.value.response)["error"] == "context_length_exceeded"


def test_an_output_limit_that_fills_the_window_is_refused(post, upstream):
    response = post(body([user("Hello.")], "small", max_tokens=SMALL_WINDOW))
    assert (response.json()["error"]["code"], upstream.requests) == ("context_length_exceeded", [])
