"""ACM against the paper's Algorithm 1."""

import json
import random
from itertools import pairwise

import pytest

from gateway.apis import CHAT
from gateway.config.files import SHIPPED
from gateway.config.policy import load_policy
from gateway.models.model import Model
from gateway.policies.acm import Window
from gateway.policies.notes import SUMMARY_FRAME
from gateway.pruner import Options
from gateway.search.tokens import count
from harness.conversations import SYSTEM, agent_run, assistant, history, user

NO_CACHE = Model(cache=None)


def algorithm_1(base, turns, window):
    """The turns in EEC, SMC and UNC, a step at a time as the paper lists them."""
    eec, smc, unc = [], [], list(range(len(turns)))

    def unc_tokens():
        return base + sum(turns[turn] for turn in unc)

    while unc and unc_tokens() + window.sm_limit + SUMMARY_FRAME > window.ms_max:
        smc.append(unc.pop(0))
    if len(smc) > window.sm_turns:
        while unc and unc_tokens() > window.threshold * window.ms_max:
            if unc_tokens() - turns[unc[0]] >= window.threshold * window.ms_max:
                smc.append(unc.pop(0))
            else:
                break
        eec, smc = smc[: -window.sm_turns], smc[-window.sm_turns :]
    return eec, smc, unc


def tiers(base, turns, window):
    p, _ = window.adjust(base, turns)
    smc = window.summarised(p)
    return list(range(smc.start)), list(smc), list(range(p, len(turns)))


def planned(pruner, messages, model=NO_CACHE, **settings):
    policy = load_policy("acm", SHIPPED).model_copy(update=settings)
    return pruner.plan(CHAT.parse(json.dumps({"model": "m", "messages": messages}).encode()), Options(policy, model))


def forwarded(pruned):
    return json.loads(CHAT.render(pruned.request, pruned.rewrite, "m", False))["messages"]


def sized(text, tokens):
    """Content that makes a message of exactly `tokens`."""
    return text + " and" * (tokens - 3 - count(text))


# The worked example. MS_max is 2,000, so the threshold is 1,500. Context_B and the question take 400, a turn takes 100,
# and the summary with its framing takes 200 and covers four turns.
EXAMPLE = {"budget": 2000, "summary_tokens": 200 - SUMMARY_FRAME, "summary_tokens_per_turn": (200 - SUMMARY_FRAME) // 4}


def example(turns):
    messages = [{"role": "system", "content": sized("A passage", 377)}]
    for turn in range(turns):
        messages += [user(sized(f"What is in crate_{turn:02}?", 40)), assistant(sized("It holds tea.", 60))]
    return [*messages, user(sized("What else?", 20))]


@pytest.mark.parametrize("turns", [0, 1, 16])
def test_until_the_context_exceeds_the_limit_it_goes_as_it_came(pruner, turns):
    pruned = planned(pruner, example(turns), **EXAMPLE)
    assert (pruned.rewrite, pruned.plan.tokens) == (None, 400 + 100 * turns)


@pytest.mark.parametrize(
    ("turns", "listed", "summarised", "unmodified"),
    [
        (17, 0, 3, 14),  # Line 8: fourteen turns fit beside the summary.
        (18, 0, 4, 14),
        (19, 4, 4, 11),  # Line 10: a fifth turn is too many for it, so UNC gives way down to 1,500 tokens.
        (30, 15, 4, 11),
    ],
)
def test_the_worked_example_has_the_papers_three_tiers(pruner, turns, listed, summarised, unmodified):
    messages = example(turns)
    pruned = planned(pruner, messages, **EXAMPLE)
    digest, m, p = pruned.plan.notes[0].summary, 1 + 2 * listed, 1 + 2 * (listed + summarised)
    assert (digest.listed, digest.summarised) == ((1, m), (m, p))
    assert len(pruned.plan.kept) == 2 + 2 * unmodified
    assert pruned.plan.tokens <= 2000
    assert set(digest.entities.split()) == {f"crate_{turn:02}" for turn in range(listed)}
    assert 0 < count(digest.text) <= EXAMPLE["summary_tokens"]

    system, host, *rest = forwarded(pruned)
    assert [system, *rest] == [messages[0], *messages[p + 1 :]]
    assert host["content"].endswith(messages[p]["content"])
    assert host["content"].index(digest.entities) < host["content"].index(digest.text)


def test_the_window_adjustment_agrees_with_the_listing_on_random_conversations():
    rng, with_entities = random.Random(0), 0
    for _ in range(2000):
        base, turns = (
            rng.randint(1, 900),
            [rng.choice([10, 50, rng.randint(1, 400)]) for _ in range(rng.randint(1, 60))],
        )
        window = Window(1000, rng.randint(1, 200), rng.choice([0.5, 0.75, 1.0]), rng.randint(1, 20))
        if base + sum(turns) > window.ms_max:
            expected = algorithm_1(base, turns, window)
            assert tiers(base, turns, window) == expected
            with_entities += bool(expected[0])
    assert 500 < with_entities < 1800


def test_against_a_prompt_cache_most_requests_extend_the_one_before_and_the_threshold_holds(pruner):
    messages = [SYSTEM, *history(200)]
    plans = [planned(pruner, messages[:end], Model(), budget=12_000) for end in range(280, 400, 2)]
    requests = list(map(forwarded, plans))
    cuts = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(requests))
    assert 0 < cuts <= len(requests) / 6
    for pruned in plans:
        assert pruned.conversation.size(pruned.plan.kept) + pruned.conversation.overhead >= 0.75 * 12_000
        assert pruned.plan.tokens <= 12_000


def test_the_newest_turn_is_not_summarised_when_the_system_prompt_alone_passes_the_threshold(pruner):
    messages = [{"role": "system", "content": sized("Rules", 1600)}, *history(20), user("And now?")]
    plan = planned(pruner, messages, budget=2000).plan
    assert plan.kept == (0, 39, 40, 41)
    assert plan.notes[0].summary.summarised[1] == 39


def test_an_agents_old_rounds_become_an_entity_list_after_its_task(pruner):
    messages = agent_run(40)
    system, task, *rounds = forwarded(planned(pruner, messages, budget=4000))
    assert system == SYSTEM
    assert task["content"][0]["text"] == messages[1]["content"]
    assert ".py" in task["content"][1]["text"]
    assert 10 < len(rounds) < 40
    assert rounds == messages[-len(rounds) :]
