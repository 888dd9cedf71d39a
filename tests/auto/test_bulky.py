import json

import pytest

from tests.auto.driving import burying, exchange, prose
from tests.conversations import assistant, tool_round, user

STEPS = [
    "Warm olive oil in a wide pan, and soften a diced onion with a red pepper.",
    "Add garlic, cumin and smoked paprika, and stir until fragrant.",
    "Pour in two tins of tomatoes, crush them, season, and simmer until thick.",
    "Make wells, crack in six eggs, cover, and cook for seven minutes.",
]
RECIPE = "Certainly.\n" + "\n".join(f"{number}. {step}" for number, step in enumerate(STEPS * 8, 1))
CODE = "\n".join(
    f"def {name}(ledger):\n    total = sum(entry.amount for entry in ledger)\n    return round(total * {number}, 2)\n"
    for number, name in enumerate(["reconcile_invoices", "apply_refund", "close_quarter", "void_cheque"] * 8)
)
CLAUSES = [f"{n}. The tenant shall report defect {n} to the landlord within {n + 3} days." for n in range(80)]
TENANCY = "\n\n".join([*CLAUSES[:50], "Pets are allowed for a surcharge of 35 euros.", *CLAUSES[50:]])
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
FILE = {"type": "file", "file": {"filename": "q3-forecast.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}}


@pytest.mark.parametrize(
    "text",
    [
        "Give me the shakshuka recipe again",
        "What did you say about shakshuka?",
        "I bought everything. Now turn the shakshuka into a shopping list.",
        "Geef dat recept voor shakshuka nog eens",
        "再给我一遍 shakshuka 的做法",
    ],
)
def test_a_long_answer_comes_back_whole(client, text):
    assert RECIPE in client.ask(burying(exchange("How do I make shakshuka?", RECIPE)), text)


@pytest.mark.parametrize(
    ("pasted", "text"),
    [
        (CODE, "Is there a bug in close_quarter?"),
        (CODE, "Add type hints to those ledger functions"),
        (CODE, "Write unit tests for what I pasted"),
        (CODE, "Wat doet void_cheque precies?"),
        (CODE, "解释一下 apply_refund"),
        (TENANCY, "Are pets allowed?"),
        (TENANCY, "What does clause 61 say?"),
        (TENANCY, "Was steht in dem Vertrag über Haustiere?"),
    ],
    ids=lambda text: text[:30],
)
def test_what_was_pasted_is_there_when_asked_about(client, pasted, text):
    assert pasted in client.ask(burying(pasted), text)


def test_a_paste_stays_while_it_is_being_worked_on(new_client):
    last = "Take the simplest way you can think of, keeping every signature"
    assert CODE in new_client().ask(burying(CODE), "Is close_quarter right?", "No.", "Fix it", "How?", last)
    turns = [text for seed in range(4) for text in (f"Consider point {seed} as well.", prose(5, seed))]
    assert CODE in new_client().ask(burying(), CODE, "Seen.", *turns, last)


def test_bulky_things_stay_out_when_the_question_is_about_something_else(client):
    plants = CODE, TENANCY, exchange("How do I make shakshuka?", RECIPE), [user([IMAGE]), assistant("A receipt.")]
    forwarded = client.ask(burying(*plants), "How often should the aquarium's water filter be rinsed?")
    assert not any(text in forwarded for text in (CODE, TENANCY, RECIPE))
    assert "iVBOR" not in json.dumps(forwarded.messages)


@pytest.mark.parametrize("budget", [None, 3000])
def test_a_paste_too_large_to_send_gives_the_passages_for_each_question(new_client, model, budget):
    keeper, ship = "The lighthouse keeper Osgood Finch retired in 1931.", "Het schip Zeemeeuw zonk bij Texel in 1894."
    pasted = "\n\n".join([prose(250, 1), keeper, prose(250, 2), ship, prose(250, 3)])
    client, earlier = new_client(model, budget=budget), burying(pasted)
    first = client.ask(earlier, "When did Osgood Finch retire?")
    second = client.ask(earlier, "When did Osgood Finch retire?", "In 1931.", "Waar zonk het schip Zeemeeuw?")
    assert keeper in first
    assert ship in second
    assert "[…]" in first
    assert second.usage.prompt < (budget or 15_000)


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (IMAGE, "What colour was the car in the photo?"),
        (IMAGE, "What was the total on that receipt?"),
        (IMAGE, "Check what I showed you before"),
        (IMAGE, "Was steht auf dem Foto?"),
        (IMAGE, "那张图里的总价是多少？"),
        (FILE, "What's on page 3?"),
        (FILE, "What did the forecast say on hiring?"),
        (FILE, "Wat staat er in de pdf?"),
    ],
)
def test_an_attachment_returns_as_its_original_part(client, part, text):
    shown = [user([{"type": "text", "text": "What is this?"}, part]), assistant("A receipt from a hardware shop.")]
    contents = [message["content"] for message in client.ask(burying(shown), text).messages]
    assert any(isinstance(content, list) and part in content for content in contents)


def booking(rows):
    seats = [{"seat": f"{row}C", "free": row % 3 == 0} for row in range(rows)]
    result = json.dumps({"seats": seats, "confirmation_code": "QX7-P2M", "airline": "Norrflyg"})
    return [user("Book it."), *tool_round("b", "book_flight", {"to": "Tromsø"}, result), assistant("Booked.")]


@pytest.mark.parametrize("rows", [0, 40, 2000])
@pytest.mark.parametrize(
    "text", ["What was the confirmation code of the flight?", "Wat was de confirmation code van mijn vlucht?"]
)
def test_a_value_in_an_old_tool_result_comes_back_as_a_tool_result(client, rows, text):
    forwarded = client.ask(burying(booking(rows)), text)
    assert any(message["role"] == "tool" and "QX7-P2M" in message["content"] for message in forwarded.messages)


@pytest.mark.parametrize(
    "text",
    [
        "Summarise all we discussed",
        "Give me a recap",
        "tl;dr",
        "What have we talked about so far?",
        "List every question I asked you.",
        "Translate our whole conversation into German",
        "Vat ons gesprek samen",
        "Waar hebben we het allemaal over gehad?",
        "Worüber haben wir bisher gesprochen?",
        "Résume notre conversation",
        "¿De qué hemos hablado?",
        "总结一下我们的对话",
        "これまでの会話をまとめて",
        f"Write a detailed summary of the conversation so far.\n\n{prose(20)}\n\nWhat is left to do? Say that too.",
    ],
    ids=lambda text: text[:40],
)
def test_a_question_about_the_whole_conversation_gets_all_of_it(client, text):
    earlier = [*burying(), user("Thanks!")]
    assert len(client.send(earlier).messages) < len(earlier)
    messages = [*earlier, assistant("You are welcome."), user(text)]
    assert client.send(messages).messages == messages


@pytest.mark.parametrize(
    "text",
    [
        "Summarise the plot of Hamlet",
        "Summarise that",
        "What did we decide about the sofa?",
        "How many minutes should I boil an egg, as we discussed?",
        "Is everything ok with my order so far?",
        "Summarize the conversation between Romeo and Juliet",
        "Thanks for everything",
        "Alles klar",
    ],
)
def test_a_question_that_only_looks_like_one_does_not(new_client, text):
    assert new_client().ask(burying(), text).usage.prompt < 10_000


def test_a_summary_of_one_subject_gets_the_long_answers_on_it(client):
    answers = [f"Shakshuka, part {part}. {RECIPE}" for part in range(4)]
    forwarded = client.ask(
        burying(*(exchange("More on shakshuka", answer) for answer in answers)),
        "Summarise what we discussed about shakshuka",
    )
    assert all(answer in forwarded for answer in answers)


@pytest.mark.parametrize("budget", [2000, 8000])
def test_the_widest_cover_spans_the_conversation_when_the_whole_does_not_fit(new_client, model, budget):
    forwarded = new_client(model, budget=budget).send([*burying(), user("Summarise all we discussed")])
    assert 0.85 * budget < forwarded.usage.prompt <= budget
    for tenth in range(0, 200, 20):
        assert any(f"(Note 0.{turn}.)" in forwarded for turn in range(tenth, tenth + 20))
