"""The neural policies through a real gateway."""

import asyncio
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from aiohttp import web

from harness.conversations import FACT, QUESTION, SYSTEM, assistant, chat, history, user
from harness.servers import eventually, running_gateway, winnow
from harness.upstreams import chat_upstream
from tests.conftest import need_module

SMALL_ACM = """
extends: acm-paper
budget: 900
summary_tokens: 40
summary_tokens_per_turn: 20
summariser: {kind: transformers, model: google-t5/t5-small}
"""


@pytest.fixture(scope="module")
def upstream():
    with chat_upstream() as running:
        yield running


@pytest.fixture(scope="module")
def gateway(new_home, upstream):
    need_module("sentence_transformers", "neural")
    need_module("en_core_web_sm", "neural")
    home = new_home()
    (home / "small-acm.yaml").write_text(SMALL_ACM)
    (home / "same-encoder.yaml").write_text("extends: dycp-paper\ntau: 1\nlexical: true\n")
    config = {
        "defaults": {"base_url": upstream.url, "context_window": "1m", "price": {"input": 1}},
        "models": {"m": {}},
        "policies": ["dycp-paper", "multilingual", "small-acm.yaml", "same-encoder.yaml"],
    }
    with running_gateway(home, config) as running:
        yield running


def post(gateway, policy, messages, budget=None):
    headers = {"x-winnow-policy": policy, **({"x-winnow-budget": str(budget)} if budget else {})}
    body, url = {"model": "m", "messages": messages}, f"{gateway.url}/v1/chat/completions"
    response = httpx.post(url, json=body, headers=headers, timeout=300, trust_env=False).raise_for_status()
    assert not gateway.audit_of(response).get("fallback"), gateway.output()
    return response


def test_each_model_is_loaded_once_and_before_the_first_request(gateway):
    def loads():
        return sum(b"Loading weights" in line for line in (gateway.home / "output.txt").read_bytes().split(b"\n"))

    assert loads() == 3
    post(gateway, "same-encoder", chat(4))
    assert loads() == 3


def test_dycp_paper_keeps_the_turn_that_answers_a_question_in_other_words(gateway, upstream):
    messages = [*chat(30)[:-1], user("Who instructs me on the fiddle?")]
    post(gateway, "dycp-paper", messages)
    assert FACT in upstream.last.text
    assert len(upstream.last.messages) < len(messages) / 2


def test_acm_paper_sends_spacys_entities_and_a_models_summary_ahead_of_the_newest_turns(gateway, upstream):
    oldest = [user("Barack Obama flew to Paris on 4 May 2021 to read docs/plan_b.md"), assistant("noted.")]
    nameless = [user("how should i care for the garden? " * 5), assistant("water it and keep the weeds away. " * 7)]
    messages = [SYSTEM, *oldest, *nameless * 12, user(QUESTION)]
    post(gateway, "small-acm", messages)
    note = upstream.last.messages[1]["content"].partition("</earlier_summary>")[0]
    assert "4 May 2021" in note
    assert "flew" not in note
    assert "garden" in note or "weeds" in note
    assert upstream.last.messages[-9:] == messages[-9:]
    assert upstream.last.tokens <= 900


@pytest.mark.parametrize(
    ("evidence", "question"),
    [
        ("My sister is allergic to peanuts.", "我妹妹对什么食物过敏？"),
        ("Mijn hond is bang voor onweer.", "Which weather frightens our dog?"),
        ("Мой дедушка работал врачом в больнице.", "¿Cuál era la profesión de mi abuelo?"),
    ],
    ids=["English-Chinese", "Dutch-English", "Russian-Spanish"],
)
def test_multilingual_finds_evidence_in_another_language_than_the_question(gateway, upstream, evidence, question):
    turns = history(40)
    post(gateway, "multilingual", [*turns[:20], user(evidence), assistant("Ok."), *turns[20:], user(question)], 500)
    assert evidence in upstream.last.text
    assert upstream.last.tokens <= 500


def test_requests_that_wait_for_a_model_hold_up_no_others(home):
    """The model is a remote one here, since that can be made to take for ever."""
    arrived, released = [], threading.Event()

    async def stuck(request):
        arrived.append(request)
        await asyncio.to_thread(released.wait)
        return web.Response(status=400)

    (home / "slow.yaml").write_text("extends: dycp-paper\nencoder: {kind: remote, model: embed}\n")
    with chat_upstream() as quick, chat_upstream(stuck) as slow:
        routes = {"m": {"base_url": quick.url, "context_window": "1m"}, "embed": {"base_url": slow.url}}
        with (
            running_gateway(home, {"models": routes, "policies": ["slow.yaml"]}) as own,
            ThreadPoolExecutor(40) as pool,
            httpx.Client(base_url=own.url, headers={"x-winnow-policy": "slow"}, timeout=300, trust_env=False) as http,
        ):
            bodies = [{"model": "m", "messages": chat(5, seed)} for seed in range(40)]
            waiting = [pool.submit(http.post, "/v1/chat/completions", json=body) for body in bodies]
            try:
                eventually(lambda: len(arrived) >= 8)
                assert int(post(own, "dycp", chat(300)).headers["x-winnow-tokens-saved"]) > 0
                assert not any(future.done() for future in waiting)
            finally:
                released.set()
            assert all(future.result().is_success for future in waiting)


def refusal(home, policy, **variables):
    (home / "own.yaml").write_text(policy)
    route = {"base_url": "http://127.0.0.1:9/v1", "policy": "own.yaml"}
    (home / "config.yaml").write_text(yaml.safe_dump({"models": {"m": route}}))
    command = winnow("serve", "--config", home / "config.yaml", "--port", 0)
    environment = {**os.environ, "WINNOW_HOME": str(home), "HF_HUB_OFFLINE": "1", **variables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr


def test_without_the_extra_the_server_stops_with_the_command_that_installs_it(home):
    (home / "torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\")")
    assert "pip install 'winnow-gateway[neural]'" in refusal(home, "extends: dycp-paper", PYTHONPATH=str(home))


@pytest.mark.parametrize(
    ("policy", "command"),
    [
        ("encoder: {kind: sentence-transformers, model: nobody/nothing}", "hf download nobody/nothing"),
        ("entities: {kind: spacy, model: xx_nothing_sm}", "python -m spacy download xx_nothing_sm"),
    ],
    ids=["encoder", "entities"],
)
def test_without_a_model_the_server_stops_with_the_command_that_fetches_it(home, policy, command):
    need_module("sentence_transformers", "neural")
    assert command in refusal(home, policy)
