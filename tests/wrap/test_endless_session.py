"""A client compacts by the usage that it sees. Behind Winnow that stays small, so its history may grow without end."""

import httpx
import pytest

from gateway.search.tokens import count
from harness.conversations import SYSTEM, assistant, tool_round, user
from harness.formats import TOOL, as_api
from harness.scenario import module
from harness.servers import running_gateway
from harness.standins.anthropic import claude_upstream
from tests.wrap.sessions import PRICE, text_of

WINDOW = 200_000
TOKENS = 2_000_000
ROUNDS_A_TASK = 25
HEADERS = {"x-api-key": "dummy", "anthropic-version": "2023-06-01"}


def task(number):
    return f"Task {number}: find out what the modules of group {number} do."


@pytest.fixture
def upstream():
    with claude_upstream(window=WINDOW) as upstream:
        yield upstream


def test_a_session_of_two_million_tokens_keeps_every_task_and_its_cache(upstream, home):
    config = {"models": {"claude-test": {"base_url": upstream.url, "context_window": WINDOW, "price": PRICE}}}
    messages = [SYSTEM]
    tasks = 0
    tokens = 0

    def send():
        body = as_api("messages", messages, [TOOL], "claude-test", cache_control={"type": "ephemeral"})
        response = httpx.post(f"{gateway.url}/v1/messages", json=body, headers=HEADERS, timeout=300, trust_env=False)
        assert response.status_code == 200, response.text
        assert "x-winnow-fallback" not in response.headers
        return response.json()["usage"]

    with running_gateway(home, config) as gateway:
        while tokens < TOKENS:
            messages.append(user(task(tasks)))
            for number in range(ROUNDS_A_TASK):
                name = f"part_{tasks}_{number}"
                source = module(name, 100)
                tokens += count(source)
                messages += tool_round(f"call_{name}", "read_file", {"path": f"src/{name}.py"}, source)
            # One request for each task, since every one carries the whole history.
            send()
            messages.append(assistant(f"Group {tasks} weighs and labels parcels."))
            tasks += 1
        forwarded = text_of(upstream.last.json)
        assert source in forwarded
        assert all(task(number) in forwarded for number in range(tasks))
        assert all(f"Group {number} weighs" in forwarded for number in range(tasks - 1))

        messages.append(user("Go on."))
        usage = send()
    assert usage["cache_read_input_tokens"] > 10 * (usage["input_tokens"] + usage["cache_creation_input_tokens"])
    assert upstream.claude.refusals == []
