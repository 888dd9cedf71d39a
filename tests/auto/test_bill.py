import random
from dataclasses import replace
from itertools import pairwise

import pytest

from gateway.models.model import LOCAL_CACHE, Model, PromptCache, Rate
from gateway.policies.auto.tuning import PAYBACK
from gateway.pruner import Pruner
from gateway.state.memory import NoStore
from harness.conversations import FACT, QUESTION, SYSTEM, agent_run, assistant, history, user
from tests.auto.driving import CACHED, UNCACHED, Client, among_equals, burying, exchange, prose, wrapping

HALF = replace(CACHED, cache=PromptCache(read=0.5))
TIERED = replace(CACHED, rates=(Rate(above=36_000, input=4, read=4),))
WORST = 1.05


def lookups(turns):
    """Nothing but questions between equals, each on another of many subjects."""
    rng, messages = random.Random(0), [SYSTEM]
    subjects = ["rear brake", "tank heater", "tax return", "oak shelf", "ferry tickets", "slow query", "pear tree"]
    for reply in among_equals(turns)[1::2]:
        question = f"What did you say about the {rng.choice(subjects)} on day {rng.randrange(99)}, if you remember it?"
        messages += [user(f"{question} Was that before the {rng.choice(subjects)} or after?"), reply]
    return messages


def long_answers(turns):
    questions = [message["content"] for message in history(turns)[::2]]
    return [SYSTEM, *(m for seed, text in enumerate(questions) for m in exchange(text, prose(10, seed)))]


RUNS = {
    "chat": burying(turns=160),
    "lookups": lookups(200),
    "long": long_answers(90),
    "agent": agent_run(90, lines=100),
}


def is_cut(forwarded):
    return forwarded.plan.reason.startswith("cut")


def after_a_cut(client):
    messages = [*burying(FACT), user("Thanks!")]
    return messages, client.send(messages)


def go_on(messages, text="Thank you."):
    return [*messages, assistant("You are welcome."), user(text)]


@pytest.mark.parametrize("run", ["chat", "long", "agent"])
def test_each_request_extends_the_one_before_between_cuts_that_are_few(new_client, run):
    client = new_client(CACHED)
    forwarded, shares = zip(*((turn, client.share) for turn in client.replay(RUNS[run])), strict=True)
    assert all(now.extends(before) for before, now in pairwise(forwarded) if not is_cut(now))
    assert 0 < sum(map(is_cut, forwarded)) < len(forwarded) / 6
    # An agent's cut is trusted to be repaid by its next requests.
    cuts = [turn for turn, each in enumerate(forwarded) if is_cut(each) and run == "agent"]
    assert all(share <= WORST or any(0 <= turn - cut <= PAYBACK for cut in cuts) for turn, share in enumerate(shares))
    assert shares[-1] < 0.9


@pytest.mark.parametrize(("run", "model"), [("lookups", CACHED), ("lookups", HALF), ("long", HALF)])
def test_wherever_a_conversation_ends_it_has_cost_little_more_than_without_winnow(new_client, run, model):
    client = new_client(model)
    assert max(client.share for _ in client.replay(RUNS[run])) <= WORST


def test_a_question_just_after_the_first_cut_stays_within_the_bound(new_client):
    client, messages = new_client(CACHED), RUNS["long"]
    stop = next(2 * turn + 3 for turn, forwarded in enumerate(client.replay(messages)) if is_cut(forwarded))
    client.send([*messages[:stop], user("List all that you said about the rear brake and the tank heater earlier.")])
    assert client.share <= WORST


def test_a_summary_just_after_the_first_cut_and_its_follow_up_stay_within_the_bound(new_client):
    client, messages = new_client(CACHED), RUNS["long"]
    stop = next(2 * turn + 3 for turn, forwarded in enumerate(client.replay(messages)) if is_cut(forwarded))
    later = exchange("Summarise all we discussed", "Done.", "Thanks", "Welcome.", "why?")
    assert max(client.share for _ in client.replay([*messages[:stop], *later], stop)) <= WORST


def test_a_client_that_wraps_only_its_newest_message_still_hits_the_cache(new_client):
    client = new_client(CACHED)
    forwarded = list(client.replay(long_answers(50), wrap=wrapping("tags")))
    assert any(map(is_cut, forwarded))
    assert all(turn.usage.cached for turn in forwarded[20:] if not is_cut(turn))
    assert client.share < 1


def test_with_no_cache_every_request_is_cut_afresh(new_client):
    assert all(map(is_cut, new_client(UNCACHED).replay(burying(), 100)))


@pytest.mark.parametrize(
    ("fields", "pause", "expired"),
    [({}, 299, False), ({}, 301, True), ({"prompt_cache_retention": "24h"}, 4000, False)],
)
def test_a_held_prefix_is_cut_once_the_cache_has_expired(new_client, fields, pause, expired):
    client = new_client(CACHED)
    client.provider.ttl = 86_400 if fields else 300
    messages = [*burying(FACT), user("What did you say about the rear brake?")]
    first = client.send(messages, **fields)
    client.time += pause
    second = client.send(go_on(messages), **fields)
    assert (second.plan.reason == "cut: cache expired") == (not second.usage.cached) == expired
    assert second.usage.prompt < first.usage.prompt if expired else second.extends(first)


def test_a_requests_own_shorter_ttl_comes_before_the_routes(new_client):
    client = new_client(replace(CACHED, cache=replace(CACHED.cache, ttl=3600)))
    mark = {"cache_control": {"type": "ephemeral", "ttl": "5m"}}
    messages = [*burying(), user("Thanks!")]
    client.send(messages, **mark)
    client.time += 600
    assert client.send(go_on(messages), **mark).plan.reason == "cut: cache expired"


def test_a_cache_that_keeps_missing_is_given_up_and_used_again_once_it_works(new_client):
    client, messages = new_client(CACHED), lookups(200)
    turns, broken = client.replay(messages, 280), []
    for _ in range(16):
        client.provider.forget()
        broken.append(next(turns))
    mended = list(turns)
    assert sum(turn.plan.reason == "cut: cache keeps missing" for turn in broken) >= 10
    assert "cut: cache keeps missing" not in {turn.plan.reason for turn in mended[12:]}


def test_a_changed_system_prompt_is_known_to_miss(new_client):
    client = new_client(CACHED)
    messages, _ = after_a_cut(client)
    changed = [{"role": "system", "content": "It is noon."}, *go_on(messages, QUESTION)[1:]]
    forwarded = client.send(changed)
    assert forwarded.plan.reason == "cut: system prompt or tools changed"
    assert forwarded.messages[0] == changed[0]
    assert FACT in forwarded


def test_a_lost_plan_costs_only_a_cache_miss(new_client, lexicon_folder):
    client = new_client(CACHED)
    messages, _ = after_a_cut(client)
    client.pruner = Pruner(NoStore(), lexicon_folder)
    forwarded = client.send(go_on(messages, QUESTION))
    assert forwarded.plan.reason == "cut: no earlier plan"
    assert FACT in forwarded


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_a_message_that_was_changed_is_never_sent_as_it_was(new_client, change):
    client, messages = new_client(CACHED), [*burying(FACT), user(QUESTION)]
    assert FACT in client.send(messages)
    place, edited = messages.index(user(FACT)), FACT.replace("Marguerite Okonkwo", "Piet Smit")
    messages[place : place + 2] = exchange(edited, "Okay.") if change == "edited" else []
    forwarded = client.send(go_on(messages, QUESTION))
    assert "Okonkwo" not in forwarded
    assert (edited in forwarded) == (change == "edited")


def test_a_retry_is_the_same_request_and_an_edited_question_is_a_branch(new_client):
    client = new_client(CACHED)
    messages, first = after_a_cut(client)
    asked = client.send(go_on(messages, QUESTION))
    assert client.send(go_on(messages, QUESTION)).messages == asked.messages
    branch = client.send(go_on(messages))
    assert branch.extends(first)
    assert FACT in asked
    assert QUESTION not in branch


def test_another_clients_plan_is_not_used(new_client):
    messages, _ = after_a_cut(new_client(CACHED))
    assert new_client(CACHED, "other").send(go_on(messages)).plan.reason == "cut: no earlier plan"


def test_a_client_that_trims_its_history_gets_nothing_back_that_it_trimmed(new_client):
    client, messages = new_client(CACHED), [*burying(FACT, turns=100), user(QUESTION)]
    assert FACT in client.send(messages)
    trimmed = [SYSTEM, *go_on(messages, QUESTION)[messages.index(user(FACT)) + 2 :]]
    assert "Okonkwo" not in client.send(trimmed)


@pytest.mark.parametrize("turns", [30, 38, 46])
def test_a_deleted_opening_leaves_no_trace_in_what_is_forwarded(new_client, turns):
    opening = exchange(f"{prose(6)} Patient MRN-4471920.", f"Patient MRN-4471920 is doing well. {prose(6, 2)}")
    chat = [text for turn in range(turns) for text in (prose(1, turn), prose(5, turn + 100))]
    client, rest = new_client(CACHED), exchange(*chat, "Could you write a haiku on snow?")
    client.send([SYSTEM, *opening, *rest])
    assert "4471920" not in client.send([SYSTEM, *go_on(rest)])


@pytest.mark.parametrize("messages", [RUNS["agent"], agent_run(200, lines=10)], ids=["bulky", "brief"])
def test_a_smaller_budget_gives_an_agent_with_a_warm_cache_a_smaller_bill(new_client, messages):
    shares = []
    for budget in (None, 16_000, 8000):
        client = new_client(CACHED, str(budget), budget=budget)
        list(client.replay(messages))
        shares.append(client.share)
    assert shares[0] - 0.15 > shares[1] > shares[2]


def test_a_smaller_budget_overrides_a_held_plan(new_client):
    client, messages = new_client(CACHED), [*burying(), user("What did you say about the rear brake?")]
    assert client.send(messages).usage.prompt > 1000
    client.budget = 1000
    assert client.send(go_on(messages)).usage.prompt <= 1000


@pytest.mark.parametrize(
    ("run", "model", "pause"), [("long", UNCACHED, 0), ("long", CACHED, 400), ("long", HALF, 0), ("agent", CACHED, 0)]
)
def test_both_costs_agree_with_the_providers_meters(new_client, run, model, pause):
    client, bills = new_client(model), []
    for turn, forwarded in enumerate(client.replay(RUNS[run])):
        bills.append(forwarded.bill)
        client.time += pause * (turn % 5 == 0)
    assert sum(bill.cost for bill in bills) * 1e6 == pytest.approx(client.provider.bill)
    assert sum(bill.cost_without for bill in bills) * 1e6 == pytest.approx(client.direct.bill, rel=0.03)


def test_a_loss_shows_as_a_loss(shared_pruner):
    client = Client(shared_pruner, CACHED, scope=b"loss")
    bill = next(forwarded.bill for forwarded in client.replay(RUNS["agent"]) if is_cut(forwarded))
    assert bill.cost > bill.cost_without


def test_the_prefix_is_long_enough_to_be_cached_though_passages_lengthen_only_the_last_message(new_client):
    def wrap(text, number):
        return f"<context>\n{number} {prose(150)}\n</context>\n\nThanks!"

    *_, earlier, last = new_client(CACHED).replay(burying(turns=80), 140, wrap)
    assert len(last.messages) < 100
    assert earlier.usage.cached or last.usage.cached


def test_a_later_cut_leaves_the_earlier_outline_in_the_cache(new_client):
    forwarded = list(new_client(CACHED).replay(RUNS["chat"]))
    first, *later = [place for place, turn in enumerate(forwarded) if is_cut(turn)]
    outline = forwarded[first].messages[:2]
    assert any(forwarded[place].messages[:2] == outline and forwarded[place].usage.cached for place in later)


def test_conversations_with_one_message_so_far_get_their_own_plans(new_client):
    client = new_client(CACHED)
    ours, theirs = ([SYSTEM, user(prose(30, seed))] for seed in (1, 2))
    client.send(ours)
    client.time += 200
    client.send(theirs)
    client.time += 200
    # Only the other conversation's request is recent enough to be in the cache.
    assert client.send(go_on(ours)).bill.cost_without * 1e6 > 2000
    assert client.send(go_on(theirs)).bill.cost_without * 1e6 < 400


class Shelf(NoStore):
    def __init__(self):
        self.items = {}

    def put(self, items, ttl=None):
        self.items |= {key: value for key, value in items.items() if key.startswith("plan")}

    def delete(self, keys):
        for key in keys:
            self.items.pop(key, None)


def test_stored_plans_hold_no_text_and_take_space_in_step_with_the_conversation(lexicon_folder):
    shelf = Shelf()
    client = Client(Pruner(shelf, lexicon_folder), CACHED)
    sizes = [sum(map(len, shelf.items.values())) for _ in client.replay(burying(FACT, turns=120))]
    assert sizes[-1] < 3 * sizes[len(sizes) // 2]
    assert len(shelf.items) <= 5
    assert not any(word in record for record in shelf.items.values() for word in (b"violin", b"Note", b"brake"))


def test_a_cut_that_takes_the_prompt_under_a_price_tier_comes_sooner(new_client):
    def first_cut(model, name):
        return next(turn for turn, each in enumerate(new_client(model, name).replay(RUNS["agent"])) if is_cut(each))

    assert first_cut(TIERED, "tiered") < first_cut(CACHED, "plain")


def test_a_local_server_with_a_warm_cache_reads_no_more_than_without_winnow(new_client):
    client = new_client(Model(1_000_000, cache=LOCAL_CACHE))
    assert max(client.share for _ in client.replay(RUNS["chat"])) <= 1


@pytest.mark.parametrize("depth", [0, 4])
def test_a_client_that_moves_a_note_along_its_history_still_gets_a_held_prefix(new_client, depth):
    client, messages = new_client(CACHED), RUNS["chat"]
    for stop in range(2, len(messages), 2):
        place = max(1, stop - depth)
        client.send([*messages[:place], user("[Stay in character.]"), *messages[place:stop]])
    assert client.share < 0.8
