"""Long conversations, held through the gateway with the official SDK."""

import pytest

from gateway.search.passages import NOTICE
from harness.conversations import FACT, QUESTION, SYSTEM, assistant, chat, history, user
from harness.upstreams import answering
from tests.chat.asking import body, is_subsequence, tokens


def converse(client, upstream, script, headers):
    """Streams a turn for each user message of `script`, whose replies the upstream gives. Returns the responses."""
    messages, responses = [SYSTEM], []
    for asked, answered in zip(script[1::2], [*script[2::2], assistant("Marguerite.")], strict=True):
        messages.append(asked)
        upstream.script(answering(answered["content"]))
        stream = client.chat.completions.create(model="large", messages=messages, stream=True, extra_headers=headers)
        messages.append(assistant("".join(piece.choices[0].delta.content or "" for piece in stream)))
        assert messages[-1] == answered
        assert (upstream.last.messages[0], upstream.last.messages[-1]) == (SYSTEM, asked)
        responses.append(stream.response)
    return responses


def test_dycp_sends_a_fraction_of_a_streamed_conversation_and_the_turn_that_the_question_needs(
    client, gateway, upstream
):
    script = chat(60)
    responses = converse(client, upstream, script, {"x-winnow-policy": "dycp"})
    first, last = gateway.audit_of(responses[0]), gateway.audit_of(responses[-1])
    assert user(FACT) in upstream.last.messages
    assert is_subsequence(upstream.last.messages, script)
    assert first["tokens_saved"] == 0
    assert last["tokens_saved"] > 0.7 * last["tokens_in"]
    assert last["usage"]["prompt_tokens"] == last["tokens_out"] == upstream.last.tokens
    assert last["cost"] < 0.3 * last["cost_without"]


def test_acm_leaves_a_streamed_conversation_alone_until_its_limit_and_then_holds_it_there(client, gateway, upstream):
    script, limit = chat(60), 2500
    responses = converse(client, upstream, script, {"x-winnow-policy": "acm", "x-winnow-budget": str(limit)})
    for response, received in zip(responses, upstream.requests, strict=True):
        assert (tokens(response, "saved") > 0) == (tokens(response, "in") > limit)
        assert received.tokens <= limit
    last = gateway.audit_of(responses[-1])
    assert (last["policy"], last["tokens_saved"]) == ("acm", last["tokens_in"] - last["tokens_out"])
    assert last["tokens_saved"] > 0.5 * last["tokens_in"]
    assert "<earlier_summary>" in upstream.last.messages[1]["content"]
    assert upstream.last.messages[-20:] == script[-20:]


def test_recent_sends_as_many_of_the_newest_turns_as_fit(post, upstream):
    messages = chat(60)
    post(body(messages), policy="recent", budget="2k")
    kept = upstream.last.messages[1:]
    assert (kept, kept[0]["role"]) == (messages[-len(kept) :], "user")
    assert 1800 < upstream.last.tokens <= 2000


@pytest.mark.parametrize(("header", "limit"), [(900, 900), (50_000, 1500)])
def test_the_lesser_of_the_routes_budget_and_the_headers_holds(post, upstream, header, limit):
    post(body(chat(60), "capped"), budget=header)
    assert limit - 200 < upstream.last.tokens <= limit


def test_a_route_uses_a_policy_file_that_extends_a_built_in_one(post, upstream):
    messages = chat(60)
    response = post(body(messages, "own"))
    assert response.headers["x-winnow-policy"] == "frugal"
    assert (upstream.last.messages[:3], upstream.last.messages[-9:]) == (messages[:3], messages[-9:])
    assert upstream.last.tokens <= 1000


def test_a_header_chooses_a_users_policy_by_name_in_any_letter_case(post):
    assert post(body(chat(60)), policy="Frugal").headers["x-winnow-policy"] == "frugal"


@pytest.mark.parametrize("policy", ["auto", "dycp", "acm"])
@pytest.mark.parametrize(
    "earlier",
    [[], history(1), [user("Go on."), assistant("And then the rain came. " * 20)] * 100],
    ids=["no history", "one turn", "equal turns"],
)
def test_a_history_with_nothing_to_choose_between_is_handled(post, upstream, policy, earlier):
    response = post(body([SYSTEM, *earlier, user(QUESTION)]), policy=policy, budget=1000)
    assert (response.status_code, response.headers.get("x-winnow-fallback")) == (200, None)
    assert upstream.last.messages[-1]["content"].endswith(QUESTION)
    assert upstream.last.tokens <= 1000
    assert NOTICE not in upstream.last.text
