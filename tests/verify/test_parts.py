import json
import random

import pytest

from gateway.config.routes import Target
from gateway.conversation import Call
from gateway.replay.chats import read_snapshot
from gateway.verify.client import Answer
from gateway.verify.judging import compare, conclude, difference, read_judgements, share
from gateway.verify.samples import resendable
from harness.conversations import assistant, user
from harness.standins.anthropic import text, thought, tool_use


def answer(words="", *calls):
    return Answer(words, [Call(*call) for call in calls], None, None)


def resent(body, model):
    target = Target(name=model, model=model, base_url="http://127.0.0.1:1/v1")
    (request,) = resendable([read_snapshot(body, "here", True).whole], target, 100)
    return request.wire.name, json.loads(request.body())


READ = ("read", '{"path": "a", "limit": 5}')


@pytest.mark.parametrize(
    ("first", "other", "expected"),
    [
        (answer("Let me look.", READ), answer("", ("read", '{"limit":5,"path":"a"}')), True),
        (answer("", READ), answer("", ("grep", "{}")), False),
        (answer("", READ), answer("It is fine."), False),
        (answer("", READ), answer("", ("read", '{"path": "./a"}')), None),
        (answer("It is  fine."), answer("It is fine."), True),
        (answer("It is fine."), answer(""), False),
        (answer("It is fine."), answer("All is well."), None),
    ],
)
def test_only_what_cannot_be_compared_directly_goes_to_the_judge(first, other, expected):
    judgement = compare(first, other)
    assert (judgement and judgement.as_good) is expected


@pytest.mark.parametrize("reply", ["Both are fine.", '{"A": {"as_good": true}}', '{"A": {"as_good": "?"}, "B": 1}'])
def test_a_reply_without_both_verdicts_is_none(reply):
    assert read_judgements(reply) is None


def test_a_share_has_wilsons_interval():
    estimate = share([True] * 81 + [False] * 182)
    assert (estimate.low, estimate.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.parametrize(("pruned", "whole"), [(0.9, 0.9), (0.7, 0.9), (0.9, 1.0)])
def test_the_differences_interval_holds_the_truth_as_often_as_it_claims(pruned, whole):
    rng = random.Random(0)
    held = 0
    for _ in range(1000):
        estimate = difference([rng.random() < pruned for _ in range(40)], [rng.random() < whole for _ in range(40)])
        held += estimate.low <= pruned - whole <= estimate.high
    assert held >= 935


@pytest.mark.parametrize(
    ("pruned", "whole", "size", "unjudged", "verdict"),
    [
        (30, 30, 30, 0, "as good"),
        (20, 20, 20, 0, "cannot tell"),
        (0, 9, 9, 0, "cannot tell"),
        (27, 30, 30, 0, "cannot tell"),
        (20, 30, 30, 0, "worse"),
        (5, 5, 50, 0, "cannot tell"),
        (30, 30, 30, 10, "cannot tell"),
    ],
)
def test_a_verdict_needs_enough_evidence(pruned, whole, size, unjudged, verdict):
    assert conclude([n < pruned for n in range(size)], [n < whole for n in range(size)], unjudged)[0] == verdict


def test_no_tool_that_the_provider_would_run_is_sent():
    own = {"type": "function", "name": "read", "parameters": {}}
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_url": "http://127.0.0.1:1"}]
    added = {"type": "additional_tools", "role": "developer", "tools": [own, *hosted]}
    _, body = resent({"model": "m", "input": [added, user("Hi")], "tools": [own, *hosted], "stream": True}, "m")
    assert body["tools"] == body["input"][0]["tools"] == [own]
    assert body.keys() == {"model", "input", "tools", "store", "max_output_tokens"}
    _, body = resent({"model": "m", "messages": [user("Hi")], "web_search_options": {}, "n": 5}, "m")
    assert body == {"model": "m", "messages": [user("Hi")], "max_tokens": 100}


def test_a_request_for_another_model_becomes_chat_without_its_reasoning_and_settings():
    reply = assistant([thought("Hm."), text("Looking."), tool_use("c1", "read", {"path": "a"})])
    result = user([{"type": "tool_result", "tool_use_id": "c1", "content": "ok"}])
    request = {"model": "claude-x", "system": "Be brief.", "temperature": 0, "messages": [user("Go."), reply, result]}
    api, body = resent(request, "claude-x")
    assert (api, body["temperature"], body["messages"][1]["content"]) == ("messages", 0, reply["content"][1:])
    api, body = resent(request, "other")
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
    assert (api, "temperature" in body) == ("chat", False)
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        user("Go."),
        assistant("Looking.", tool_calls=[call]),
        {"role": "tool", "tool_call_id": "c1", "content": "ok"},
    ]
    assert body["tools"][0]["function"]["parameters"]["properties"] == {"path": {"type": "string"}}


def test_tools_that_an_item_defines_are_inferred_for_a_model_that_takes_only_chat():
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "exec"}]}
    call = {"type": "custom_tool_call", "call_id": "c1", "name": "exec", "input": "ls"}
    output = {"type": "custom_tool_call_output", "call_id": "c1", "output": "a.py"}
    request = {"model": "m", "input": [added, user("Go."), call, output]}
    assert "tools" not in resent(request, "m")[1]
    _, body = resent(request, "other")
    assert [tool["function"]["name"] for tool in body["tools"]] == ["exec"]
    assert body["messages"][-2]["tool_calls"][0]["function"]["arguments"] == '{"input":"ls"}'
