"""Chats: what the outline keeps, and what a question recalls."""

import json
import re

import pytest

from gateway.conversation import Ask
from gateway.policies import notes
from gateway.search.tokens import count
from harness.conversations import FACT, QUESTION, SYSTEM, assistant, chat, history, tool_round, user
from harness.upstreams import text_of
from tests.auto.driving import WRAPPERS, among_equals, burying, exchange, long_chat, long_reply, prose, wrapping

WIFI = "The wifi password at the cabin is otter-9921."
FLATS = "I shortlisted three flats: Kanaalweg at 1450, Zonneplein at 1620 and Molenhof at 1380."
CHEAPEST = "Which of the flats I shortlisted is cheapest?"
UNRELATED = "I went for a long walk today, and the weather was lovely from the morning until the evening. " * 2
STEPS = [
    "Warm olive oil in a wide pan, and soften a diced onion with a red pepper.",
    "Add garlic, cumin and smoked paprika, and stir until fragrant.",
    "Pour in two tins of tomatoes, crush them, season, and simmer until thick.",
    "Make wells, crack in six eggs, cover, and cook for seven minutes.",
]
RECIPE = "Certainly.\n" + "\n".join(f"{number}. {step}" for number, step in enumerate(STEPS * 8, 1))
CLAUSES = [f"{n}. The tenant shall report defect {n} to the landlord within {n + 3} days." for n in range(80)]
TENANCY = "\n\n".join([*CLAUSES[:50], "Pets are allowed for a surcharge of 35 euros.", *CLAUSES[50:]])
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
FILE = {"type": "file", "file": {"filename": "q3-forecast.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}}


def between_equals(*plants):
    return burying(*plants, turns=300, filler=among_equals)


def test_a_short_history_is_left_alone(client):
    messages = chat(60)
    assert client.send(messages).messages == messages


def test_a_long_system_prompt_does_not_count_as_history(client):
    messages = [{"role": "system", "content": prose(300)}, *chat(60)[1:]]
    assert client.send(messages).messages == messages


def test_a_request_is_left_alone_when_a_cut_would_save_little_of_the_whole(client):
    messages = [{"role": "system", "content": prose(1500)}, *long_chat(25), user("Go on.")]
    forwarded = client.send(messages)
    assert (forwarded.messages, forwarded.plan.reason) == (messages, "a cut would save little")


def test_a_short_history_that_does_not_fit_is_cut_no_more_than_it_must_be(new_client, model):
    forwarded = new_client(model, budget=4000).send(chat(60))
    assert 3000 < forwarded.usage.prompt <= 4000
    assert FACT in forwarded


def test_the_outline_has_the_users_words_and_short_replies_whole_and_a_label_for_each_long_reply(client):
    messages = [*burying(exchange("Svara på svenska.", "Det ska jag göra.")), user(UNRELATED)]
    forwarded = client.send(messages)
    assert all(message["content"] in forwarded for message in messages if message["role"] == "user")
    assert "#32 assistant: Det ska jag göra.\n" in forwarded
    assert re.search(r"\n#2 assistant: \w.{20,45}… \[\+\d+ tokens\]\n#3 user: ", forwarded.text)
    assert forwarded.usage.prompt < 0.4 * client.direct.charge(messages).prompt


@pytest.mark.parametrize("form", ["<system-reminder>The open file is main.py.</system-reminder>\n{}", "<q>{}</q>"])
def test_a_tag_around_each_user_message_changes_nothing(client, form):
    messages = [*burying(FACT), user(UNRELATED)]
    tagged = [user(form.format(each["content"])) if each["role"] == "user" else each for each in messages]
    forwarded = client.send(tagged)
    assert FACT in forwarded
    assert len(forwarded.messages) < len(messages) / 4


def test_files_in_user_messages_stay_whole(client):
    files = [f"src/part_{n}.py\n```\n{prose(30, n)}\n```" for n in range(6)]
    forwarded = client.ask([SYSTEM, *exchange("\n\n".join(files), "Ok."), *long_chat(60)], "Tidy up.")
    assert all(file in forwarded for file in files)


@pytest.mark.parametrize("part", [IMAGE, FILE])
def test_an_attachment_stays_as_its_own_part(client, part):
    shown = [user([{"type": "text", "text": "What is this?"}, part]), assistant("A receipt from a hardware shop.")]
    contents = [message["content"] for message in client.ask(burying(shown), UNRELATED).messages]
    assert any(isinstance(content, list) and part in content for content in contents)


def test_a_short_result_in_an_old_turn_stays_as_a_tool_result(client):
    booking = tool_round("b", "book_flight", {"to": "Tromsø"}, json.dumps({"confirmation_code": "QX7-P2M"}))
    forwarded = client.ask(burying([user("Book it."), *booking, assistant("Booked.")]), UNRELATED)
    assert booking[1] in forwarded.messages


def test_a_draft_and_its_amendments_stay_through_a_thread_of_brief_follow_ups(new_client):
    replies = [f"Version {n}. {prose(3, 500 + n)}" for n in range(7)]
    thread = [text for reply in replies for text in ("make it better", reply)]
    forwarded = new_client().send([*burying(), *exchange(*thread, "Give me the final version.")])
    assert all(reply in forwarded for reply in replies)


def test_the_newest_revision_stays_after_the_talk_has_moved_on(client):
    sentences = [f"Dear Ottoline, the harpsichord's string number {n} will be replaced on Monday." for n in range(9)]
    drafts = [" ".join([*sentences[:-1], f"Yours, in version {n}."]) for n in range(3)]
    forwarded = client.send([*burying(*(exchange("Again.", draft) for draft in drafts)), user(UNRELATED)])
    assert [draft in forwarded for draft in drafts] == [False, False, True]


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


def test_a_long_answer_stays_abridged_when_the_question_is_about_something_else(new_client):
    asked = "How often should the aquarium's water filter be rinsed?"
    assert RECIPE not in new_client().ask(burying(exchange("How do I make shakshuka?", RECIPE)), asked)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("turns", [["What is the cabin's wifi password?"], ["The cabin wifi?", "Here.", "why?"]])
def test_what_a_client_wraps_around_the_question_does_not_steer_the_recall(new_client, model, wrapper, turns):
    client = new_client(model, recall_tokens=400 if len(turns) == 1 else 2000)
    assert WIFI in client.ask(burying(exchange("And?", long_reply(WIFI))), *turns, wrap=wrapping(wrapper))


def test_a_summary_of_one_subject_gets_the_long_answers_on_it(client):
    answers = [f"Shakshuka, part {part}. {RECIPE.replace('.', f' ({part}).')}" for part in range(8)]
    plants = [exchange("More on shakshuka", answer) for answer in answers]
    assert all(answer in client.ask(burying(*plants), "Summarise your advice on shakshuka") for answer in answers)


@pytest.mark.parametrize(
    "text",
    [
        "Summarise all we discussed",
        "Give me a recap",
        "Vat ons gesprek samen",
        "Résume notre conversation",
        "总结我们的对话",
    ],
)
def test_a_request_to_summarise_the_conversation_gets_every_word(client, text):
    earlier = [*burying(), user("Thanks!")]
    assert len(client.send(earlier).messages) < len(earlier)
    forwarded = client.send([*earlier, assistant("You are welcome."), user(text)])
    assert all(message["content"] in forwarded for message in earlier)


@pytest.mark.parametrize("budget", [2000, 8000])
def test_such_a_request_spans_the_conversation_when_the_whole_does_not_fit(new_client, model, budget):
    forwarded = new_client(model, budget=budget).send([*between_equals(), user("Summarise all we discussed")])
    assert 0.8 * budget < forwarded.usage.prompt <= budget
    for tenth in range(0, 600, 60):
        assert any(f"(Note 0.{turn}.)" in forwarded for turn in range(tenth, tenth + 60))


@pytest.mark.parametrize(
    ("fact", "text"),
    [
        (WIFI, "cabin wifi"),
        (WIFI, "otter-9921"),
        (WIFI, "I'm at the cabin now. It is freezing and the drive took six hours. What was the wifi password?"),
        (WIFI, "Guests arrive at the cabin tomorrow. Put the wifi password in a text for them."),
        ("Mijn tandarts heet Verhoeven.", "Ik heb kiespijn. Stuur een mailtje naar mijn tandarts."),
        ("Meine Schwester Annika hat am 4. Mai Geburtstag.", "Wann hat meine Schwester Geburtstag?"),
        ("Mi perro se llama Canelo y pesa 14 kilos.", "¿Cuánto pesa mi perro?"),
        ("我的护照号码是E12345678，明年三月到期。", "护照号码"),
    ],
)
def test_between_equals_a_fact_comes_back_however_it_is_asked_for(client, fact, text):
    forwarded = client.ask(between_equals(fact), text)
    assert fact in forwarded
    assert re.search(r"\n#\d+–#\d+ left out\n", forwarded.text)


def test_a_question_comes_back_with_its_answer(new_client, model):
    answer = "Ottoline Verbeek, on the second floor."
    earlier = between_equals(exchange("Who could tune my harpsichord?", answer))
    forwarded = new_client(model, recall_tokens=100).ask(earlier, "Who tunes the harpsichord?")
    assert f" user: Who could tune my harpsichord?\n#152 assistant: {answer}" in forwarded


@pytest.mark.parametrize(
    "follow_up", ["why?", "and the second one?", "Perfect, do it", "en de tweede?", "那第二个呢？"]
)
def test_a_follow_up_recalls_what_the_previous_turn_needed(new_client, model, follow_up):
    assert FLATS in new_client(model, budget=1500).ask(between_equals(FLATS), CHEAPEST, "The third.", follow_up)


@pytest.mark.parametrize(
    "instruction", ["Answer in French from now on.", "I am allergic to nuts.", "今后请用中文回答。"]
)
def test_between_equals_the_opening_and_standing_instructions_stay(client, instruction):
    messages = between_equals(instruction)
    forwarded = client.ask(messages, UNRELATED)
    assert instruction in forwarded
    assert messages[1]["content"] in forwarded


@pytest.mark.parametrize("budget", [3000, 5000])
def test_a_paste_too_large_for_the_limit_gives_the_passages_for_each_question(new_client, model, budget):
    keeper, ship = "The lighthouse keeper Osgood Finch retired in 1931.", "Het schip Zeemeeuw zonk bij Texel in 1894."
    pasted = "\n\n".join([prose(100, 1), keeper, prose(100, 2), ship, prose(100, 3)])
    client, earlier = new_client(model, budget=budget), burying(pasted)
    first = client.ask(earlier, "When did Osgood Finch retire?")
    second = client.ask(earlier, "When did Osgood Finch retire?", "In 1931.", "Waar zonk het schip Zeemeeuw?")
    assert keeper in first
    assert ship in second
    assert "[…]" in first


def test_under_a_limit_the_ranking_decides_which_paste_stays(new_client, model):
    pastes = [TENANCY, *(prose(25, seed) for seed in range(4))]
    assert TENANCY in new_client(model, budget=7000).ask(burying(*pastes), "May a tenant keep pets?")


@pytest.mark.parametrize("text", ["Translate this into German: the wifi is down", "Extrais les noms de ceci : Ana, Bo"])
def test_the_users_own_text_stands_alone_after_any_note(new_client, text):
    last = text_of(new_client().ask(between_equals(WIFI), text).messages[-1])
    assert last.endswith(f"</earlier_messages>\n\n{text}")
    assert notes.without_notes(last) == text


@pytest.mark.parametrize("budget", [400, 1000, 3000])
def test_the_framing_is_counted(new_client, model, budget):
    forwarded = new_client(model, budget=budget).send([*between_equals(FACT), user(QUESTION)])
    assert FACT in forwarded
    assert forwarded.usage.prompt <= forwarded.plan.tokens <= budget


def test_each_fixed_text_fits_the_tokens_that_are_counted_for_it(new_client):
    client = new_client(budget=3000)
    client.send([*between_equals(FACT), user(QUESTION)], asks=[Ask(words="pear"), Ask(words="oak")])
    for call in client.calls:
        spelled = re.findall(r"<earlier_messages>.*?</earlier_messages>", call.text, re.DOTALL)
        assert len(spelled) == len(call.plan.notes)
        assert sum(count(f"{note}\n\n") for note in spelled) <= sum(note.tokens for note in call.plan.notes)


def test_pinned_messages_always_arrive_in_their_own_place(new_client, model):
    pinned = assistant(f"CONTRACT-7 {prose(3)}")
    messages = [SYSTEM, *history(100), user("Go on."), pinned, *history(110, seed=1)]
    client = new_client(model, budget=2500, pin={"first": 3, "patterns": [r"CONTRACT-\d"]})
    for forwarded in client.replay(messages, len(messages) - 40):
        assert pinned in forwarded.messages
        for kept, sent in zip(forwarded.messages[:4], messages, strict=False):
            assert sent["content"] in text_of(kept)


def test_the_newest_code_stays_though_it_is_long_and_a_table_came_after_it(client):
    script = (
        "```python\n" + "\n".join(f"rename_photo(number={number}, dry_run=False)" for number in range(200)) + "\n```"
    )
    table = "| flat | rent |\n|---|---|\n" + "\n".join(f"| Kanaalweg {number} | 1450 |" for number in range(20))
    forwarded = client.send([*burying(exchange("Script?", script), exchange("Table?", table)), user(UNRELATED)])
    assert script in forwarded
    assert table in forwarded


def test_under_a_limit_recall_comes_before_all_but_the_newest_turns(new_client, model):
    forwarded = new_client(model, budget=1500).send([*between_equals(), user("What did I say about the rear brake?")])
    [recalled] = [note.tokens for note in forwarded.plan.notes if note.kind == "recall"]
    assert recalled > 900


@pytest.mark.parametrize(
    "follow_up",
    [
        "I only have duck eggs and no lid for the pan. Does the timing change?",
        "My guest cannot eat garlic or onion, so what should I substitute tonight?",
    ],
)
def test_a_follow_up_gets_its_old_reply_with_a_warm_cache_as_with_none(client, follow_up):
    earlier = burying(exchange("How do I make shakshuka?", RECIPE))
    assert RECIPE in client.ask(earlier, follow_up)
