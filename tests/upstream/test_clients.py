"""Other clients than OpenAI's Python SDK, changed only in their base URL; and the built-in upstream."""

import json
import shutil
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI

from harness.conversations import FACT, chat
from harness.servers import running_gateway
from harness.standins.chat import tool_calling_upstream
from harness.standins.gemini import ARGUMENTS
from harness.upstreams import ANSWER
from tests.conftest import need_program

BUDGET = 2000
LONG = chat(80)


@pytest.fixture(scope="module")
def servers(new_home):
    with tool_calling_upstream() as upstream:
        routes = {"model": {"base_url": upstream.url, "budget": BUDGET}, "demo": {"provider": "demo", "budget": BUDGET}}
        with running_gateway(new_home(), {"models": routes}) as gateway:
            yield gateway.url, upstream


def assert_pruned_tool_round(upstream):
    for request in upstream.requests[-2:]:
        assert request.json["stream"]
        assert request.tokens <= BUDGET
        assert FACT in request.text
    assert "Rain in Delft" in upstream.last.messages[-1]["content"]


def weather(city: str):
    """Today's weather."""
    return f"Rain in {city}"


def test_langchain_streams_a_tool_round(servers):
    url, upstream = servers
    model = ChatOpenAI(model="model", base_url=f"{url}/v1", api_key="k").bind_tools([weather])
    first, *rest = model.stream(LONG)
    said = sum(rest, first)
    (call,) = said.tool_calls
    assert call["args"] == ARGUMENTS
    result = ToolMessage(weather(**call["args"]), tool_call_id=call["id"])
    assert "".join(chunk.content for chunk in model.stream([*LONG, said, result])) == ANSWER
    assert_pruned_tool_round(upstream)


def test_the_node_sdk_streams_a_tool_round(servers, tmp_path):
    url, upstream = servers
    node, npm = need_program("node"), need_program("npm")
    shutil.copytree(Path(__file__).parent / "node", tmp_path, dirs_exist_ok=True)
    subprocess.run([npm, "ci", "--ignore-scripts", "--no-audit", "--prefer-offline"], cwd=tmp_path, check=True)
    command = [node, "client.mjs", f"{url}/v1"]
    said = subprocess.check_output(command, cwd=tmp_path, input=json.dumps(LONG), text=True, timeout=120)
    assert said == ANSWER
    assert_pruned_tool_round(upstream)


def test_the_demo_model_says_what_it_received_in_every_api(servers):
    client = openai.OpenAI(base_url=f"{servers[0]}/v1", api_key="none")
    messages = anthropic.Anthropic(base_url=servers[0], api_key="none").messages
    short, request = LONG[1:4], {"model": "demo", "max_tokens": 99}
    with (
        client.chat.completions.stream(**request, messages=short) as completion,
        client.responses.stream(model="demo", input=short) as response,
        messages.stream(**request, messages=short) as message,
    ):
        (text,) = {
            completion.get_final_completion().choices[0].message.content,
            response.get_final_response().output_text,
            message.get_final_text(),
            client.chat.completions.create(**request, messages=short).choices[0].message.content,
            client.responses.create(model="demo", input=short).output_text,
            messages.create(**request, messages=short).content[0].text,
        }
    assert f"3 messages of {messages.count_tokens(model='demo', messages=short).input_tokens} tokens" in text
    assert short[2]["content"][:60] in text


def test_the_demo_model_counts_what_was_forwarded_and_embeds_nothing(servers):
    client = openai.OpenAI(base_url=f"{servers[0]}/v1", api_key="none")
    assert client.chat.completions.create(model="demo", messages=LONG).usage.prompt_tokens <= BUDGET
    with pytest.raises(openai.BadRequestError, match="only holds conversations"):
        client.embeddings.create(model="demo", input="Hello")
