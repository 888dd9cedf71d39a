"""A real Ollama, which cuts a long prompt to its window and answers 200."""

import httpx
import openai
import pytest

from gateway.search.passages import GAP
from harness.conversations import FACT, QUESTION, SYSTEM, assistant, history, user
from harness.ollama import MODEL, recorded, running_ollama
from harness.servers import running_gateway
from tests.conftest import need_program

SMALL = 512
LONG = [SYSTEM, user(FACT), assistant("Noted."), *history(100), user(QUESTION)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need_program("ollama")
    return tmp_path_factory.mktemp("ollama")


def complete(gateway, messages, **request):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="ollama", max_retries=0)
    return client.chat.completions.with_raw_response.create(
        model=f"local/{MODEL}", messages=messages, **{"max_tokens": 1, **request}
    )


def config(url):
    """Neither the name nor the port says that this is Ollama."""
    return {"models": {"local/*": {"base_url": f"{url}/v1", "upstream_model": "*"}}}


def rendered(url, body):
    """The prompt that Ollama makes of a request, without the messages that it drops."""
    response = httpx.post(f"{url}/v1/chat/completions", json={**body, "_debug_render_only": True}, timeout=120)
    return response.json()["_debug_info"]["rendered_template"]


def assert_uncut(url, body, answer, window):
    prompt = rendered(url, body)
    assert all(message["content"] in prompt for message in body["messages"])
    assert answer.parse().usage.prompt_tokens < window
    return prompt


def test_ten_thousand_tokens_reach_a_fresh_4k_window_uncut_with_the_first_turns_fact(folder, home):
    with running_ollama(folder, threads=1) as url, recorded(url) as (front, bodies):
        assert httpx.get(f"{url}/api/ps").json()["models"] == []
        with running_gateway(home, config(front)) as gateway:
            answer = complete(gateway, LONG)
        assert httpx.get(f"{url}/api/ps").json()["models"][0]["context_length"] == 4096
        assert int(answer.headers["x-winnow-tokens-in"]) > 10_000
        assert FACT in assert_uncut(url, bodies[-1], answer, 4096)
    assert "truncating" not in (folder / "ollama.log").read_text()


@pytest.fixture(scope="module")
def small(folder, new_home):
    """A window below the assumed 4k, while another client has the model loaded with a larger one."""
    with running_ollama(folder, threads=1, OLLAMA_CONTEXT_LENGTH=SMALL) as url, recorded(url) as (front, bodies):
        httpx.post(f"{url}/api/generate", json={"model": MODEL, "options": {"num_ctx": 2048}}, timeout=120)
        with running_gateway(new_home(), config(front)) as gateway:
            yield gateway, url, bodies


def test_the_window_is_the_one_that_the_request_will_get(small):
    gateway, url, bodies = small
    answer = complete(gateway, LONG)
    assert_uncut(url, bodies[-1], answer, SMALL)
    assert gateway.audit_of(answer)["retries"] <= 1, "the canary alone would need three"


def test_an_oversized_single_message_is_cut_and_marked_not_refused(small):
    gateway, url, bodies = small
    packed = "\n".join(f"{message['role'].upper()}: {message['content']}" for message in LONG[1:])
    task = "### Task:\nGenerate a concise title for the chat history."
    answer = complete(gateway, [user(f"{task}\n<chat_history>\n{packed}\n</chat_history>")], max_tokens=4096, stop=" ")
    prompt = assert_uncut(url, bodies[-1], answer, SMALL)
    assert GAP in prompt
    assert "Generate a concise title" in prompt


def test_the_other_apis_fit_too(small):
    body = {"model": f"local/{MODEL}", "messages": LONG[1:], "max_tokens": 1}
    response = httpx.post(f"{small[0].url}/v1/messages", json=body, timeout=120)
    assert 0 < response.json()["usage"]["input_tokens"] < SMALL * 0.95


def test_a_script_that_takes_far_more_tokens_than_estimated_is_not_cut_either(small):
    gateway, url, bodies = small
    asked, told = "第{}天我们讨论了花园里的番茄和玫瑰。", "建议你先浇水，{}天以后再检查。"
    turns = [(user(asked.format(day)), assistant(told.format(day))) for day in range(60)]
    messages = [message for turn in turns for message in turn] + [user("番茄应该怎么办？")]
    answer = complete(gateway, messages, extra_headers={"x-winnow-policy": "recent"})
    assert_uncut(url, bodies[-1], answer, SMALL)
    assert gateway.audit_of(answer)["retries"] > 0


def test_its_models_are_listed_and_a_missing_one_is_its_own_404(small):
    client = openai.OpenAI(base_url=f"{small[0].url}/v1", api_key="ollama")
    assert [model.id for model in client.models.list()] == [f"local/{MODEL}:latest"]
    with pytest.raises(openai.NotFoundError, match="model 'absent' not found"):
        client.chat.completions.create(model="local/absent", messages=LONG)
