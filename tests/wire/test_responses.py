"""What is particular to OpenAI's Responses."""

import random

import pytest

from gateway.apis import RESPONSES
from gateway.apis.base import Progress
from gateway.apis.responses import response_id
from gateway.conversation import Edit
from harness.conversations import assistant, history, user
from harness.formats import encoded
from harness.standins import responses
from harness.standins.responses import called, event, reasoned, said
from tests.wire.forwarding import PRUNING, forward, rewritten, shape
from tests.wire.generated import png

THINK, ASK, REPLY = reasoned("Hm."), user("Go."), said("Done.")
NOVEL = {"type": "from_the_future", "payload": {"keep": "me"}}


def body(*items, **fields):
    return {"model": "m", "input": list(items), **fields}


def call(own):
    return called(own, "ls", {"path": own})


def output(own, words="x.py"):
    return {"type": "function_call_output", "call_id": own, "output": words}


@pytest.mark.parametrize(
    ("items", "letters"),
    [
        ([ASK, THINK, REPLY, THINK, call("a"), call("b"), output("a"), output("b"), THINK, REPLY], "uctta"),
        ([ASK, assistant("One."), assistant("Two."), {"role": "developer", "content": "Be brief."}], "uaas"),
        ([ASK, THINK, {"type": "web_search_call", "id": "ws", "action": {"query": "tides"}}, REPLY], "ua"),
        (
            [ASK, {"type": "shell_call", "call_id": "a", "action": {}}, {"type": "shell_call_output", "call_id": "a"}],
            "uct",
        ),
        (
            [
                ASK,
                {"type": "mcp_approval_request", "id": "a", "name": "rm"},
                {"type": "mcp_approval_response", "approval_request_id": "a"},
            ],
            "uct",
        ),
        ([ASK, call("a"), call("b"), output("a"), call("c"), output("b"), output("c"), REPLY], "uctttta"),
        ([ASK, call("a"), ASK, REPLY, output("a"), REPLY], "ucstta"),
        ([{"type": "compaction", "encrypted_content": "gAAA"}, ASK, NOVEL, REPLY], "susa"),
        ([ASK, THINK, NOVEL, REPLY], "ussa"),
    ],
    ids=["round", "replies", "hosted", "shell", "approval", "interleaved", "late", "unknown", "reasoned unknown"],
)
def test_items_are_gathered_into_messages_and_written_back_as_they_came(items, letters):
    assert shape("responses", body(*items)) == letters
    assert rewritten("responses", body(*items), range(len(letters))) == body(*items)


def test_a_string_is_one_user_message_after_the_instructions():
    assert shape("responses", {"model": "m", "input": "Hello", "instructions": "Be brief."}) == "su"


@pytest.mark.parametrize("policy", PRUNING)
def test_late_outputs_reasoning_and_unknown_items_survive_any_cut(pruner, policy):
    for seed in range(12):
        rng, items, waiting = random.Random(seed), [], []
        for number, message in enumerate(history(25, seed)):
            if message["role"] == "assistant" and rng.random() < 0.6:
                first = rng.choice([call(f"c{number}"), call(f"c{number}"), NOVEL])
                items += [{**THINK, "id": f"rs{number}"}, {**first, "id": f"rs{number}-"}]
                waiting += [first["call_id"]] if first is not NOVEL else []
            while waiting and rng.random() < 0.8:
                items.append(output(waiting.pop(0), message["content"]))
            items.append(message)
        sent = body(*items, *map(output, waiting), ASK)
        got = forward(pruner, "responses", sent, policy, 1000).body
        responses.check(got)
        assert len(got["input"]) < len(sent["input"])
        assert all(item in got["input"] for item in items if "payload" in item)


def test_a_shortened_reply_keeps_its_reasoning_and_every_item_after_one():
    items = rewritten("responses", body(ASK, THINK, REPLY, THINK, REPLY), [0, 1], {1: Edit(content="D")})["input"]
    assert items[1::2] == [THINK, THINK]
    assert [item["content"] for item in items[2::2]] == [[{"type": "output_text", "text": each}] for each in "D…"]


def test_encrypted_content_and_images_are_not_counted_as_text():
    shot = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{png(512, 512)}"}
    click = {"type": "computer_call", "call_id": "a", "action": {"type": "click"}}
    drawn = {"type": "image_generation_call", "id": "ig", "result": png(512, 512)}
    sent = body(THINK, drawn, click, {"type": "computer_call_output", "call_id": "a", "output": shot})
    messages = RESPONSES.parse(encoded(sent)).messages
    assert [(m.unseen, m.content, len(m.attachments)) for m in messages] == [("Hm.", "", 1), ("", "", 1)]


@pytest.mark.parametrize(
    ("items", "fields"),
    [
        ([], {"previous_response_id": "resp_1"}),
        ([], {"conversation": {"id": "conv_1"}}),
        ([{"type": "item_reference", "id": "a"}], {}),
    ],
)
def test_a_history_that_is_upstream_goes_as_it_came(pruner, items, fields):
    sent = body(output("elsewhere"), *items, *history(30), ASK, **fields)
    forwarded = forward(pruner, "responses", sent, "recent", 200)
    assert (forwarded.body, forwarded.pruned.plan.reason) == (sent, "history is upstream")


@pytest.mark.parametrize(("last", "failed"), [("completed", False), ("incomplete", False), ("failed", True)])
def test_a_stream_gives_its_first_token_its_usage_and_its_end(last, failed):
    usage, progress, states = {"input_tokens": 50, "input_tokens_details": {"cached_tokens": 20}}, Progress(), []
    for each in (
        event("response.created", response={"id": "resp_1", "error": None, "usage": None}),
        event("response.output_item.added", item=said("")),
        event("response.output_text.delta", delta='A "response.failed" and an "error".'),
        event(f"response.{last}", response={"usage": usage}),
    ):
        RESPONSES.follow(each, progress)
        states.append((progress.started, progress.ended or progress.failed))
    assert states == [(False, False), (False, False), (True, False), (True, True)]
    assert (progress.failed, progress.usage.prompt, progress.usage.cached) == (failed, 50, 20)


def test_a_responses_own_id_is_found_whole_or_streamed():
    response = {"metadata": {"id": "resp_other"}, "id": "resp_1"}
    assert response_id(encoded(response)) == "resp_1"
    assert response_id(b": waiting\n\n" + event("response.created", response=response) + event("keepalive")) == "resp_1"
    assert response_id(b": waiting\n\n") is response_id(encoded({"error": {"id": "e"}})) is None
