"""The callback in the real LiteLLM SDK and the real LiteLLM proxy."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from gateway.proxy.transports import translated
from harness.conversations import FACT, agent_run, assistant, chat, user
from harness.formats import as_api
from harness.servers import eventually, free_port, is_listening
from harness.standins.anthropic import claude_upstream, text, thought
from harness.standins.responses import responses_upstream
from harness.upstreams import ANSWER, chat_upstream, failing
from tests.conftest import need

ROOT = Path(__file__).parents[2]
CLAUDE = "anthropic/claude-sonnet-4-5"

pytestmark = pytest.mark.filterwarnings("ignore:.*ReadOnly", "ignore::DeprecationWarning")


@pytest.fixture
def litellm():
    """Imported as the gateway imports it, so that it fetches nothing."""
    return translated.load().result()


@pytest.fixture
def callback(litellm, recording, monkeypatch):
    from winnow.litellm import WinnowCallback

    callback = WinnowCallback(recording(budget=5000))
    for name in ("success_callback", "failure_callback", "input_callback"):
        monkeypatch.setattr(litellm, name, [])
        monkeypatch.setattr(litellm, f"_async_{name}", [])
    monkeypatch.setattr(litellm, "callbacks", [callback])
    return callback


def reported(callback, call):
    """Runs the call to its end. LiteLLM tells callbacks of a success in the background."""

    async def run():
        count = len(callback.pruner.bills)
        response = await call
        if hasattr(response, "__aiter__"):
            response = [chunk async for chunk in response]
        await asyncio.to_thread(eventually, lambda: len(callback.pruner.bills) > count)
        return response

    return asyncio.run(run())


def at(upstream, **arguments):
    return {"api_base": upstream.url, "api_key": "none", "max_retries": 0, **arguments}


@pytest.mark.parametrize("stream", [False, True])
def test_acompletion_is_pruned_and_its_usage_comes_back(litellm, callback, stream):
    messages = chat(300)
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with chat_upstream() as upstream:
        reported(callback, litellm.acompletion(**at(upstream, model="gpt-5", messages=messages, **options)))
    assert upstream.last.tokens <= 5000 and FACT in upstream.last.text
    assert messages == chat(300)
    assert callback.pruner.bills[0].cost == pytest.approx(upstream.last.tokens * 1.25 / 1e6)


def test_the_blocking_form_goes_through_the_callbacks_own_method(litellm, callback):
    with chat_upstream() as upstream:
        response = callback.completion(**at(upstream, model="gpt-5", messages=chat(300)))
        assert upstream.last.tokens <= 5000 and response.choices[0].message.content == ANSWER
        litellm.completion(**at(upstream, model="gpt-5", messages=chat(300)))
        assert upstream.last.messages == chat(300), "LiteLLM now has a hook for it: docs/library.md says otherwise"


def test_aresponses_is_pruned(litellm, callback):
    body = as_api("responses", agent_run(60), model="openai/gpt-5", store=False)
    with responses_upstream() as upstream:
        reported(callback, litellm.aresponses(**at(upstream, **body)))
    assert len(upstream.last.body) < len(json.dumps(body)) / 2
    assert callback.pruner.bills[0].cost < callback.pruner.bills[0].cost_without


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_claude_takes_a_cut_history_that_holds_its_signed_thinking(litellm, callback, api):
    call = litellm.acompletion if api == "chat" else litellm.anthropic_messages
    body = {"model": CLAUDE, "messages": chat(30)[1:], "max_tokens": 4000}
    body["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with claude_upstream() as upstream:
        body |= {"api_base": upstream.url.removesuffix("/v1"), "api_key": "none"}
        upstream.claude.replies.append([thought("Hm."), text(ANSWER)])
        reply = reported(callback, call(**body))
        said = reply.choices[0].message if api == "chat" else assistant(reply["content"])
        body["messages"] += [said, *chat(25, seed=1)[1:]]
        for _ in range(2):
            reported(callback, call(**body))
            body["messages"] += [assistant(ANSWER), user("Go on.")]
    assert upstream.claude.refusals == []
    assert callback.pruner.bills[-1].measured
    assert len(upstream.last.json["messages"]) < len(body["messages"]) - 2


def test_a_request_that_litellm_translates_is_pruned_once(litellm, callback, monkeypatch):
    planned = []
    plan = callback.pruner.plan
    monkeypatch.setattr(callback.pruner, "plan", lambda *args: planned.append(plan(*args)) or planned[-1])
    body = as_api("messages", chat(300), model="hosted_vllm/qwen", max_tokens=100)
    with chat_upstream() as upstream:
        reported(callback, litellm.anthropic_messages(**at(upstream, **body)))
    assert upstream.last.tokens <= 5000
    assert len(planned) == 1


def test_a_routers_fallback_is_pruned_for_its_own_window(litellm, callback):
    callback.pruner = type(callback.pruner)(policy="recent")
    with chat_upstream() as upstream:
        upstream.script(failing(500))
        models = [{"model_name": name, "litellm_params": at(upstream, model=name)} for name in ("gpt-5", "gpt-4")]
        router = litellm.Router(models, fallbacks=[{"gpt-5": ["gpt-4"]}], num_retries=0)
        reported(callback, router.acompletion(model="gpt-5", messages=chat(200)))
        router.retire()
    first, second = upstream.requests
    assert first.tokens > 20_000 > 8192 > second.tokens


def test_a_request_that_cannot_be_pruned_goes_as_it_came_with_a_warning(litellm, callback, caplog):
    messages = [user("word " * 9000)]
    with chat_upstream() as upstream:
        asyncio.run(litellm.acompletion(**at(upstream, model="gpt-5", messages=messages)))
    assert upstream.last.messages == messages
    assert "unpruned" in caplog.text and "word word" not in caplog.text


def test_the_proxy_prunes_with_the_manuals_configuration(tmp_path):
    program = need(os.environ.get("LITELLM_PROXY"), "needs LITELLM_PROXY, the path of a `litellm` with its proxy extra")
    config = yaml.safe_load((ROOT / "docs" / "library.md").read_text().split("```yaml")[1].split("```")[0])
    port = free_port()
    environment = {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "WINNOW_HOME": os.environ["WINNOW_HOME"],
        "OPENAI_API_KEY": "none",
        "LITELLM_MASTER_KEY": "sk-only-for-this-test",
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_OFFLINE_MODE": "true",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    with chat_upstream() as upstream, (tmp_path / "output").open("wb") as output:
        config["model_list"][0]["litellm_params"]["api_base"] = upstream.url
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        command = [program, "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
        proxy = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output)
        try:
            eventually(lambda: is_listening(port) or proxy.poll() is not None, 180)
            assert proxy.poll() is None, (tmp_path / "output").read_text()
            headers = {"authorization": f"Bearer {environment['LITELLM_MASTER_KEY']}"}
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60
            ) as client:
                messages = chat(400)
                for stream in (False, True, False, True):
                    body = {"model": "gpt-5", "messages": messages, "stream": stream}
                    assert "answer." in client.post("/v1/chat/completions", json=body).text
                    messages = [*messages, assistant(ANSWER), user("Thanks, go on.")]
        finally:
            proxy.kill()
            proxy.wait()
    first, *_, earlier, last = [request for request in upstream.requests if request.method == "POST"]
    assert FACT in first.text
    assert len(last.body) < 0.8 * len(json.dumps(messages))
    assert last.messages[: len(earlier.messages)] == earlier.messages
