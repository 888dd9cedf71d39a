"""The two sides of the bill under each provider's own terms, against caches that keep their own accounts."""

import json
from dataclasses import dataclass, replace
from itertools import count

import pytest

from gateway.apis import CHAT, MESSAGES
from gateway.config.policy import Policy
from gateway.config.routes import Target
from gateway.engine import Options
from gateway.models.known import Served, known_model
from gateway.models.model import Bill, Usage
from gateway.state.ledger import Ledger
from harness.conversations import assistant, history, user
from harness.standins.anthropic import Claude, marks_of
from harness.standins.breakpoints import MARK, BreakpointCache
from harness.upstreams import Received

MINUTE = 60
HOUR = 3600
INSTRUCTIONS = {"role": "system", "content": " ".join(f"Rule {number}: be brief." for number in range(300))}
scopes = count()


def model_of(name, served=None, **route):
    return known_model(Target(name=name, model=name, **route), served)


def size(messages):
    return Received("", "", {}, json.dumps({"messages": messages}).encode()).tokens


def long_replies(seed):
    """Forty turns of about 700 tokens."""
    turns = history(400, seed)
    messages = []
    for start in range(0, len(turns), 20):
        replies = turns[start + 1 : start + 20 : 2]
        messages += [turns[start], assistant("\n\n".join(reply["content"] for reply in replies))]
    return messages


class PrefixCache:
    """Keeps every prefix of whole messages for `ttl`, and other conversations keep the system prompt warm."""

    def __init__(self, ttl):
        self.ttl = ttl
        self.used = {}

    def usage(self, body, time):
        messages = body["messages"]
        prefix = None
        found = 1
        for length, message in enumerate(messages, 1):
            prefix = hash((prefix, json.dumps(message)))
            if prefix in self.used and time - self.used[prefix] <= self.ttl:
                found = length
            self.used[prefix] = time
        return Usage(size(messages), size(messages[:found]), None, {})


class Breakpoints:
    def __init__(self):
        self.cache = BreakpointCache()

    def usage(self, body, time):
        tokens = size(body["messages"])
        details = self.cache.usage(body, body["messages"], tokens)
        return Usage(tokens, details["cached_tokens"], details["cache_write_tokens"], {})


@dataclass
class Turn:
    body: dict
    ledger: Ledger
    usage: Usage
    bill: Bill
    direct: Usage


class Chat:
    """A long conversation, sent both through Winnow and straight to a second cache like the first."""

    def __init__(self, pruner, name, new_cache, scope=None, **route):
        self.pruner = pruner
        self.name = name
        self.options = Options(Policy(), model_of(name, **route), scope=scope or b"%d" % next(scopes), time=1e9)
        self.provider = new_cache()
        self.direct = new_cache()
        self.messages = [INSTRUCTIONS, *long_replies(next(scopes))]

    def turn(self, pause=1, passages="", **fields):
        """`passages` are in the newest message only, as a client that retrieves documents sends them."""
        self.options = replace(self.options, time=self.options.time + pause)
        body = {"model": self.name, "messages": [*self.messages, user(f"{passages}Thank you.")], **fields}
        self.messages += [user("Thank you."), assistant(f"You are welcome, for the {len(self.messages)}th time.")]
        request = CHAT.parse(json.dumps(body).encode())
        pruned = self.pruner.plan(request, self.options)
        sent = json.loads(CHAT.render(request, pruned.rewrite, self.name, False))
        usage = self.provider.usage(sent, self.options.time)
        bill = self.pruner.settle(pruned, usage)
        return Turn(sent, pruned.ledger, usage, bill, self.direct.usage(body, self.options.time))


def dollars(usage, price, write=1.0):
    """At a read of a tenth, with `price` per million."""
    return (usage.cached * 0.1 + (usage.prompt - usage.cached) * write) * price / 1e6


def claude_usage(claude, body):
    return MESSAGES.usage(json.dumps({"usage": claude.usage(body)}).encode())


def settled(pruner, model, usage, wire=CHAT, **fields):
    """The bill for a short request, which goes as it came."""
    request = wire.parse(json.dumps({"model": "m", "messages": [user("Hello")], "max_tokens": 9, **fields}).encode())
    return pruner.settle(pruner.plan(request, Options(Policy(), model)), usage)


@pytest.mark.parametrize("name", ["gpt-5.4", "gpt-4.1", "gpt-5.6", "gemini-2.5-pro", "unpriced"])
@pytest.mark.parametrize("pause", [6 * MINUTE, 2 * HOUR])
def test_a_pause_that_a_cache_may_outlast_is_not_taken_for_a_miss(pruner, name, pause):
    chat = Chat(pruner, name, lambda: PrefixCache(ttl=3 * HOUR))
    chat.turn()
    assert not chat.turn(pause).ledger.cold


@pytest.mark.parametrize(
    ("name", "route", "pause"),
    [("claude-opus-5", {}, 301), ("gpt-4o", {}, HOUR + 1), ("gpt-5.4", {"cache_ttl": 300}, 301)],
)
def test_past_the_longest_retention_or_the_routes_own_the_cache_has_expired(pruner, name, route, pause):
    chat = Chat(pruner, name, lambda: PrefixCache(ttl=300), **route)
    chat.turn()
    assert chat.turn(pause).ledger.cold == "cache expired"


@pytest.mark.parametrize("ttl", [5 * MINUTE, 30 * MINUTE])
def test_with_six_minute_pauses_the_cost_without_winnow_is_what_the_provider_would_charge(pruner, ttl):
    chat = Chat(pruner, "gpt-5.4", lambda: PrefixCache(ttl))
    turns = [chat.turn(6 * MINUTE) for _ in range(6)]
    assert all(turn.usage.prompt < turn.direct.prompt for turn in turns)
    for turn in turns:
        assert turn.bill.cost == pytest.approx(dollars(turn.usage, 2.5))
        assert 0.95 < turn.bill.cost_without / dollars(turn.direct, 2.5) < 1.005


def test_two_misses_teach_the_retention_to_that_clients_other_conversations(pruner):
    def chat_of(scope):
        chat = Chat(pruner, "gpt-5.4", lambda: PrefixCache(ttl=10 * MINUTE), scope)
        chat.turn()
        return chat

    first = chat_of(b"ann")
    assert [first.turn(minutes * MINUTE).ledger.cold for minutes in (20, 8, 15, 1)] == [""] * 4
    assert chat_of(b"ann").turn(20 * MINUTE).ledger.cold == "cache expired"
    assert not chat_of(b"ann").turn(9 * MINUTE).ledger.cold
    assert not chat_of(b"bob").turn(20 * MINUTE).ledger.cold


def test_a_history_that_the_provider_has_cached_counts_as_cached_though_winnow_has_lost_its_plan(pruner):
    chat = Chat(pruner, "gpt-5.4", lambda: PrefixCache(ttl=HOUR))
    first = chat.turn()
    request = CHAT.parse(json.dumps({"model": "m", "messages": [*chat.messages, user("Thanks.")]}).encode())
    pruned = pruner.plan(request, replace(chat.options, scope=b"afresh"))
    bill = pruner.settle(pruned, Usage(pruned.plan.tokens, pruned.plan.tokens - 100, None, {}))
    assert pruned.ledger.cold == "no earlier plan"
    assert bill.cost_without == pytest.approx(first.direct.prompt * 0.25 / 1e6, rel=0.05)


@pytest.mark.parametrize(
    ("name", "prompt", "tier", "cost"),
    [
        ("gpt-5.5", 272_000, None, 1.36),
        ("gpt-5.5", 300_000, None, 3.00),
        ("gpt-5.5", 100_000, "priority", 1.25),
        ("gpt-5.5", 100_000, "flex", 0.25),
        ("gpt-5.5", 300_000, "flex", 1.50),
        ("gpt-5.5", 300_000, "priority", 7.50),
        ("gpt-5.5", 300_000, "default", 3.00),
        ("claude-haiku-5-5", 150_000, None, 0.075),
        ("dashscope/qwen-flash", 300_000, None, 0.075),
    ],
)
def test_a_long_prompt_and_a_service_tier_have_their_own_prices(pruner, name, prompt, tier, cost):
    bill = settled(pruner, model_of(name), Usage(prompt, 0, 0, {}, service_tier=tier))
    assert (bill.cost, bill.cost_without) == pytest.approx((cost, cost))


def test_a_tier_may_leave_the_price_of_a_cached_token_as_it_is(pruner):
    usage = Usage(100_000, 100_000, 0, {}, service_tier="flex")
    assert settled(pruner, model_of("gemini/gemini-2.5-pro"), usage).cost == pytest.approx(0.0125)


def test_a_cut_that_takes_a_prompt_under_a_price_tier_is_worth_more(pruner):
    chat = Chat(pruner, "gpt-5.5", lambda: PrefixCache(ttl=HOUR))
    model = chat.options.model
    rates = tuple(replace(rate, above=size(chat.messages) - 3000) if rate.above else rate for rate in model.rates)
    chat.options = replace(chat.options, model=replace(model, rates=rates))
    turn = chat.turn()
    assert (turn.ledger.rate(turn.usage.prompt), turn.ledger.rate(turn.direct.prompt)) == (1, 2)
    assert turn.ledger.price(turn.direct.prompt, 0) == 2 * turn.direct.prompt
    assert turn.bill.cost == pytest.approx(dollars(turn.usage, 5))
    assert 0.95 < turn.bill.cost_without / dollars(turn.direct, 10) < 1.005


def test_the_output_price_is_the_routes_else_the_maps():
    assert model_of("gpt-5.5").output_price == 30
    assert model_of("gpt-5.5", price={"input": 1, "output": 4}).output_price == 4
    assert model_of("gpt-5.5", price={"input": 1}).rates == ()


def test_a_local_cache_lasts_until_the_model_is_loaded_again(pruner):
    chat = Chat(pruner, "llama", lambda: PrefixCache(ttl=9 * HOUR), served=Served(100_000, truncates=True))
    chat.turn()
    assert not chat.turn(8 * HOUR).ledger.cold
    chat.options = replace(chat.options, model=replace(chat.options.model, loaded_at=chat.options.time + 400))
    assert [chat.turn(410).ledger.cold for _ in range(2)] == ["cache expired", ""]


@pytest.mark.parametrize(("asked", "reported", "cost"), [("fast", None, 1.25), ("priority", "default", 0.5)])
def test_the_tier_that_served_a_request_comes_before_the_one_that_it_asked_for(pruner, asked, reported, cost):
    usage = CHAT.usage(json.dumps({"usage": {"prompt_tokens": 100_000}, "service_tier": reported}).encode())
    assert settled(pruner, model_of("gpt-5.5"), usage, service_tier=asked).cost == pytest.approx(cost)


def test_a_write_is_priced_by_its_lifetime(pruner):
    creation = {"ephemeral_5m_input_tokens": 40_000, "ephemeral_1h_input_tokens": 60_000}
    counts = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 100_000, "cache_creation": creation}
    usage = MESSAGES.usage(json.dumps({"usage": counts}).encode())
    bill = settled(pruner, model_of("claude-sonnet-4-5"), usage, MESSAGES, cache_control={"type": "ephemeral"})
    assert bill.cost == pytest.approx(0.04 * 3.75 + 0.06 * 6)

    kept_long = user([{"type": "text", "text": "Hello", MARK: {"mode": "explicit", "ttl": "12h"}}])
    bill = settled(pruner, model_of("gpt-5.6"), Usage(100_000, 0, 100_000, {}), messages=[kept_long])
    assert bill.cost == pytest.approx(1.25)


def test_a_routes_hour_reaches_winnows_own_marks_and_is_paid_for(pruner):
    claude = Claude()
    options = Options(Policy(), model_of("claude-sonnet-4-5", cache_ttl="1h"))
    for turn in range(3):
        body = {"model": "m", "max_tokens": 9, "messages": [*history(30 + turn)[:-1]]}
        request = MESSAGES.parse(json.dumps(body).encode())
        pruned = pruner.plan(request, replace(options, time=turn * 50 * MINUTE))
        sent = json.loads(MESSAGES.render(request, pruned.rewrite, "m", False))
        usage = claude_usage(claude, sent)
        bill = pruner.settle(pruned, usage)
    assert {mark["ttl"] for _, mark in marks_of(sent)} == {"1h"}
    assert usage.cached > usage.written > 0
    plain = usage.prompt - usage.cached - usage.written
    assert bill.cost * 1e6 == pytest.approx(usage.cached * 0.3 + usage.written * 6 + plain * 3)


def test_gpt_5_6_finds_its_system_prompt_after_a_cut(pruner):
    chat = Chat(pruner, "gpt-5.6", Breakpoints)
    first = chat.turn()
    assert chat.turn().usage.cached >= 0.95 * first.usage.prompt
    chat.options = replace(chat.options, budget=first.usage.prompt - 500)
    cut = chat.turn()
    assert 1024 <= cut.usage.cached < 1.2 * size([INSTRUCTIONS])


def test_gpt_5_6_hits_for_a_client_that_rewrites_its_newest_message_only_with_winnows_breakpoints(pruner):
    chat = Chat(pruner, "gpt-5.6", Breakpoints)
    del chat.messages[3:]
    *_, last = (chat.turn(passages=f"Passage {number}.\n\n") for number in range(4))
    assert last.direct.cached == 0
    assert last.usage.cached > 0.9 * last.usage.prompt
    assert last.bill.cost_without == pytest.approx(dollars(last.direct, 5, write=1.25), rel=0.01)


@pytest.mark.parametrize(("name", "turns"), [("gpt-5.5", 40), ("gpt-35-turbo", 40), ("gpt-5.6", 1)])
def test_earlier_models_and_whole_conversations_get_no_breakpoints(pruner, name, turns):
    chat = Chat(pruner, name, Breakpoints if name == "gpt-5.6" else lambda: PrefixCache(HOUR))
    del chat.messages[1 + 2 * turns :]
    assert not any(MARK in json.dumps(chat.turn().body) for _ in range(3))


def test_a_chatgpt_login_has_openais_prices_and_gets_no_breakpoints(pruner):
    chat = Chat(pruner, "gpt-5.6", Breakpoints, base_url="https://chatgpt.com/backend-api/codex")
    turn = chat.turn()
    assert turn.bill.cost < turn.bill.cost_without
    assert MARK not in json.dumps(turn.body)


def test_a_miss_that_a_cut_causes_is_not_charged_to_the_clients_own_request(pruner):
    claude, unpruned = Claude(), Claude()
    options = Options(Policy(algorithm="recent", pin={"patterns": ["Rule 0"]}), model_of("claude-sonnet-4-5"))
    for turns, budget in ((60, None), (61, 4000)):
        messages = [user(INSTRUCTIONS["content"]), assistant("Noted."), *history(turns)[:-1]]
        body = {"model": "m", "max_tokens": 9, "messages": messages, "cache_control": {"type": "ephemeral"}}
        request = MESSAGES.parse(json.dumps(body).encode())
        pruned = pruner.plan(request, replace(options, budget=budget))
        sent = json.loads(MESSAGES.render(request, pruned.rewrite, "m", False))
        usage, direct = claude_usage(claude, sent), claude_usage(unpruned, body)
        bill = pruner.settle(pruned, usage)
    assert usage.cached == 0 < pruned.ledger.shared(pruned.plan)[0]
    assert 0 < bill.cost_without <= dollars(direct, 3, write=1.25) < bill.cost
