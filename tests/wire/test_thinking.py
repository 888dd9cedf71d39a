"""What is done about Claude's signed thinking, in Messages and in chat as litellm spells it."""

import json

import pytest

from gateway.conversation import Edit, Rewrite
from gateway.models.model import Model, PromptCache
from harness.conversations import assistant, history, user
from harness.formats import APIS, encoded
from harness.standins.anthropic import BINDING_BETA, text
from tests.wire.forwarding import forward, rewritten

THOUGHT = {"type": "thinking", "thinking": "Let me see.", "signature": "c2ln"}
REDACTED = {"type": "redacted_thinking", "data": "c2VjcmV0" * 500}
DROP = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
MISMATCH = b'{"error": {"message": "The block is bound to a different conversation."}}'
CUT = Rewrite([2, 3, 4], {})

both = pytest.mark.parametrize("api", ["chat", "messages"])


def signed(api, model="claude-fable-5-1", **fields):
    blocks = [THOUGHT, REDACTED]
    reply = assistant("Yes.", thinking_blocks=blocks) if api == "chat" else assistant([*blocks, text("Yes.")])
    return {"model": model, "messages": [user("One?"), reply, user("Two?"), reply, user("Three?")], **fields}


@both
@pytest.mark.parametrize("setting", [{"type": "adaptive"}, {"type": "enabled", "budget_tokens": 2048}])
def test_a_cut_asks_for_stale_blocks_to_be_dropped_and_leaves_the_messages_alone(api, setting):
    body = signed(api, thinking=setting)
    assert rewritten(api, body, CUT.kept) == {**body, "messages": body["messages"][2:], "thinking": setting | DROP}


@both
@pytest.mark.parametrize(
    ("model", "setting"),
    [
        ("claude-opus-5-5", {"type": "adaptive", **DROP}),
        ("us.anthropic.claude-fable-5-1", {"type": "adaptive", **DROP}),
        ("claude-haiku-4-5", None),
        ("claude-3-7-sonnet-latest", None),
        ("deepseek-chat", None),
    ],
)
def test_thinking_is_not_turned_on_for_a_model_that_would_not_have_thought(api, model, setting):
    body = rewritten(api, signed(api, model), CUT.kept)
    assert body.get("thinking") == setting
    assert body["messages"] == signed(api)["messages"][2:]


@both
def test_with_thinking_off_every_block_is_stripped(api):
    body = rewritten(api, signed(api, thinking={"type": "disabled"}), CUT.kept)
    assert body["thinking"] == {"type": "disabled"}
    assert body["messages"][1] == assistant("Yes." if api == "chat" else [text("Yes.")])


def test_a_message_of_nothing_but_thinking_is_not_left_empty():
    body = {"model": "m", "thinking": {"type": "disabled"}, "messages": [user("A"), assistant([THOUGHT]), user("B")]}
    assert rewritten("messages", body, range(3))["messages"] == [user("A"), user("B")]


def test_a_shortened_reply_keeps_its_thinking():
    reply = rewritten("messages", signed("messages"), CUT.kept, {3: Edit(content="Y")})["messages"][1]
    assert reply["content"] == [THOUGHT, REDACTED, text("Y")]


@both
def test_signatures_and_redacted_data_are_not_counted_as_text(api):
    assert APIS[api].parse(encoded(signed(api))).messages[1].unseen == "Let me see."


def test_the_beta_joins_the_clients_own_and_only_after_a_cut():
    wire = APIS["messages"]
    request = wire.parse(encoded(signed("messages")))
    assert wire.headers(request, None, request.model, {"anthropic-beta": "a"}) == {"anthropic-beta": "a"}
    assert wire.headers(request, CUT, request.model, {"anthropic-beta": "a"}) == {"anthropic-beta": f"a,{BINDING_BETA}"}
    assert wire.headers(request, CUT, request.model, {"anthropic-beta": BINDING_BETA}) == {
        "anthropic-beta": BINDING_BETA
    }


@both
def test_a_refusal_is_mended_by_dropping_then_by_stripping_and_then_no_more(api):
    wire, bodies = APIS[api], []
    request = wire.parse(encoded(signed(api, "an-alias")))
    while request := wire.mend(request, None, MISMATCH):
        bodies.append(json.loads(wire.render(request, None, request.model, False)))
    assert [(body.get("thinking"), "c2ln" in json.dumps(body)) for body in bodies] == [
        ({"type": "adaptive", **DROP}, True),
        (None, False),
    ]


@both
def test_other_refusals_and_one_that_the_client_asked_for_are_left_to_the_client(api):
    wire, strict = APIS[api], {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    assert (
        wire.mend(wire.parse(encoded(signed(api))), CUT, b'{"error": {"message": "max_tokens is too large"}}') is None
    )
    assert wire.mend(wire.parse(encoded(signed(api, thinking=strict))), None, MISMATCH) is None


@both
@pytest.mark.parametrize("setting", [{"type": "adaptive"}, {"type": "between_tools"}, {"type": "disabled"}])
def test_cache_marks_alone_leave_thinking_as_it_came(pruner, api, setting):
    model = Model(price=3, cache=PromptCache(0.1, 1.25, minimum=256, opt_in=True))
    body = signed(api, thinking=setting)
    body["messages"][:0] = history(5)
    for _ in range(3):
        body["messages"] += [assistant("Yes."), user("More?")]
        got = forward(pruner, api, body, "auto", model=model, scope=f"{api} {setting}".encode()).body
    assert "cache_control" in json.dumps(got)
    assert got["thinking"] == setting
    assert json.dumps(got).count(json.dumps([THOUGHT, REDACTED])[1:-1]) == 2
