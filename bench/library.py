"""The time that the library and its two integrations add to a call, on an idle machine. No model is called.

    python -m bench.library --suites FOLDER

The floor is what any SDK does with the same request: it writes it as JSON.
"""

import argparse
import asyncio
import json
import os
import statistics
import time
import uuid

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

import winnow
from bench.peers import row, table
from bench.suites import add_suites_option, read_suite
from bench.traffic import unseen
from bench.yardstick.messages import has_json_arguments, tokens
from winnow.langchain import WinnowMiddleware

MODEL = "gpt-5"
AGENT_TOKENS = 150_000
TIMED_TURNS = 30
USAGE = {"input_tokens": 1000, "output_tokens": 1, "total_tokens": 1001}


@tool
def read_file(path: str, offset: int = 0) -> str:
    """Reads a file."""
    return path


def floor(messages):
    return lambda end: json.dumps({"model": MODEL, "messages": messages[:end]})


def of_messages(messages):
    return lambda end: winnow.prune(messages[:end], model=MODEL)


def of_litellm(messages):
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_OFFLINE_MODE="true", LITELLM_MODE="PRODUCTION")
    from litellm.types.utils import CallTypes

    from winnow.litellm import callback

    async def call(end):
        arguments = {"model": MODEL, "messages": messages[:end], "litellm_call_id": uuid.uuid4().hex}
        assert await callback.async_pre_call_deployment_hook(arguments, CallTypes.acompletion)
        await callback.async_log_success_event(arguments, {"prompt_tokens": USAGE["input_tokens"]}, None, None)

    loop = asyncio.new_event_loop()
    return lambda end: loop.run_until_complete(call(end))


MIDDLEWARE = WinnowMiddleware()


def of_langchain(messages):
    model = ChatOpenAI(model=MODEL, base_url="http://127.0.0.1:9/v1", api_key="none")
    response = ModelResponse([AIMessage("OK.", usage_metadata=USAGE)])
    converted = convert_to_messages(messages)

    def call(end):
        request = ModelRequest(model=model, messages=converted[:end], tools=[read_file] * 10)
        MIDDLEWARE.wrap_model_call(request, lambda _: response)

    return call


CALLERS = {"floor": floor, "winnow.prune": of_messages, "LiteLLM callback": of_litellm, "LangChain": of_langchain}


def conversations(suites):
    locomo = read_suite(suites, "locomo", 1, "report")[0]["messages"]
    yield "short chat", locomo[:8]
    yield "chat", locomo
    yield "long chat", read_suite(suites, "longmemeval", 1, "report")[0]["messages"]
    sessions = [each["messages"] for each in read_suite(suites, "sessions", half="report") if has_json_arguments(each)]
    yield "agent", min(sessions, key=lambda messages: abs(tokens(messages) - AGENT_TOKENS))


def milliseconds(call, end):
    start = time.perf_counter()
    call(end)
    return (time.perf_counter() - start) * 1000


def timed(caller, messages, rounds):
    """The median for a conversation that was never seen, and for each of its next turns."""
    roles = [message["role"] for message in messages]
    ends = [index for index in range(1, len(roles)) if roles[index] == "assistant" != roles[index - 1]]
    first, *later = ends[-TIMED_TURNS:]
    cold = []
    warm = []
    for _ in range(rounds):
        call = caller(unseen(messages))
        cold.append(milliseconds(call, first))
        warm += [milliseconds(call, end) for end in later]
    return statistics.median(cold), statistics.median(warm)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_suites_option(parser)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    table("case", *(f"{name}, ms" for name in CALLERS))
    for name, messages in conversations(options.suites):
        case = f"{name}, {len(messages):,} messages, {tokens(messages):,} tokens"
        cold, warm = zip(*(timed(caller, messages, options.rounds) for caller in CALLERS.values()), strict=True)
        row(f"{case}, next turn", *(f"{each:.2f}" for each in warm))
        row(f"{case}, unseen", *(f"{each:.2f}" for each in cold))


if __name__ == "__main__":
    main()
