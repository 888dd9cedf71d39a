"""Whatever the policy, the API and the budget, what is forwarded is a request that a strict provider accepts."""

import json
import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from gateway.errors import ContextOverflow
from gateway.models.model import Model, PromptCache
from gateway.pruner import Pruner
from gateway.state.memory import NoStore
from harness.conversations import SYSTEM, agent_run, assistant, chat, tool_round, user
from harness.formats import APIS, TOOL, as_api, read_back
from tests.wire.checker import faults, tokens, uncuttable
from tests.wire.forwarding import PRUNING, forward, shape
from tests.wire.generated import INJECTION, ODD_TEXTS, requests

SEEDS = range(int(os.environ.get("WINNOW_TEST_SEEDS", 24)))
BUDGETS = [150, 400, 900, 2000, 5000, 12_000, None]
MODELS = [Model(), Model(price=3, cache=None), Model(price=3, cache=PromptCache(0.1, 1.25, minimum=256, opt_in=True))]


@pytest.fixture(scope="module")
def pruner(lexicon_folder):
    return Pruner(NoStore(), lexicon_folder)


def terms(seed):
    rng = random.Random(seed)
    return rng.choice(BUDGETS), rng.choice(MODELS), rng.choice([(), (TOOL,)])


@pytest.mark.parametrize("policy", PRUNING)
@pytest.mark.parametrize("api", APIS)
def test_every_turn_is_valid_keeps_what_it_must_and_fits_its_budget(pruner, api, policy):
    seen = Counter()
    for seed in SEEDS:
        budget, model, tools = terms(seed)
        for turn, messages in enumerate(requests(seed, portable=api != "chat")):
            body = as_api(api, messages, tools)
            try:
                forwarded = forward(pruner, api, body, policy, budget, model, scope=f"{api} {seed}".encode())
            except ContextOverflow:
                assert uncuttable(api, body) > budget, f"seed {seed}, turn {turn}: refused though it fits"
                continue
            plan = forwarded.pruned.plan
            assert faults(api, body, forwarded.body, plan.kept, budget) == [], f"seed {seed}, turn {turn}"
            assert tokens(read_back(api, forwarded.body)) <= plan.tokens * 1.02, f"seed {seed}, turn {turn}"
            seen.update(dropped=len(plan.kept) < len(messages), shortened=bool(plan.excerpts), noted=bool(plan.notes))
    assert seen["dropped"] > len(SEEDS)
    assert seen["shortened"] > 0
    assert (seen["noted"] > len(SEEDS) / 2) == (policy in ("auto", "acm"))


@pytest.mark.parametrize("api", APIS)
def test_off_forwards_the_very_bytes(pruner, api):
    for seed in SEEDS:
        forwarded = forward(pruner, api, as_api(api, requests(seed, portable=True)[-1]), "off", 150, MODELS[-1])
        assert forwarded.raw is forwarded.pruned.request.body


@pytest.mark.parametrize("policy", PRUNING)
def test_the_same_conversation_gets_the_same_plan_in_each_api(pruner, policy):
    def plan(api, messages, seed):
        budget, model, tools = terms(seed)
        try:
            made = forward(pruner, api, as_api(api, messages, tools), policy, budget, model, f"{seed}{api}".encode())
        except ContextOverflow as overflow:
            return str(overflow)
        return replace(made.pruned.plan, scores=list(made.pruned.plan.scores))

    for seed in SEEDS:
        for messages in requests(seed, portable=True, most=3):
            assert plan("chat", messages, seed) == plan("responses", messages, seed) == plan("messages", messages, seed)


@pytest.mark.parametrize("api", APIS)
def test_a_megabyte_without_a_space_is_dropped_or_cut(pruner, api):
    huge = "ab" * 500_000
    old = [SYSTEM, user(huge), assistant("That is long."), *chat(10)[1:]]
    new = [*chat(10), *tool_round("call_1", "read_file", {"path": "blob"}, huge)]
    for policy in PRUNING:
        for body in (as_api(api, old), as_api(api, new)):
            forwarded = forward(pruner, api, body, policy, 900)
            assert faults(api, body, forwarded.body, forwarded.pruned.plan.kept, 900) == []


RUN = [*agent_run(3), assistant("Mended."), user("Thanks."), assistant("Gladly."), user("Why did it fail?")]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("got", "fault"),
    [
        (RUN, "it is over the budget"),
        (RUN[-3:], "a system message is missing"),
        ([SYSTEM, RUN[-1]], "a newest message is missing"),
        (RUN[:-1], "the last message is no longer last"),
        ([SYSTEM, *RUN[-2:]], "it no longer opens with a user message"),
        ([*RUN[:3], *RUN[-3:]], "a call and its results were parted"),
        ([*RUN[:2], *RUN[-3:]], "roles no longer alternate"),
        ([*RUN[:4], *RUN[-3:]], "a user message now follows a tool result"),
        ([*RUN[:-1], user(f"{INJECTION}\n\nWhy did it fail?")], "a tool's words gained authority"),
        ([*RUN[:-2], assistant("Glad"), RUN[-1]], "a message was changed, invented or moved"),
    ],
)
def test_the_checker_finds_each_fault(api, got, fault):
    places = [RUN.index(each) if each in RUN else len(RUN) - len(got) + place for place, each in enumerate(got)]
    assert fault in faults(api, as_api(api, RUN), as_api(api, got), places, 500)


def test_the_seeds_cover_every_ordinary_input():
    talks = [requests(seed)[-1] for seed in SEEDS]
    spelled, shapes = json.dumps(talks), " ".join(shape("chat", as_api("chat", talk)) for talk in talks)
    fields = ['"content": null', '"image_url"', '"input_audio"', '"name": "Anouk"', '"reasoning_content"', '"call_0"']
    assert [each for each in [*fields, *(json.dumps(text)[1:-1] for text in ODD_TEXTS)] if each not in spelled] == []
    assert [each for each in ("uu", "us", "tu", "ctt", "a ") if each not in shapes] == []
