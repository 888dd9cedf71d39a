"""Fields and headers that must get through litellm, in both directions."""

import pytest
from aiohttp import web

from harness.conversations import assistant, user
from harness.standins import anthropic, responses
from harness.upstreams import streaming
from tests.apis.conftest import KEY

OPTIONS = {"mode": "implicit", "ttl": "30m"}
COMPACTION = [{"type": "compaction", "compact_threshold": 200_000}]
HEADERS = {"authorization": f"Bearer {KEY}", "anthropic-version": "2023-06-01"}


def test_azure_gets_the_cache_options_of_a_chat(world):
    world.openai.chat.completions.create(model="azure", messages=[user("Hello")], prompt_cache_options=OPTIONS)
    assert world.plain.last.json["prompt_cache_options"] == OPTIONS


def test_azure_gets_the_cache_options_and_context_management_of_a_response(world):
    async def respond(request):
        return web.json_response(responses.Responder().answer(request["received"].json))

    world.plain.script(respond)
    fields = {"prompt_cache_options": OPTIONS, "context_management": COMPACTION}
    world.openai.responses.create(model="azure", input="Hello", **fields)
    assert fields.items() <= world.plain.last.json.items()


def test_another_provider_is_not_sent_openais_cache_options(world):
    world.openai.chat.completions.create(model="translated", messages=[user("Hello")], prompt_cache_options=OPTIONS)
    assert b"prompt_cache_options" not in world.claude.last.body


@pytest.mark.parametrize("model", ["claude-fable-5-1", "translated"])
def test_anthropic_gets_the_workspace_and_a_system_message_with_only_an_output_config(world, model):
    effort = {"role": "system", "output_config": {"effort": "low"}}
    body = {"model": model, "max_tokens": 9, "messages": [user("One?"), assistant("Yes."), user("Two?"), effort]}
    response = world.http.post("/messages", json=body, headers={**HEADERS, "anthropic-workspace-id": "wrkspc_1"})
    assert response.status_code == 200, response.text
    assert world.claude.last.headers["anthropic-workspace-id"] == "wrkspc_1"
    assert world.claude.last.messages[-1]["output_config"] == effort["output_config"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "model", "upstream"),
    [
        ("/chat/completions", "translated", "claude"),
        ("/messages", "translated", "claude"),
        ("/responses", "translated-openai", "gpt"),
    ],
)
def test_the_providers_rate_limits_come_back_with_an_answer(world, path, model, upstream, stream):
    limits = {"x-ratelimit-remaining-requests": "41"}

    async def respond(request):
        asked = request["received"].json
        api = anthropic if upstream == "claude" else responses
        reply = anthropic.Claude().answer(asked) if upstream == "claude" else responses.Responder().answer(asked)
        if asked.get("stream"):
            return await streaming(*api.events_of(reply), headers=limits)(request)
        return web.json_response(reply, headers=limits)

    getattr(world, upstream).script(respond)
    body = {"model": model, "max_tokens": 9, "stream": stream}
    body["input" if path == "/responses" else "messages"] = [user("Hello")]
    response = world.http.post(path, json=body, headers=HEADERS)
    assert response.status_code == 200, response.text
    assert response.headers["x-ratelimit-remaining-requests"] == "41"
    assert "hidden_params" not in response.text
