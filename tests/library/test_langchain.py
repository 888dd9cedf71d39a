"""The middleware in a real LangChain agent, with the real chat models."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

import winnow
from harness.conversations import FACT, QUESTION, agent_run, chat, user
from harness.standins.anthropic import claude_upstream, text, thought, tool_use
from harness.upstreams import ANSWER, chat_upstream
from winnow.langchain import WinnowMiddleware


@tool
def read_file(path: str) -> str:
    """Reads a file."""
    return "\n".join(f"{path}, line {number}: nothing is wrong here" for number in range(150))


def agent(model, pruner):
    return create_agent(model, [read_file], system_prompt="Be brief.", middleware=[WinnowMiddleware(pruner)])


def gpt(upstream):
    return ChatOpenAI(model="gpt-5", base_url=upstream.url, api_key="none", max_retries=0)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_model_gets_what_the_question_needs_and_the_state_keeps_everything(recording, asynchronous):
    messages = convert_to_messages(chat(300)[1:])
    contents = [message.content for message in messages]
    pruner = recording(budget=5000)
    with chat_upstream() as upstream:
        graph = agent(gpt(upstream), pruner)
        state = (
            asyncio.run(graph.ainvoke({"messages": messages})) if asynchronous else graph.invoke({"messages": messages})
        )
    assert upstream.last.tokens <= 5000
    assert FACT in upstream.last.text and QUESTION in upstream.last.text
    assert upstream.last.messages[0] == {"role": "system", "content": "Be brief."}
    assert [message.content for message in state["messages"]] == [*contents, ANSWER]
    assert [bill.cost for bill in pruner.bills] == [pytest.approx(upstream.last.tokens * 1.25 / 1e6)]


def test_every_result_that_is_sent_follows_its_call():
    with chat_upstream() as upstream:
        agent(gpt(upstream), winnow.Pruner(budget=5000)).invoke({"messages": agent_run(80)[1:]})
    sent = upstream.last.messages
    calls = [call["id"] for message in sent for call in message.get("tool_calls", [])]
    assert calls == [message["tool_call_id"] for message in sent if message["role"] == "tool"] != []
    assert upstream.last.tokens <= 5000
    assert "index" not in json.dumps([list(message) for message in sent])


def test_content_that_is_not_json_reaches_the_model_as_it_was():
    picture = {"type": "media", "mime_type": "image/png", "data": b"\x89PNG"}
    messages = convert_to_messages([*chat(300)[1:-1], user([text(QUESTION), picture])])
    sent = []

    def handler(request):
        sent.extend(request.messages)
        return ModelResponse([AIMessage(ANSWER)])

    with chat_upstream() as upstream:
        request = ModelRequest(model=gpt(upstream), messages=messages)
        WinnowMiddleware(winnow.Pruner(budget=5000)).wrap_model_call(request, handler)
    assert len(sent) < len(messages)
    assert picture in sent[-1].content


def test_a_claude_agent_that_thinks_is_cut_during_its_run_and_reads_from_the_cache(recording):
    pruner = recording(budget=12_000)
    with claude_upstream() as upstream:
        for number in range(12):
            call = tool_use(f"toolu_{number}", "read_file", {"path": f"part{number}.py"})
            upstream.claude.replies.append([thought(f"Step {number}."), text("Reading on."), call])
        model = ChatAnthropic(
            model="claude-sonnet-4-5",
            base_url=upstream.url.removesuffix("/v1"),
            api_key="none",
            max_tokens=2000,
            max_retries=0,
            thinking={"type": "adaptive"},
        )
        state = agent(model, pruner).invoke({"messages": [user("Find the fault.")]})
    assert state["messages"][-1].text == ANSWER
    assert upstream.last.body.count(b"line 75:") < 12
    assert sum(usage["cache_read_input_tokens"] > 0 for usage in upstream.claude.usages) >= 6
    assert all(bill.measured for bill in pruner.bills) and len(pruner.bills) == 13


def test_a_request_that_cannot_be_pruned_goes_as_it_came_with_a_warning(caplog):
    question = "word " * 3000
    with chat_upstream() as upstream:
        agent(gpt(upstream), winnow.Pruner(budget=1000)).invoke({"messages": [user(question)]})
    assert upstream.last.messages[-1] == user(question)
    assert "unpruned" in caplog.text and "word word" not in caplog.text
