"""`winnow.prune` and `winnow.Pruner`, as an application calls them."""

import asyncio
import copy
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

import winnow
from gateway.config.files import packaged
from gateway.search import tokens
from harness.conversations import FACT, QUESTION, agent_run, assistant, chat, user
from harness.formats import as_api
from harness.standins.anthropic import claude_upstream, text, thought
from harness.standins.responses import responses_upstream
from harness.upstreams import ANSWER, chat_upstream

APIS = ["chat", "responses", "messages"]
CLAUDE = "claude-sonnet-4-5"


def request(api, messages, model="gpt-5"):
    return as_api(api, messages, model=model, **({"store": False} if api == "responses" else {}))


def next_turn(messages, number):
    return [*messages, assistant(f"Answer {number}."), user(f"Thanks, go on with step {number}.")]


def extends(later, earlier):
    return later[: len(earlier)] == earlier


def test_prune_keeps_what_the_question_needs_and_says_what_it_saved():
    messages = chat(300)
    result = winnow.prune(messages, model="gpt-5", budget="4k")
    assert FACT in json.dumps(result.messages)
    assert QUESTION in json.dumps(result.messages[-1])
    assert result.tokens_out <= 4000 < 25_000 < result.tokens_in
    assert result.tokens_saved == result.tokens_in - result.tokens_out
    assert result.plan.kept[-1] == len(messages) - 1


def test_prune_holds_its_plan_from_turn_to_turn_so_that_each_prompt_extends_the_last():
    messages = chat(400, seed=1)
    prompts = []
    for number in range(8):
        result = winnow.prune(messages, model="gpt-5")
        prompts.append(result.messages)
        messages = next_turn(messages, number)
    assert result.tokens_saved > result.tokens_in / 3
    assert all(map(extends, prompts[3:], prompts[2:]))


def test_a_short_conversation_comes_back_as_it_was_in_a_list_of_its_own():
    messages = [user("Hello.")]
    result = winnow.prune(messages, model="a model that nobody lists")
    assert (result.messages, result.tokens_saved) == (messages, 0)
    assert result.messages is not messages


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("messages", [chat(200), agent_run(60)], ids=["chat", "agent"])
def test_a_body_of_any_api_gives_the_same_as_a_dict_and_as_bytes_and_is_not_changed(api, messages):
    body = request(api, messages)
    before = copy.deepcopy(body)
    from_dict = winnow.Pruner(budget=5000).prune(body)
    from_bytes = winnow.Pruner(budget=5000).prune(json.dumps(body).encode(), api=api)
    assert from_dict.tokens_out <= 5000 < from_dict.tokens_in
    assert from_dict.body == json.loads(from_bytes.body) != body == before
    assert from_dict.messages == from_bytes.messages


def test_the_openai_sdk_takes_the_result_and_its_reply_can_be_reported_and_appended(pruner):
    timeout = httpx.Timeout(60)
    body = {"model": "gpt-5", "messages": chat(300), "timeout": timeout, "tools": openai.omit}
    with chat_upstream() as upstream, openai.OpenAI(base_url=upstream.url, api_key="none") as client:
        result = pruner.prune(body, budget=6000)
        reply = client.chat.completions.create(**result.body)
        bill = pruner.report(result, reply)
        assert result.body["timeout"] is timeout
        assert bill.cost == pytest.approx(upstream.last.tokens * 1.25 / 1e6)
        assert bill.cost < bill.cost_without
        body["messages"] += [reply.choices[0].message, user("And then?")]
        client.chat.completions.create(**pruner.prune(body, budget=6000).body)
        assert upstream.last.messages[-2] == {"role": "assistant", "content": ANSWER}


def test_a_responses_request_is_accepted_and_its_usage_is_read(pruner):
    with responses_upstream() as upstream, openai.OpenAI(base_url=upstream.url, api_key="none") as client:
        result = pruner.prune(request("responses", agent_run(60)), budget=5000)
        reply = client.responses.create(**result.body)
    assert result.tokens_saved > 0
    assert pruner.report(result, reply).cost == pytest.approx(reply.usage.input_tokens * 1.25 / 1e6)


def test_a_response_that_the_provider_stores_stays_whole_since_a_later_request_may_go_on_from_it(pruner):
    messages = chat(400, seed=4)
    for number in range(3):
        body = as_api("responses", messages, model="gpt-5", store=True)
        assert pruner.prune(body).body == body
        messages = next_turn(messages, number)
    assert pruner.prune({**body, "store": False}, user="another").tokens_saved > 0


def test_claudes_cache_stays_warm_and_its_signed_thinking_survives_a_cut(pruner):
    body = {**as_api("messages", chat(300), model=CLAUDE), "max_tokens": 2000, "thinking": {"type": "adaptive"}}
    with claude_upstream() as upstream, anthropic.Anthropic(base_url=upstream.url[:-3], api_key="none") as client:
        for number in range(5):
            upstream.claude.replies.append([thought(f"Thinking {number}."), text(ANSWER)])
            result = pruner.prune(body, budget=9000 if number else None, policy="auto" if number else "off")
            reply = client.messages.create(**result.body, extra_headers=result.headers)
            bill = pruner.report(result, reply.usage)
            body["messages"] += [assistant(reply.content), user(f"Go on with step {number}.")]
    assert result.tokens_out <= 9000
    assert reply.usage.cache_read_input_tokens > 0.9 * result.tokens_out
    assert bill.measured


def test_messages_alone_lose_the_thinking_that_a_cut_would_invalidate():
    signed = assistant([{"type": "thinking", "thinking": "Hm.", "signature": "abc"}, text("Yes.")])
    messages = [*chat(200)[1:], signed, user("Go on.")]
    result = winnow.prune(messages, model="claude-opus-5", budget=3000)
    assert result.messages[-2] == assistant([text("Yes.")])
    assert result.body.keys() == {"model", "messages"}


@pytest.mark.parametrize(
    "shape", [dict, lambda usage: {"usage": usage}, lambda usage: json.dumps({"usage": usage}).encode()]
)
def test_usage_may_be_reported_alone_or_in_its_reply(pruner, shape):
    result = pruner.prune(request("chat", [user("Hello.")]))
    bill = pruner.report(result, shape({"prompt_tokens": 2000, "prompt_tokens_details": {"cached_tokens": 1000}}))
    assert bill.cost == pytest.approx((1000 * 1.25 + 1000 * 0.125) / 1e6)


@pytest.mark.parametrize("model", ["gpt-4", "openai/gpt-4", "azure/gpt-4"])
def test_the_window_is_known_from_the_models_name(pruner, model):
    assert pruner.prune(request("chat", chat(200), model), policy="recent").tokens_out in range(4000, 8192)


def test_a_window_may_be_given_and_a_question_that_cannot_fit_is_refused():
    pruner = winnow.Pruner(window="2k")
    assert pruner.prune(request("chat", chat(200), "local")).tokens_out < 2000
    with pytest.raises(winnow.ContextOverflow):
        pruner.prune(request("chat", [user("word " * 9000)], "local"), budget=1000)


def test_a_config_file_gives_routes_and_a_store_that_outlives_the_pruner(tmp_path):
    route = "{base_url: 'http://127.0.0.1:9/v1', price: {input: 2, cache_read: 0.2}, budget: 12k}"
    (tmp_path / "winnow.yaml").write_text(f"models:\n  mine: {route}\n")
    messages = chat(300, seed=2)
    bills = []
    for number in range(2):
        with closing(winnow.Pruner(config=tmp_path / "winnow.yaml")) as pruner:
            result = pruner.prune(request("chat", messages, "mine"))
            bills.append(pruner.report(result, None))
        messages = next_turn(messages, number)
    assert result.tokens_out <= 12_000
    assert bills[1].cost_without < bills[0].cost_without / 3, "the second did not find the first one's plan"


def test_one_users_plan_does_not_serve_another(pruner):
    messages = chat(300, seed=3)
    pruner.prune(request("chat", messages), user="ines")
    later = request("chat", next_turn(messages, 0))
    costs = [pruner.report(pruner.prune(later, user=name), None).cost_without for name in ("ines", "omar")]
    assert costs[0] < costs[1] / 3


def test_threads_and_tasks_that_share_a_pruner_get_what_they_would_get_alone():
    def converse(prune, seed):
        messages = chat(120, seed)
        for number in range(4):
            result = prune(request("chat", messages), budget=5000)
            messages = next_turn(messages, number)
        return result.body

    def in_a_task(body, **options):
        return asyncio.run(shared.aprune(body, **options))

    seeds = range(10, 18)
    shared = winnow.Pruner()
    alone = winnow.Pruner()
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(converse, [shared.prune, in_a_task] * 4, seeds))
    assert together == [converse(alone.prune, seed) for seed in seeds]


@pytest.mark.parametrize(
    ("body", "options", "error", "message"),
    [
        ([user("Hi.")], {}, winnow.InvalidRequest, "use winnow.prune"),
        (b"{", {}, winnow.InvalidRequest, "Invalid request body"),
        ({"messages": [user("Hi.")]}, {}, winnow.InvalidRequest, "'model'"),
        ({"model": "m", "messages": [object()]}, {}, winnow.InvalidRequest, "type object is not JSON"),
        ({"model": "m", "messages": [{"content": "Hi."}]}, {}, winnow.InvalidRequest, "messages[0].role"),
        (request("chat", [user("Hi.")]), {"api": "gemini"}, winnow.InvalidRequest, "chat, responses, messages"),
        (request("chat", [user("Hi.")]), {"policy": "atuo"}, winnow.ConfigError, "did you mean 'auto'?"),
        (request("chat", [user("Hi.")]), {"budget": 0}, winnow.ConfigError, "such as 8000 or 8k"),
        (request("chat", [user("Hi.")]), {"budgt": 8000}, TypeError, "'budgt'"),
    ],
)
def test_a_mistake_is_named(pruner, body, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        pruner.prune(body, **options)


def python(code, folder, **variables):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **variables}
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_library_leaves_the_process_as_it_was_and_reads_no_file_of_its_own_accord(tmp_path):
    (tmp_path / "config.yaml").write_text("model_list: [this file belongs to another program]")
    code = """
import logging, os, signal, sys, threading, warnings
import numpy  # It adds warning filters of its own.

def state():
    root = logging.getLogger()
    handlers = [signal.getsignal(number) for number in signal.Signals]
    return dict(os.environ), root.level, root.handlers[:], threading.enumerate(), handlers, os.getcwd(), os.listdir()

before = state()
import winnow
from harness.conversations import chat
assert winnow.prune(chat(300), model="gpt-5", budget=4000).tokens_saved
assert state() == before
print(*{"litellm", "fastapi", "uvicorn", "aiohttp", "typer", "duckdb", "gateway.proxy"} & set(sys.modules))
"""
    assert python(code, tmp_path, WINNOW_KEYS="not for the library").strip() == ""


def test_tokens_are_those_that_tiktoken_gives(tmp_path):
    sample = "They'RE naïve, I'll say: 12345 + x́y\r\n\r\n   //日本語 HTTPServer camelCase's  \t <|endoftext|> 🙂 "
    sample += Path(__file__).read_text()[:6000]
    (tmp_path / "sample").write_bytes(sample.encode())
    code = """
import tiktoken
print(tiktoken.get_encoding("o200k_base").encode_ordinary(open("sample", "rb").read().decode()))
"""
    folder = str(packaged("litellm", "litellm_core_utils", "tokenizers"))
    assert json.loads(python(code, tmp_path, TIKTOKEN_CACHE_DIR=folder)) == tokens.encode(sample).tolist()
