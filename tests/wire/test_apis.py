"""What holds in every API."""

import json
import random

import pytest

from gateway.apis import CHAT
from gateway.apis.base import Progress
from gateway.apis.fields import MAX_MESSAGES
from gateway.conversation import Edit, Rewrite
from gateway.errors import ContextOverflow, InvalidRequest
from gateway.models.model import Model, PromptCache
from harness.conversations import SYSTEM, agent_run, tool_round, user
from harness.formats import APIS, TOOL, as_api, encoded
from harness.upstreams import chunk
from tests.auto.driving import long_chat
from tests.wire.forwarding import forward
from tests.wire.generated import requests

each_api = pytest.mark.parametrize("api", APIS)


def listed(body):
    return body.get("messages") or body["input"]


@each_api
def test_kept_messages_and_unknown_fields_are_forwarded_byte_for_byte(api):
    body = as_api(api, agent_run(3), seed=10**30)
    sources = [json.dumps(each, indent=3).encode() for each in listed(body)]
    name = b"input" if api == "responses" else b"messages"
    raw = encoded({**body, name.decode(): None}).replace(
        b'"%b": null' % name, b'"%b": [%b]' % (name, b" , ".join(sources))
    )
    sent = APIS[api].render(APIS[api].parse(raw), Rewrite([0, 1, 6, 7], {}), "m", False)
    assert [source in sent for source in sources[-7:]] == [True, False, False, False, False, True, True]
    assert json.loads(sent)["seed"] == 10**30


@each_api
def test_a_key_ignores_call_ids_and_how_arguments_are_spaced(api):
    first, second = (tool_round(own, "ls", {"path": "é", "all": True}, "x.py") for own in ("a", "b"))
    first[0]["tool_calls"][0]["function"]["arguments"] = '{"path":"é","all":true}'
    second[0]["tool_calls"][0]["function"]["arguments"] = '{"path": "é", "all": true}'
    keys = [[m.key for m in APIS[api].parse(encoded(as_api(api, each))).messages] for each in (first, second)]
    assert keys[0] == keys[1]


@each_api
def test_a_message_is_read_once(api):
    body = encoded(as_api(api, agent_run(4)))
    assert all(a is b for a, b in zip(APIS[api].parse(body).messages, APIS[api].parse(body).messages, strict=True))


@each_api
@pytest.mark.parametrize(
    "whole", [agent_run(50, seed=3, lines=120), [SYSTEM, *long_chat(60)[:-1]]], ids=["agent", "chat"]
)
def test_a_held_prefix_is_rendered_to_the_same_bytes_on_the_next_turn(pruner, api, whole):
    model, held, before = Model(price=3, cache=PromptCache(0.1, 1.25)), 0, None
    for stop in range(len(whole) - 30, len(whole) + 1, 2):
        now = forward(pruner, api, as_api(api, whole[:stop]), "auto", model=model)
        old, new = before and before.pruned.plan, now.pruned.plan
        if old and before.pruned.rewrite and new.kept[: len(old.kept)] == old.kept and set(old.notes) <= set(new.notes):
            held += 1
            assert now.raw.startswith(before.raw[: before.raw.rindex(b"]")])
        before = now
    assert held >= 5


@pytest.mark.parametrize(
    ("api", "fields", "param"),
    [
        ("messages", {}, "messages"),
        ("messages", {"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ("messages", {"messages": [user("x"), user(None)]}, "messages[1].content"),
        (
            "messages",
            {"messages": [user([{"type": "tool_result", "content": [{"type": "text"}]}])]},
            "messages[0].content[0].content[0].text",
        ),
        ("messages", {"messages": [user("x")], "system": 3}, "system"),
        ("messages", {"messages": [user("x")], "max_tokens": "9"}, "max_tokens"),
        ("responses", {"input": 3}, "input"),
        ("responses", {"input": ["x"]}, "input[0]"),
        ("responses", {"input": [user("x"), {"content": "x"}]}, "input[1].role"),
        ("responses", {"input": [{"type": 3}]}, "input[0].type"),
        ("responses", {"input": "x", "tools": [3]}, "tools[0]"),
    ],
)
def test_a_malformed_field_is_named(api, fields, param):
    with pytest.raises(InvalidRequest) as raised:
        APIS[api].parse(encoded({"model": "m", **fields}))
    assert raised.value.param == param
    assert f"'{param}'" in str(raised.value)


@each_api
def test_too_many_messages_are_an_overflow(api):
    with pytest.raises(ContextOverflow, match="at most 100,000"):
        APIS[api].parse(b'{"model":"m","messages":%b,"input":%b}' % ((encoded([0] * (MAX_MESSAGES + 1)),) * 2))


def places(value):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, each in inner for found in [(value, key), *places(each)]]


@each_api
def test_a_damaged_body_is_refused_or_can_be_rewritten_and_never_causes_a_fault(api):
    kinds = ["text", "thinking", "tool_use", "tool_result", "document", "image", "reasoning", "function_call_output"]
    junk = [None, 3, "", "\ud83d", [], {}, [[]], [{}], {"type": []}, True, *kinds, "user", "assistant", "compaction"]
    accepted, fields = 0, {"thinking": {"type": "disabled"}, "cache_control": {"type": "ephemeral"}}
    bodies = [encoded(as_api(api, requests(seed, api != "chat")[-1][-8:], [TOOL], **fields)) for seed in range(40)]
    for seed in range(700):
        rng = random.Random(seed)
        body = json.loads(rng.choice(bodies))
        for holder, key in rng.sample(places(body), 2):
            holder[key] = rng.choice(junk)
        try:
            request = APIS[api].parse(encoded(body))
        except InvalidRequest:
            continue
        kept = range(len(request.messages))
        edits = {
            i: rng.choice([Edit("A"), Edit(after="B"), Edit(content="C")])
            for i in kept
            if request.messages[i].role != "system"
        }
        json.loads(APIS[api].render(request, Rewrite(kept, edits, kept[-3:]), "other", False))
        accepted += 1
    assert 50 < accepted < 650


def test_a_chat_stream_is_complete_at_its_finish_reason_and_ends_at_done():
    progress, states = Progress(), []
    for each in (chunk({"content": "Hi"}), chunk({}, "stop"), chunk(usage={"prompt_tokens": 9}), b"data: [DONE]\n\n"):
        CHAT.follow(each, progress)
        states.append((progress.complete, progress.ended))
    assert states == [(False, False), (True, False), (True, False), (True, True)]
