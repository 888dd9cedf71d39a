"""Inputs that are ordinary for a real client, under each policy, in the history and as the newest messages."""

import json

import pytest

from gateway.search.passages import NOTICE
from harness.conversations import QUESTION, SYSTEM, assistant, history, tool_round, user
from harness.upstreams import text_of
from tests.chat.asking import PRUNING, body, tokens

BUDGET = 4000
MEGABYTE = 2**20
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{'iVBO' * 50_000}"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "UklG" * 50_000, "format": "wav"}}
LOOK_UP = tool_round("call_0", "look_up", {"word": "violin"}, "A small stringed instrument.")
REASONING = {"reasoning_content": "She wants a name.", "thinking_blocks": [{"type": "thinking", "signature": "c2ln"}]}

# Each ends a request, and must then arrive whole.
ENDINGS = {
    "parts": [user([{"type": "text", "text": "Two parts."}, {"type": "text", "text": QUESTION}])],
    "null content": [user("Look it up."), *LOOK_UP],
    "empty content": [user("Hello?"), assistant(""), user("")],
    "refusal": [user("Pick a lock."), assistant(None, refusal="I cannot."), user("Why not?")],
    "image": [user([IMAGE])],
    "audio": [user([{"type": "text", "text": "What is this tune?"}, AUDIO])],
    "names": [user("Who is there?", name="ines"), assistant("I am.", name="helper"), user(QUESTION, name="tomas")],
    "reasoning": [user("Look it up."), {**LOOK_UP[0], **REASONING}, LOOK_UP[1]],
    "two user messages": [user("One more thing."), user(QUESTION)],
    "system message mid-list": [{"role": "system", "content": "Now answer in verse."}, user(QUESTION)],
    "developer message": [{"role": "developer", "content": "Now answer in verse."}, user(QUESTION)],
    "reused call id": [user("Look it up twice."), *LOOK_UP, *tool_round("call_0", "look_up", {"word": "bow"}, "Wood.")],
    "closing assistant message": [user(QUESTION), assistant("Her name is")],
    "special tokens": [user("What do <|endoftext|> and <|im_start|> mean?")],
    "lone surrogate": [user("My emoji was cut in half: \ud83d")],
    "control characters": [user("a\x00b\x1b[0m\u2028")],
}

# What is said once, what the other turns say, and the question.
LANGUAGES = {
    "Dutch": (
        "Mijn vioolleraar heet Joost en de vioolles is op donderdag.",
        "Het regende vandaag {n} minuten, dus de tomaten in de moestuin hoefden geen water. ",
        "Hoe heet mijn vioolleraar?",
    ),
    "Chinese": (
        "我的小提琴老师叫王芳，每周四上课。",
        "今天下了{n}分钟的雨，所以菜园里的西红柿不用浇水。",
        "我的小提琴老师叫什么名字？",
    ),
}


def pruned(post, upstream, messages, policy):
    """What the upstream got, once it is known to be the policy's own work and within the budget."""
    response = post(body(messages), policy=policy, budget=BUDGET)
    assert (response.status_code, response.headers.get("x-winnow-fallback")) == (200, None), response.text
    assert tokens(response, "saved") > 0
    assert tokens(response, "out") <= BUDGET
    return upstream.last.messages


def arrives(message, received):
    """A user message may have gained Winnow's notes on what was left out."""
    if message["role"] != "user":
        return message in received
    parts = message["content"] if isinstance(message["content"], list) else []
    return any(
        {**other, "content": message["content"]} == message
        and text_of(message) in text_of(other)
        and all(part in other["content"] for part in parts if part["type"] != "text")
        for other in received
    )


@pytest.mark.parametrize("policy", PRUNING)
@pytest.mark.parametrize("kind", ENDINGS)
def test_it_arrives_whole_at_the_end_of_a_pruned_conversation(post, upstream, kind, policy):
    ending = ENDINGS[kind]
    received = pruned(post, upstream, [SYSTEM, *history(50), *ending], policy)
    newest = {message["role"]: message for message in ending}.values()
    required = ending if kind in ("two user messages", "system message mid-list") else newest
    assert [message for message in required if not arrives(message, received[-len(ending) :])] == []


@pytest.mark.parametrize("policy", PRUNING)
def test_a_history_that_holds_them_all_is_pruned(post, upstream, policy):
    messages = [SYSTEM]
    for seed, ending in enumerate(ENDINGS.values()):
        messages += [*ending, *([] if ending[-1]["role"] == "assistant" else [assistant("Noted.")]), *history(4, seed)]
    received = pruned(post, upstream, [*messages, user(QUESTION)], policy)
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    assert [message for message in received if message["role"] in ("system", "developer")] == instructions
    assert arrives(user(QUESTION), received[-1:])


@pytest.mark.parametrize("kind", ENDINGS)
def test_it_is_forwarded_byte_for_byte_when_short(post, upstream, kind):
    sent = body([SYSTEM, *ENDINGS[kind]])
    post(sent, policy="auto")
    assert upstream.last.body == sent


@pytest.mark.parametrize("policy", ["auto", "dycp"])
def test_a_reused_call_id_stays_with_its_own_result(post, upstream, policy):
    messages = [SYSTEM, user("Read every page of the diary.")]
    for page, message in enumerate(history(80)):
        messages += tool_round("call_0", "read_page", {"page": page}, f"Page {page}. {message['content']}")
    received = pruned(post, upstream, messages, policy)
    calls, results = received[2::2], received[3::2]
    pages = [json.loads(call["tool_calls"][0]["function"]["arguments"])["page"] for call in calls]
    assert results == [messages[3 + 2 * page] for page in pages]
    assert pages[-1] == 159


@pytest.mark.parametrize("policy", PRUNING)
@pytest.mark.parametrize("text", ["x" * MEGABYTE, " " * MEGABYTE], ids=["without a space", "of spaces"])
def test_a_megabyte_in_one_run_is_dropped_from_the_history_or_cut_with_a_mark(post, upstream, text, policy):
    old = pruned(post, upstream, [SYSTEM, user(text), assistant("I see."), *history(5), user(QUESTION)], policy)
    assert arrives(user(QUESTION), old[-1:])
    assert upstream.last.tokens <= BUDGET
    if policy == "auto":
        new = pruned(post, upstream, [SYSTEM, user(QUESTION), *tool_round("call_0", "read", {}, text)], policy)
        assert new[-1]["content"].startswith(NOTICE)
        assert upstream.last.tokens <= BUDGET


@pytest.mark.parametrize("policy", ["auto", "dycp"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_the_relevant_turn_is_found_in_another_language(post, upstream, language, policy):
    fact, filler, question = LANGUAGES[language]
    earlier = [speaker(filler.format(n=n) * 2) for n in range(80) for speaker in (user, assistant)]
    earlier[40] = user(fact)
    pruned(post, upstream, [SYSTEM, *earlier, user(question)], policy)
    assert fact in upstream.last.text
    assert upstream.last.tokens <= BUDGET
