"""Several upstream calls become one reply, as the official SDKs read it."""

import json
import random

import pytest

from gateway.apis.stitchers import stitcher_for
from gateway.apis.stitching import UNANSWERED
from gateway.conversation import Ask
from harness.replies import APIS, Call, Heard, Musing, Text, Thought, data_of, event

TAG = "<recall>12</recall>"
TWELVE = Ask((range(12, 13),))
ANSWER = Text("It was 42.")
CHAT = APIS["chat"]


@pytest.fixture(params=APIS)
def api(request):
    return APIS[request.param]


def at_once(text):
    return [text]


def streamed(api, *replies, cut=list, pauses=lambda: False):
    """What the client gets, and the asks. As in the proxy, the last call may not ask."""
    stitcher = stitcher_for(api.wire)
    stream = []
    asks = []
    for call, blocks in enumerate(replies, 1):
        stitcher.begin("recall", may_ask=call < len(replies))
        for each in api.events(blocks, call, cut):
            stream += stitcher.feed(each)
            if not stitcher.ask and stitcher.has_spare_text and pauses():
                stream += stitcher.spare_text()
        stream += stitcher.finish()
        if not stitcher.ask:
            break
        asks.append(stitcher.ask)
    return b"".join(stream), asks


def fed(stitcher, events):
    return b"".join(shown for each in events for shown in stitcher.feed(each))


def whole(api, blocks, may_ask):
    stitcher = stitcher_for(api.wire)
    stitcher.begin("recall", may_ask)
    return stitcher.whole(json.dumps(api.whole(blocks, 1)).encode()), stitcher.ask


@pytest.mark.parametrize("text", ["Hello.", "\n```python\nif a <b: pass\n```", "<re", "<recalled> <", " "])
def test_a_reply_that_does_not_ask_passes_as_it_came(api, text):
    blocks = [Thought(f"Not {TAG}"), Text(text), Call("read")]
    assert streamed(api, blocks, [ANSWER]) == (b"".join(api.events(blocks, 1)), [])
    assert whole(api, blocks, may_ask=True) == (json.dumps(api.whole(blocks, 1)).encode(), None)


def test_nothing_passes_until_the_tag_is_ruled_out_and_nothing_waits_after_that(api):
    stitcher = stitcher_for(api.wire)
    stitcher.begin("recall", may_ask=True)
    events = api.events([Thought("Hm."), Text("<red>")], 1)
    telling = next(place for place, each in enumerate(events) if b'"d"' in each)
    assert [stitcher.feed(each) for each in events] == [
        *[[]] * telling,
        events[: telling + 1],
        *([each] for each in events[telling + 1 :]),
    ]


@pytest.mark.parametrize("tag", [TAG, f"\n```\n{TAG}\n```", "<recall>12", "<Recall 12/>", f"{TAG} I guess 7."])
@pytest.mark.parametrize("cut", [list, at_once])
def test_a_call_that_only_asks_leaves_no_trace(api, tag, cut):
    answer = [Thought("Now I see."), ANSWER, Call("write")]
    stream, asks = streamed(api, [Thought("I lack it."), Text(tag), Call("guess")], answer, cut=cut)
    assert asks == [TWELVE]
    assert stream == b"".join(api.events(answer, 2, cut))
    assert whole(api, [Text(tag), Call("guess")], may_ask=True) == (b"", TWELVE)


def test_the_ask_is_known_at_the_tags_last_character(api):
    stitcher = stitcher_for(api.wire)
    stitcher.begin("recall", may_ask=True)
    for each in api.events([Thought("Hm."), Text(f"{TAG} and more")], 1):
        stitcher.feed(each)
    assert stitcher.output.removeprefix("Hm.") == TAG


@pytest.mark.parametrize(
    ("first", "kept"),
    [(f"Let me look. {TAG}", "Let me look. \n\n"), (f"So:\n```\n{TAG}\n```", "So:\n```\n```\n\n")],
)
def test_after_relayed_text_the_second_answer_follows_on(api, first, kept):
    stream, asks = streamed(api, [Text(first)], [ANSWER, Call("write")])
    heard = api.hear(stream)
    assert asks == [TWELVE]
    assert (heard.id, heard.text, heard.blocks[-1], heard.prompt_tokens) == (
        "id1",
        kept + ANSWER.text,
        Call("write"),
        200,
    )


def test_after_a_relayed_tool_call_the_tag_is_only_removed(api):
    stream, asks = streamed(api, [Call("read"), Text(TAG)], [ANSWER])
    assert (api.hear(stream), asks) == (Heard("id1", [Call("read")], 100), [])


@pytest.mark.parametrize("name", ["messages", "responses"])
def test_a_tag_after_a_tool_call_is_only_removed_from_a_whole_reply_too(name):
    body, ask = whole(APIS[name], [Call("read"), Text(TAG)], may_ask=True)
    assert (APIS[name].read(json.loads(body)).blocks, ask) == ([Call("read")], None)


@pytest.mark.parametrize(("text", "shown"), [(f"One {TAG}two", "One two"), (f"```\n{TAG}\n```\n", UNANSWERED)])
def test_where_no_further_call_may_be_made_the_tag_is_removed(api, text, shown):
    stream, _ = streamed(api, [Text(text)])
    assert api.hear(stream).blocks == [Text(shown)]
    body, _ = whole(api, [Text(text)], may_ask=False)
    assert api.read(json.loads(body)).blocks == [Text(shown)]


def test_a_whole_reply_may_ask_for_several_things(api):
    _, ask = whole(api, [Text(f"I need {TAG} and <recall>the invoice</recall>.")], may_ask=True)
    assert ask == Ask(TWELVE.ranges, "the invoice")


def test_unsigned_reasoning_passes_as_it_comes():
    stitcher = stitcher_for(CHAT.wire)
    stitcher.begin("recall", may_ask=True)
    opening, musing, *_ = CHAT.events([Musing("Hm. ")], 1)
    assert [stitcher.feed(opening), stitcher.feed(musing)] == [[], [opening, musing]]
    stream, _ = streamed(CHAT, [Musing("Hm. "), Text(TAG)], [Musing("Ah."), ANSWER])
    assert CHAT.hear(stream) == Heard("id1", [Musing("Hm. Ah."), ANSWER], 200)


def test_a_responses_server_may_send_text_without_deltas():
    api = APIS["responses"]
    stream, asks = streamed(api, [Text(TAG)], [Text(TAG)], cut=lambda _: [])
    assert (api.hear(stream), asks) == (Heard("id2", [Text(UNANSWERED)], 200), [TWELVE])


def test_each_of_several_choices_loses_its_own_tag():
    stitcher = stitcher_for(CHAT.wire)
    stitcher.begin("recall", may_ask=False)
    texts = [f"A{TAG}a", f"B {TAG}"]
    chunks = [
        [{"index": index, "delta": {"content": piece}} for index, piece in enumerate(pair)]
        for pair in zip(*texts, strict=True)
    ]
    chunks += [[{"index": index, "delta": {}, "finish_reason": "stop"}] for index in (0, 1)]
    stream = fed(stitcher, [event({"id": "id", "choices": choices}) for choices in chunks])
    heard = ["", ""]
    for chunk in data_of(stream):
        for choice in chunk["choices"]:
            heard[choice["index"]] += choice["delta"].get("content", "")
    assert heard == ["Aa", "B "]


def test_an_error_inside_a_tag_is_relayed_and_is_no_ask(api):
    stitcher = stitcher_for(api.wire)
    stitcher.begin("recall", may_ask=True)
    events = api.events([Text("<recall>12")], 1)
    last_piece = next(place for place, each in enumerate(events) if b'"2"' in each)
    error = event({"type": "error", "error": {"message": "Overloaded"}})
    stream = fed(stitcher, [*events[: last_piece + 1], error])
    assert stitcher.ask is None
    assert b"Overloaded" in stream
    assert b"recall" not in stream


def test_any_chunks_and_pauses_give_one_well_formed_reply(api):
    rng = random.Random(2)

    def cut(text):
        ends = sorted({*rng.sample(range(1, len(text) + 1), rng.randint(1, min(8, len(text)))), len(text)})
        return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    for _ in range(120):
        prefaces = rng.choices(["", "", "Wait <b>, ", "x < y\n"], k=rng.randint(0, 2))
        replies = [
            [*rng.choice([[], [Thought("Hm.")]]), Text(preface + rng.choice([TAG, "<recall>12", f"{TAG} guess"]))]
            for preface in prefaces
        ]
        replies.append([Thought("Ah."), Text(rng.choice(["It <was> 42.", f"It <was>{TAG} 42."])), Call("write")])
        stream, asks = streamed(api, *replies, cut=cut, pauses=lambda: rng.random() < 0.5)
        heard = api.hear(stream)
        assert asks == [TWELVE] * len(prefaces)
        *relayed, answer = heard.text.split("\n\n")
        assert answer == "It <was> 42."
        assert {each.strip() for each in relayed} <= {each.strip() for each in prefaces}
        assert heard.prompt_tokens == 100 * len(replies)
        assert heard.blocks[-1] == Call("write")
        assert b"recall" not in stream
        if not relayed:
            assert (heard.id, heard.blocks[0]) == (f"id{len(replies)}", Thought("Ah."))


def test_events_with_fields_of_the_wrong_type_break_nothing(api):
    rng = random.Random(3)

    def damaged(value):
        if rng.random() < 0.03:
            return rng.choice([None, [], {}, 7, "x", [7], {"a": []}])
        if isinstance(value, dict):
            return {name: damaged(each) for name, each in value.items() if rng.random() > 0.02}
        return list(map(damaged, value)) if isinstance(value, list) else value

    blocks = [Thought("Hm."), Text(f"Wait. {TAG} More."), Call("read"), Text(TAG)]
    for _ in range(100):
        stitcher = stitcher_for(api.wire)
        for call in (1, 2):
            stitcher.begin("recall", may_ask=call == 1)
            for data in data_of(b"".join(api.events(blocks, call, str.split))):
                data_of(fed(stitcher, [b"data: %b\n\n" % json.dumps(damaged(data)).encode()]))
            stitcher.finish()
        stitcher.begin("recall", may_ask=False)
        json.loads(stitcher.whole(json.dumps(damaged(api.whole(blocks, 1))).encode()))
