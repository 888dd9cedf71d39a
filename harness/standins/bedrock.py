"""Bedrock's Converse and InvokeModel APIs, with the stand-in Claude behind them."""

import base64
import json
import struct
import zlib
from contextlib import contextmanager

from aiohttp import web

from harness.standins.anthropic import Claude, Refusal, events_of, require, text, tool_use
from harness.upstreams import chat_upstream, streaming

ACCESS_KEY = "AKIAFAKEFAKEFAKEFAKE"

_FIELDS = {
    "messages",
    "system",
    "inferenceConfig",
    "toolConfig",
    "outputConfig",
    "additionalModelRequestFields",
    "additionalModelResponseFieldPaths",
}
_EVENT_STREAM = {"content-type": "application/vnd.amazon.eventstream"}


def _block(block):
    match block:
        case {"text": words}:
            return text(words)
        case {"toolUse": call}:
            return tool_use(call["toolUseId"], call["name"], call["input"])
        case {"toolResult": result}:
            return {"type": "tool_result", "tool_use_id": result["toolUseId"], "content": _blocks(result["content"])}
        case {"reasoningContent": {"reasoningText": reasoning}}:
            return {"type": "thinking", "thinking": reasoning["text"], "signature": reasoning["signature"]}
        case {"toolSpec": tool}:
            return tool
    raise Refusal(f"Unknown content block {list(block)}")


def _blocks(listed):
    blocks = []
    for block in listed:
        if "cachePoint" in block:
            require(blocks, "There is nothing available to cache.")
            blocks[-1] = {**blocks[-1], "cache_control": {"type": "ephemeral"}}
        else:
            blocks.append(_block(block))
    return blocks


def as_anthropic(body):
    """Raises Refusal for what Converse forbids besides."""
    require(set(body) <= _FIELDS, f"Malformed input request: extraneous key {set(body) - _FIELDS} is not permitted")
    roles = [message["role"] for message in body["messages"]]
    require(roles == (["user", "assistant"] * len(roles))[: len(roles)], "A conversation must alternate, from a user.")
    uses_tools = any("toolUse" in block for message in body["messages"] for block in message["content"])
    require("toolConfig" in body or not uses_tools, "The toolConfig field must be defined when using toolUse.")
    return {
        **body.get("additionalModelRequestFields", {}),
        "max_tokens": body.get("inferenceConfig", {}).get("maxTokens", 4096),
        "system": _blocks(body.get("system", [])),
        "tools": _blocks(body.get("toolConfig", {}).get("tools", [])),
        "messages": [{**message, "content": _blocks(message["content"])} for message in body["messages"]],
    }


def _converse_block(block):
    if block["type"] == "tool_use":
        return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}
    if block["type"] == "thinking":
        return {"reasoningContent": {"reasoningText": {"text": block["thinking"], "signature": block["signature"]}}}
    return {"text": block["text"]}


def _usage(message):
    names = {
        "inputTokens": "input_tokens",
        "outputTokens": "output_tokens",
        "cacheReadInputTokens": "cache_read_input_tokens",
        "cacheWriteInputTokens": "cache_creation_input_tokens",
    }
    counts = {name: message["usage"][own] for name, own in names.items()}
    return counts | {"totalTokens": sum(counts.values())}


def frame(kind, payload):
    """One message of AWS's binary event stream."""
    named = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        struct.pack(f">B{len(n)}sBH{len(v)}s", len(n), n.encode(), 7, len(v), v.encode()) for n, v in named.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))


def _converse_frames(message):
    yield frame("messageStart", {"role": "assistant"})
    for index, block in enumerate(message["content"]):
        place, deltas = {"contentBlockIndex": index}, [{"text": block.get("text")}]
        if block["type"] == "tool_use":
            yield frame(
                "contentBlockStart", {**place, "start": {"toolUse": {"toolUseId": block["id"], "name": block["name"]}}}
            )
            deltas = [{"toolUse": {"input": json.dumps(block["input"])}}]
        elif block["type"] == "thinking":
            deltas = [
                {"reasoningContent": part} for part in ({"text": block["thinking"]}, {"signature": block["signature"]})
            ]
        yield from (frame("contentBlockDelta", {**place, "delta": delta}) for delta in deltas)
        yield frame("contentBlockStop", place)
    yield frame("messageStop", {"stopReason": message["stop_reason"]})
    yield frame("metadata", {"usage": _usage(message), "metrics": {"latencyMs": 1}})


def _invoke_frames(message):
    for event in events_of(message):
        yield frame("chunk", {"bytes": base64.b64encode(event.split(b"data: ", 1)[1].strip()).decode()})


def error(status, kind, message):
    return web.json_response({"message": message}, status=status, headers={"x-amzn-errortype": kind})


@contextmanager
def bedrock_upstream(**settings):
    """An `Upstream` whose `claude` answers it. Its `url` has no path."""
    claude = Claude(**settings)

    async def handle(request):
        if not request.headers.get("authorization", "").startswith(f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/"):
            return error(403, "AccessDeniedException", "The security token included in the request is invalid.")
        action, body = request.path.rpartition("/")[2], request["received"].json
        try:
            if action.startswith("converse"):
                body = as_anthropic(body)
            else:
                require(body.get("anthropic_version") == "bedrock-2023-05-31", "anthropic_version: Field required")
            message = claude.answer(body, ",".join(body.get("anthropic_beta", [])))
        except Refusal as refusal:
            claude.refusals.append(str(refusal))
            overflow = "prompt is too long" in str(refusal)
            return error(
                400, "ValidationException", "Input is too long for requested model." if overflow else str(refusal)
            )
        if action.endswith("stream"):
            frames = _converse_frames(message) if action == "converse-stream" else _invoke_frames(message)
            return await streaming(*frames, headers=_EVENT_STREAM)(request)
        if action == "invoke":
            return web.json_response(message)
        output = {"message": {"role": "assistant", "content": list(map(_converse_block, message["content"]))}}
        return web.json_response({"output": output, "stopReason": message["stop_reason"], "usage": _usage(message)})

    with chat_upstream(handle) as upstream:
        upstream.claude, upstream.url = claude, upstream.url.removesuffix("/v1")
        yield upstream
