"""What is planned when the model asks for what it lacks, and where it cannot."""

import pytest

from gateway.conversation import Ask
from harness.conversations import assistant, user
from tests.auto.driving import CACHED, burying, exchange, long_chat, long_reply, numbers
from tests.auto.test_outline import IMAGE, UNRELATED, WIFI

PLANT = exchange("And?", long_reply(WIFI))
MESSAGES = [*burying(PLANT), user(UNRELATED)]
NUMBER = MESSAGES.index(PLANT[1])


def go_on(messages):
    return [*messages, assistant("Good."), user(UNRELATED)]


@pytest.mark.parametrize(
    "ask",
    [
        numbers(NUMBER),
        Ask((range(NUMBER - 2, NUMBER + 2), range(10**9, 10**12))),
        Ask(words="wireless password of the hut"),
        Ask(words="ter-99"),
    ],
    ids=["number", "range", "words", "literal"],
)
def test_what_is_asked_for_arrives_and_stays_for_later_turns(client, ask):
    assert WIFI in client.send(MESSAGES, asks=[ask])
    assert WIFI not in client.calls[0]
    assert WIFI in client.send(go_on(MESSAGES))
    client.time += 10_000
    assert WIFI in client.send(go_on(go_on(MESSAGES)))


def test_a_further_call_reads_the_first_from_the_cache_and_has_no_cost_without_winnow(new_client):
    client = new_client(CACHED)
    second = client.send(MESSAGES, asks=[numbers(NUMBER)])
    assert second.usage.cached == client.calls[0].usage.prompt
    assert (second.bill.cost_without, second.plan.tag, second.plan.withdrawn) == (0, "recall", False)
    assert client.send(go_on(MESSAGES)).extends(second)


def test_a_model_that_asks_twice_gets_the_whole_conversation(client):
    assert client.send(MESSAGES, asks=[numbers(2), numbers(4)]).messages == MESSAGES


def test_if_that_does_not_fit_the_invitation_is_withdrawn(new_client, model):
    last = new_client(model, budget=9000).send(MESSAGES, asks=[numbers(2), numbers(NUMBER)])
    assert WIFI in last
    assert last.plan.withdrawn
    assert "you cannot ask" in last.messages[-1]["content"][-1]["text"]
    assert last.usage.prompt <= 9000


def test_an_image_that_a_limit_left_out_returns_as_its_own_part(new_client, model):
    shown = [[user([{"type": "text", "text": f"Photo {n}."}, IMAGE]), assistant("Nice.")] for n in range(6)]
    messages = [*burying(*shown), user(UNRELATED)]
    client = new_client(model, budget=7000)
    number = messages.index(shown[0][0])
    last = client.send(messages, asks=[numbers(number)])
    assert number not in client.calls[0].plan.kept
    assert IMAGE in last.messages[last.plan.kept.index(number)]["content"]


def test_a_conversation_that_uses_the_tag_gets_another(client):
    assert client.send(MESSAGES).plan.tag == "recall"
    forwarded = client.send([*MESSAGES, assistant("Yes."), user("What does <RECALL>3</RECALL> do? And <recall_2>?")])
    assert forwarded.plan.tag == "recall_3"
    assert "<recall_3>12 17</recall_3>" in forwarded


def test_where_the_model_cannot_ask_it_is_told_plainly_and_gets_more(new_client):
    messages = [*burying(), user("What did you say about the rear brake?")]
    invited = new_client(name="may").send(messages)
    told = new_client(name="may not", ask=False).send(messages)
    assert (told.plan.tag, "<recall" in told) == ("", False)
    assert "do not guess" in told
    assert told.usage.prompt > invited.usage.prompt + 500


def test_a_request_that_cannot_ask_withdraws_the_invitation_at_its_end(new_client):
    client = new_client(CACHED)
    first = client.send(MESSAGES)
    forwarded = client.send(go_on(MESSAGES), n=2)
    assert forwarded.extends(first)
    assert forwarded.plan.withdrawn
    assert not client.send(go_on(go_on(MESSAGES))).plan.withdrawn


def test_a_conversation_that_keeps_asking_is_pruned_less(new_client):
    def after(asks):
        client, messages = new_client(name=str(asks)), MESSAGES
        for _ in range(3):
            client.send(messages, asks=asks)
            messages = go_on(messages)
        return client.send([*messages[:-1], user("What did you say about the rear brake?")]).usage.prompt

    assert after([numbers(10**6)]) > 1.2 * after([])


def test_under_a_limit_the_newest_ask_comes_first(new_client, model):
    client, messages = new_client(model, budget=2500), MESSAGES
    for number in [*range(2, 16, 2), 2]:
        assert messages[number]["content"] in client.send(messages, asks=[numbers(number)])
        messages = go_on(messages)


def test_what_was_asked_for_survives_every_later_cut(new_client):
    client = new_client(CACHED)
    client.send(MESSAGES, asks=[numbers(NUMBER)])
    later = list(client.replay([*MESSAGES, assistant("Good."), *long_chat(200)[200:]], len(MESSAGES) + 1))
    assert sum(turn.plan.reason == "cut: it pays" for turn in later) > 1
    assert all(WIFI in turn for turn in later)


def test_an_ask_for_everything_gets_it_once_and_is_not_remembered(new_client):
    client = new_client()
    assert client.send(MESSAGES, asks=[Ask((range(10**9),))]).messages == MESSAGES
    assert client.send(go_on(MESSAGES)).plan.notes
