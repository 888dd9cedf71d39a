"""Chat completions as strict providers take them. It calls the first tool on offer, and otherwise says ANSWER."""

import json
from contextlib import contextmanager
from itertools import pairwise

from aiohttp import web

from harness.standins.anthropic import Refusal, require
from harness.standins.breakpoints import MARK, BreakpointCache, check_mark, has_breakpoints, parts_of
from harness.standins.gemini import ARGUMENTS
from harness.upstreams import ANSWER, chat_upstream, chunk, event, failing, streaming

_MISTRAL_FIELDS = {"model", "messages", "stream", "temperature", "top_p", "max_tokens", "tools", "tool_choice", "stop"}


def check_pairing(request):
    waiting = []
    for message in request["received"].messages:
        if message["role"] == "tool":
            require(message["tool_call_id"] in waiting, "A 'tool' message must answer a preceding 'tool_calls'.")
            waiting.remove(message["tool_call_id"])
        else:
            require(not waiting, "'tool_calls' must be followed by a tool message for each 'tool_call_id'.")
            waiting = [call["id"] for call in message.get("tool_calls") or []]


def check_marks(request):
    for message in request["received"].messages:
        require(MARK not in message, f"Unknown parameter: '{MARK}'.")
        for part in parts_of(message)[1:]:
            check_mark(part)


def check_mistral(request):
    body = request["received"].json
    require(request.path == "/v1/chat/completions" and request.headers.get("authorization"), "Unauthorized")
    require(set(body) <= _MISTRAL_FIELDS, f"Extra inputs are not permitted: {set(body) - _MISTRAL_FIELDS}")
    roles = [message["role"] for message in body["messages"]]
    require(("tool", "user") not in pairwise(roles), "Unexpected role 'user' after role 'tool'")
    require(roles[-1] in ("user", "tool"), "Expected last role User or Tool")


def check_azure(request):
    require(request.path.startswith("/openai/") and request.headers.get("api-key"), "Access denied")
    require(request.path.startswith("/openai/v1/") or request.query.get("api-version"), "Resource not found")


@contextmanager
def tool_calling_upstream(check=None, always_usage=False):
    """`always_usage` is Mistral's way: the last chunk of choices has the usage, asked for or not."""
    cache = BreakpointCache()

    async def handle(request):
        asked = request["received"]
        try:
            for each in filter(None, (check, check_pairing, check_marks)):
                each(request)
        except Refusal as refusal:
            return await failing(400, str(refusal))(request)
        usage = {"prompt_tokens": asked.tokens, "completion_tokens": 5, "total_tokens": asked.tokens + 5}
        if has_breakpoints(asked.json.get("model", "")):
            usage["prompt_tokens_details"] = cache.usage(asked.json, asked.messages, asked.tokens)
        message, reason = {"role": "assistant", "content": ANSWER}, "stop"
        deltas = [{**message, "content": ANSWER[:4]}, {"content": ANSWER[4:]}]
        if asked.json.get("tools") and asked.messages[-1]["role"] != "tool":
            function = {"name": asked.json["tools"][0]["function"]["name"], "arguments": json.dumps(ARGUMENTS)}
            call = {"id": "call12345", "type": "function", "function": function}
            message, reason = {**message, "content": None, "tool_calls": [call]}, "tool_calls"
            opening = {**call, "index": 0, "function": {**function, "arguments": ""}}
            rest = {"index": 0, "function": {"arguments": function["arguments"]}}
            deltas = [{**message, "tool_calls": [opening]}, {"tool_calls": [rest]}]
        if not asked.json.get("stream"):
            head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "upstream", "usage": usage}
            return web.json_response({**head, "choices": [{"index": 0, "message": message, "finish_reason": reason}]})
        events = [*map(chunk, deltas), chunk({}, reason, **({"usage": usage} if always_usage else {}))]
        events += [chunk(usage=usage)] if (asked.json.get("stream_options") or {}).get("include_usage") else []
        return await streaming(*events, event(b"[DONE]"))(request)

    with chat_upstream(handle) as upstream:
        yield upstream
