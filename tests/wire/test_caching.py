"""Cache marks, read from a request and placed on a pruned one."""

import random
from copy import deepcopy

import pytest

from gateway.apis.base import OPENAI
from gateway.conversation import Edit
from harness.conversations import SYSTEM, agent_run, assistant, history, user
from harness.formats import APIS, TOOL, as_api, encoded
from harness.standins import anthropic, responses
from harness.standins.anthropic import blocks_of, text
from tests.wire.forwarding import rewritten

SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
TALK = [SYSTEM, *history(5), user("And now?")]
KEPT = [0, 1, 2, 9, 10, 11]
CLAUDE_APIS = ["chat", "messages"]


def marking(api, marks, tools=(), field="cache_control", **fields):
    """TALK, with a mark on each message whose place is in `marks`."""
    messages = deepcopy(TALK)
    for place, mark in marks.items():
        messages[place]["content"] = [{**text(messages[place]["content"]), field: mark}]
    return as_api(api, messages, tools, **fields)


def marks_in(body, field="cache_control"):
    """By the message's place in TALK."""
    contents = [body.get("system"), *(each["content"] for each in body.get("messages") or body["input"])]
    parts = [part for content in contents for part in blocks_of(content) if field in part]
    return {[each["content"] for each in TALK].index(part["text"]): part[field] for part in parts}


def parsed(api, body):
    return APIS[api].parse(encoded(body))


@pytest.mark.parametrize("api", CLAUDE_APIS)
def test_breakpoints_go_on_the_ends_of_their_messages(api):
    body = rewritten(api, marking(api, {}), KEPT, breakpoints=[0, 2, 11])
    assert marks_in(body) == {0: SHORT, 2: SHORT, 11: SHORT}


def test_a_breakpoint_goes_where_litellm_reads_it_on_a_call_a_result_and_an_item():
    run = agent_run(2)
    *_, call, result = rewritten("chat", as_api("chat", run), range(6), breakpoints=[4, 5])["messages"]
    assert (call["content"], call["tool_calls"][0]["cache_control"]) == (None, SHORT)
    assert result == {**run[-1], "cache_control": SHORT}
    items = rewritten("responses", as_api("responses", run), range(6), breakpoints=[1, 5])["input"]
    assert [item.get("cache_control") for item in items] == [SHORT, None, None, None, SHORT]


def test_a_breakpoint_follows_a_note_and_is_never_put_on_thinking():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    body = {"model": "m", "messages": [user("Task."), assistant([text("Done."), thought])]}
    task, reply = rewritten("messages", body, [0, 1], {0: Edit(after="Note.")}, [0, 1])["messages"]
    assert task["content"] == [text("Task."), {**text("Note."), "cache_control": SHORT}]
    assert reply["content"] == [{**text("Done."), "cache_control": SHORT}, thought]


@pytest.mark.parametrize("api", CLAUDE_APIS)
def test_the_mark_of_a_dropped_message_moves_to_what_is_left_of_its_prefix(api):
    assert marks_in(rewritten(api, marking(api, {6: LONG, 11: SHORT}), KEPT)) == {2: LONG, 11: SHORT}


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_openais_own_mark_moves_too(api):
    field, mark = "prompt_cache_breakpoint", {"mode": "explicit"}
    body = rewritten(api, marking(api, {5: mark}, field=field), [0, 1, 10, 11])
    assert marks_in(body, field) == {1: mark}


@pytest.mark.parametrize("api", CLAUDE_APIS)
def test_the_clients_marks_stay_and_the_newest_breakpoints_take_the_places_left(api):
    body = marking(api, {0: SHORT}, [TOOL], cache_control=SHORT)
    body["tools"][0]["cache_control"] = SHORT
    assert marks_in(rewritten(api, body, KEPT, breakpoints=[0, 2, 10, 11])) == {0: SHORT, 10: SHORT}


@pytest.mark.parametrize("api", CLAUDE_APIS)
def test_a_note_gives_the_same_prompt_when_the_client_takes_its_mark_off_the_host(api):
    now, later = (rewritten(api, marking(api, marks), KEPT, {11: Edit("Note. ")}) for marks in ({11: SHORT}, {}))
    assert now["messages"][-1]["content"] == [{**text("Note. And now?"), "cache_control": SHORT}]
    assert later["messages"][-1]["content"] == "Note. And now?"


def test_a_mark_survives_its_message_being_shortened():
    body = rewritten("messages", marking("messages", {10: SHORT}), KEPT, {10: Edit(content="Shorter.")})
    assert body["messages"][-2]["content"] == [{**text("Shorter."), "cache_control": SHORT}]


def test_no_mix_of_marks_and_breakpoints_passes_four_or_puts_their_lifetimes_out_of_order():
    for seed in range(300):
        rng = random.Random(seed)
        places = sorted(rng.sample(range(-1, 13), rng.randint(0, 4)))
        lasting = rng.randint(0, len(places))
        marks = {place: LONG if rank < lasting else SHORT for rank, place in enumerate(places)}
        body = marking("messages", {place: mark for place, mark in marks.items() if 0 <= place < 12}, [TOOL])
        for holder, place in ((body["tools"][0], -1), (body, 12)):
            holder |= {"cache_control": marks[place]} if place in marks else {}
        kept = [0, *(each for turn in sorted(rng.sample([1, 3, 5, 7, 9], 2)) for each in (turn, turn + 1)), 11]
        got = rewritten("messages", body, kept, breakpoints=sorted(rng.sample(kept, 3)))
        anthropic.check(got)
        assert len(anthropic.marks_of(got)) >= 3


@pytest.mark.parametrize("api", APIS)
def test_marks_change_neither_a_messages_key_nor_the_tools(api):
    plain, body = parsed(api, marking(api, {}, [TOOL])), marking(api, {3: SHORT, 11: SHORT}, [TOOL])
    body["tools"][0]["cache_control"] = SHORT
    marked = parsed(api, body)
    assert [each.key for each in marked.messages] == [each.key for each in plain.messages]
    assert marked.schemas == plain.schemas
    assert (plain.marks_cache, marked.marks_cache) == (False, True)


@pytest.mark.parametrize(
    ("api", "marks", "fields", "ttl"),
    [
        ("messages", {11: SHORT}, {}, None),
        ("messages", {0: LONG, 11: LONG}, {}, 3600),
        ("messages", {0: LONG, 11: {**SHORT, "ttl": "5m"}}, {}, 300),
        ("messages", {}, {"cache_control": LONG}, 3600),
        ("chat", {11: LONG}, {}, 3600),
        ("chat", {}, {"prompt_cache_retention": "24h"}, 86_400),
        ("responses", {}, {"prompt_cache_options": {"ttl": "12h"}}, 43_200),
    ],
)
def test_the_request_says_how_long_its_cache_lives(api, marks, fields, ttl):
    assert parsed(api, marking(api, marks, **fields)).cache_ttl == ttl


@pytest.mark.parametrize("api", CLAUDE_APIS)
def test_a_routes_hour_reaches_winnows_own_marks_but_never_follows_a_shorter_one(api):
    assert marks_in(rewritten(api, marking(api, {}), KEPT, breakpoints=[2, 11], mark_ttl=3600)) == {2: LONG, 11: LONG}
    after_short = rewritten(api, marking(api, {0: SHORT}), KEPT, breakpoints=[11], mark_ttl=3600)
    assert marks_in(after_short) == {0: SHORT, 11: SHORT}


@pytest.mark.parametrize(
    "fields",
    [{"content": "Be brief.", "clear_at": "next_user_message"}, {"output_config": {"effort": "low"}}],
    ids=["clear_at", "output_config"],
)
@pytest.mark.parametrize("api", CLAUDE_APIS)
def test_a_message_that_cannot_carry_a_mark_leaves_it_to_the_one_before(api, fields):
    last = {"role": "system", **fields}
    got = rewritten(api, {"model": "m", "messages": [user("Go."), last]}, [0, 1], breakpoints=[1])
    assert got["messages"] == [user([{**text("Go."), "cache_control": SHORT}]), last]


@pytest.mark.parametrize(("api", "places"), [("chat", [0, 2, 11]), ("responses", [1, 11])])
def test_openais_marks_go_on_the_nearest_part_that_takes_one(api, places):
    got = rewritten(api, marking(api, {}), KEPT, breakpoints=[0, 2, 11], mark=OPENAI)
    assert marks_in(got, OPENAI) == {place: {"mode": "explicit"} for place in places}
    assert "cache_control" not in str(got)


def test_a_client_that_wants_no_caching_gets_no_marks():
    sent = marking("chat", {}, prompt_cache_options={"mode": "explicit"})
    assert marks_in(rewritten("chat", sent, KEPT, breakpoints=[2], mark=OPENAI), OPENAI) == {}


@pytest.mark.parametrize("breakpoints", [[], [39]], ids=["unmarked", "marked"])
def test_gpt_5_6_reads_a_shared_prefix_only_where_it_was_marked(breakpoints):
    responder = responses.Responder()
    for question in ("One?", "Two?"):
        sent = as_api("responses", [*history(20), user(question)], model="gpt-5.6")
        got = rewritten("responses", sent, range(41), breakpoints=breakpoints, mark=OPENAI)
        usage = responder.answer(got)["usage"]
    share = usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"]
    assert share > 0.9 if breakpoints else share == 0


def test_the_service_tier_and_long_writes_are_read():
    assert {parsed(api, marking(api, {}, service_tier="flex")).service_tier for api in APIS} == {"flex"}
    for api, count in (("chat", "prompt_tokens"), ("responses", "input_tokens")):
        assert APIS[api].usage(encoded({"service_tier": "flex", "usage": {count: 9}})).service_tier == "flex"
    reported = anthropic.Claude(minimum=0).usage(marking("messages", {2: LONG, 11: SHORT}))
    usage = APIS["messages"].usage(encoded({"usage": reported}))
    assert 0 < usage.written_long < usage.written
