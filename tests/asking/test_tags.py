"""Finding an ask in a text, reading it, and knowing which requests leave room for one."""

import json
import random

import pytest

from gateway.apis import CHAT, MESSAGES, RESPONSES
from gateway.apis.asks import LONGEST_SEARCH, LONGEST_TAG, MOST_RANGES, Scanner, parse_ask, split_asks
from gateway.conversation import Ask

TWELVE = Ask((range(12, 13),))


@pytest.mark.parametrize(
    ("text", "spans", "words"),
    [
        ("12 17", [(12, 12), (17, 17)], ""),
        ("#12, #17.", [(12, 12), (17, 17)], ""),
        ("3-5, 8–9; #20 – #18", [(3, 5), (8, 9), (18, 20)], ""),
        ("messages 4 to 6 and 9", [(4, 6), (9, 9)], ""),
        ("[1,2]", [(1, 1), (2, 2)], ""),
        ("the  invoice\ntotal", [], "the invoice total"),
        ("12, the invoice in #40", [(12, 12), (40, 40)], "the invoice in"),
        ("error 404", [], "error 404"),
        ("2024-01-15 meeting", [], "2024-01-15 meeting"),
        ("3.11 upgrade", [], "3.11 upgrade"),
        ("9" * 30, [], "9" * 30),
        ("", [], ""),
    ],
)
def test_an_ask_is_numbers_ranges_and_words(text, spans, words):
    assert parse_ask(text) == Ask(tuple(range(first, last + 1) for first, last in spans), words)


def test_an_ask_is_bounded():
    ask = parse_ask("1 " * 200 + "word " * 200)
    assert len(ask.ranges) == MOST_RANGES
    assert len(ask.words) == LONGEST_SEARCH


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<recall>12</recall>", ""),
        ("\n\n<recall>\n12\n</recall>", ""),
        ("<RECALL>12</Recall >", ""),
        ("```xml\n<recall>12</recall>\n```", ""),
        ("`<recall>12</recall>`", ""),
        ("Let me look.<recall>12</recall> Thanks.", "Let me look. Thanks."),
        ("<recall>12", ""),
        ("<recall>12</rec", ""),
        ("<recall>12<recall>", ""),
        ("<recall 12>", ""),
        ("<recall: 12>", ""),
        ('<recall ids="12"/>', ""),
        ("<recall>12\nThe answer.", "\nThe answer."),
        ("<recall>12\n" + "x" * LONGEST_TAG, "\n" + "x" * LONGEST_TAG),
    ],
)
def test_a_tag_is_found_however_it_is_written(text, shown):
    assert split_asks(text, "recall") == (shown, [TWELVE])


@pytest.mark.parametrize(
    "text", ["a < b", "<recalled>", "<recall-2>1</recall-2>", "if precision<recall: pass", "<rec", "```py\nx\n```", " "]
)
def test_other_text_is_left_alone(text):
    assert split_asks(text, "recall") == (text, [])


def test_text_is_held_only_while_it_could_be_the_tag():
    scanner = Scanner("recall")
    assert scanner.feed("See <") == ["See "]
    assert scanner.feed("re") == []
    assert scanner.feed("d> `or` ```") == ["<red> `or` ```"]
    assert scanner.feed("<recall>12</recall") == []
    assert scanner.feed(">") == [TWELVE]


def test_the_outcome_does_not_depend_on_the_chunks():
    rng = random.Random(1)
    words = ["<recall>", "</recall>", "<recall", "<", "</", "re", "/>", ">", "12", " ", "\n", "```", "`", "ed", "é"]
    words += [" " * 40, "x" * 400]
    for _ in range(3000):
        text = "".join(rng.choices(words, k=rng.randint(1, 10)))
        scanner = Scanner("recall")
        pieces = []
        position = 0
        while position < len(text):
            size = rng.choice([1, 1, 2, 5, 200])
            pieces += scanner.feed(text[position : position + size])
            position += size
        pieces += scanner.feed("", last=True)
        shown = "".join(piece for piece in pieces if isinstance(piece, str))
        assert (shown, [piece for piece in pieces if isinstance(piece, Ask)]) == split_asks(text, "recall"), text


FUNCTION = {"type": "function", "name": "read", "parameters": {}}
QUESTION = {"role": "user", "content": "Hello"}


def parsed(wire, fields):
    messages = fields.get("messages", [QUESTION])
    name = "input" if wire is RESPONSES else "messages"
    return wire.parse(json.dumps({"model": "m", **fields, name: messages}).encode())


@pytest.mark.parametrize(
    ("wire", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}),
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "read"}}}),
        (CHAT, {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required"}}}),
        (CHAT, {"function_call": {"name": "read"}}),
        (CHAT, {"n": 2}),
        (CHAT, {"max_tokens": 1}),
        (CHAT, {"web_search_options": {}}),
        (CHAT, {"audio": {"voice": "alloy"}}),
        (CHAT, {"guided_choice": ["yes", "no"]}),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}),
        (RESPONSES, {"background": True}),
        (RESPONSES, {"tools": [FUNCTION, {"type": "web_search"}]}),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "read"}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}),
        (MESSAGES, {"tool_choice": {"type": "any"}}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        *(
            (wire, {"messages": [QUESTION, {"role": "assistant", "content": "{"}]})
            for wire in (CHAT, RESPONSES, MESSAGES)
        ),
    ],
)
def test_some_requests_leave_no_room_for_an_ask(wire, fields):
    assert not parsed(wire, fields).can_ask


@pytest.mark.parametrize(
    ("wire", "fields"),
    [
        (CHAT, {"response_format": {"type": "text"}, "n": 1, "tool_choice": "auto", "audio": None}),
        (RESPONSES, {"text": {"verbosity": "low"}, "background": False, "tools": [FUNCTION]}),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "mode": "auto"}}),
        (MESSAGES, {"output_config": {"effort": "low"}, "tool_choice": {"type": "auto"}, "max_tokens": 1000}),
    ],
)
def test_ordinary_requests_do(wire, fields):
    assert parsed(wire, fields).can_ask
