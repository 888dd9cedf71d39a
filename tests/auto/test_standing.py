import json

import pytest

from tests.auto.driving import CACHED, burying, exchange, long_fact, prose, wrapping
from tests.conversations import SYSTEM, agent_run, assistant, history, tool_round, user

UNRELATED = "I went for a long walk today. The weather was lovely."


@pytest.mark.parametrize(
    "instruction",
    [
        "Answer in French from now on.",
        "I am allergic to nuts.",
        "No emojis please",
        "Use metric units",
        "Could you speak German to me?",
        "I'm on warfarin.",
        "Always put the conclusion first and the reasoning after it, because I forward all of these to my boss.",
        "Ich habe eine Erdnussallergie, und das gilt für alle Rezepte, die du mir vorschlägst.",
        "Siempre que me des código, añade comentarios en cada línea, porque estoy aprendiendo y me cuesta seguirlo.",
        "Ik ben veganist",
        "Duz mich bitte.",
        "Réponds en français s'il te plaît.",
        "Soy celíaco.",
        "请用中文回答。",
        "Отвечай по-русски.",
        "Svara på svenska.",
        "Bundan sonra Türkçe cevap ver.",
    ],
)
def test_an_instruction_from_long_ago_stays_in_force(client, instruction):
    assert instruction in client.ask(burying(instruction), UNRELATED)


def test_an_instruction_without_a_known_phrase_outlasts_many_brief_tasks(client):
    tasks = [exchange(f"Name bird number {number}.", prose(1, number)) for number in range(40)]
    assert "Svara på svenska." in client.ask(burying("Svara på svenska.", *tasks), UNRELATED)


@pytest.mark.parametrize(
    ("template", "instruction"),
    [
        ("{prose} {instruction} {prose}", "By the way, answer in French from now on."),
        ("{prose}\n\n{instruction}", "Also, no emojis please."),
        ("{instruction}\n\n{prose}", "Antwoord voortaan in het Nederlands."),
    ],
)
def test_an_instruction_is_taken_out_of_a_long_message(client, template, instruction):
    forwarded = client.ask(burying(template.format(prose=prose(40), instruction=instruction)), "Thanks!")
    assert instruction in forwarded
    assert forwarded.usage.prompt < 1800


def test_the_opening_message_stays(client):
    opening = "We play a game: I name a town, you name the river that runs through it, and the loser buys the drinks."
    reply = f"What fun! Shall I keep the score? {prose(2)}"
    assert opening in client.ask([SYSTEM, *exchange(opening, reply), *burying()[1:]], UNRELATED)


@pytest.mark.parametrize("withdrawal", ["You can go back to English now.", "Doe maar weer Engels."])
def test_a_withdrawal_follows_its_instruction(client, withdrawal):
    text = client.ask(burying("Answer in French from now on.", withdrawal), UNRELATED).text
    assert text.index("Answer in French") < text.index(withdrawal)


@pytest.mark.parametrize("options", [{}, {"budget": 2500}, {"recent_tokens": 1}])
@pytest.mark.parametrize("wrap", [None, wrapping("tags")], ids=["plain", "wrapped"])
def test_an_instruction_survives_every_turn_and_cut(new_client, options, wrap):
    messages = burying("No emojis please", turns=150)
    forwarded = list(new_client(CACHED, **options).replay(messages, 200, wrap))
    assert any(turn.plan.reason.startswith("cut") for turn in forwarded)
    assert all("No emojis please" in turn and "were left out" in turn for turn in forwarded)


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(
    ("said", "question"),
    [
        (["The offsite is on 14 March.", "Oh, they pushed the offsite back a week."], "When is the offsite?"),
        (
            ["The offsite is in Ghent.", "Scratch Ghent, we go to Lille.", "Lille fell through, so Antwerp it is."],
            "Where is the offsite?",
        ),
        (["My locker code is 4471.", "Not 4471, 4417."], "What's my locker code?"),
        (["I drive a Volvo estate.", "Sold the Volvo, got a Kia Niro."], "What car do I drive?"),
        (["De vergadering is dinsdag.", "Dinsdag gaat niet door, het wordt donderdag."], "Wanneer is de vergadering?"),
        (["Das Sofa kostet 900 Euro.", "Ach nein, es sind 1200 und nicht 900."], "Was kostet das Sofa?"),
        (["我的航班是周五上午九点。", "不对，周五的改到周六了。"], "我的航班是什么时候？"),
    ],
)
def test_a_correction_comes_with_its_fact(new_client, model, said, question, adjacent):
    # Enough brief remarks follow that a correction is not kept merely for being one.
    remarks = [message for number in range(40) for message in exchange(f"Bird {number}.", "Yes.")]
    plants = [[message for text in said for message in exchange(text, "Okay.")]] if adjacent else said
    forwarded = new_client(model, recall_tokens=120).ask(burying(*plants, remarks), question)
    assert [text for text in said if text not in forwarded] == []


def test_a_correction_in_the_next_turn_needs_no_word_in_common(client):
    said = exchange(long_fact("The offsite is on 14 March."), "Okay.", long_fact("Actually, make it the 21st."), "Yes.")
    assert "the 21st" in client.ask(burying(said), "When is the offsite?")


EXAMPLES = {
    "terse": exchange("Loved every minute", "positive", "Dull and far too long", "negative", "Het ging wel", "neutral"),
    "json": [
        message
        for name in ("Ana", "Bo", "Cy")
        for message in exchange(f"{name}, 31", json.dumps({"name": name, "my notes?": prose(2, len(name))}))
    ],
    "one shot": exchange("Ana, 31", json.dumps({"name": "Ana", "notes": prose(2)})),
    "labelled": exchange("Produkt: Kanne", prose(3, 1), "Produkt: Tasse", prose(3, 2)),
    "announced": exchange("Here are examples of the tone.\n\nA kettle", prose(3, 1), "A mug", prose(3, 2)),
    "named": [
        user("Weather in Oslo", name="example_user"),
        *tool_round("shot", "weather", {"city": "Oslo"}, "rain"),
        assistant(prose(2), name="example_assistant"),
    ],
}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_leading_examples_stay_as_messages(client, kind):
    forwarded = client.ask([SYSTEM, *EXAMPLES[kind], *burying()[1:]], "Dee, 54")
    assert forwarded.messages[1 : len(EXAMPLES[kind]) + 1] == EXAMPLES[kind]


def test_an_agents_examples_stay(client):
    forwarded = client.send([SYSTEM, *EXAMPLES["json"], *agent_run(60)[1:]])
    assert forwarded.messages[1:7] == EXAMPLES["json"]
    assert len(forwarded.messages) < 30


def test_the_first_examples_stay_when_not_all_fit(new_client):
    examples = [message for n in range(10) for message in exchange(f"Item {n}", json.dumps({"text": prose(4, n)}))]
    forwarded = new_client(budget=3000).send([SYSTEM, *examples, *history(100), user("Item 11")])
    assert forwarded.messages[1:5] == examples[:4]
