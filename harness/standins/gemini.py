"""Gemini's generateContent and batchEmbedContents. It calls the first tool on offer, and otherwise says ANSWER."""

from contextlib import contextmanager

from aiohttp import web

from gateway.search.tokens import count
from harness.standins.anthropic import Refusal, require
from harness.upstreams import ANSWER, chat_upstream, event, streaming

SIGNATURE = "c2lnbmVkIHRob3VnaHQ="
ARGUMENTS = {"city": "Delft"}


def _has(content, *names):
    """The API takes either spelling of a field."""
    return [part for part in content.get("parts", []) if part.keys() & set(names)]


def _calls(content):
    return _has(content, "function_call", "functionCall")


def _results(content):
    return _has(content, "function_response", "functionResponse")


def check(body):
    contents = body["contents"]
    for before, content, after in zip([{}, *contents], contents, [*contents[1:], {}], strict=False):
        require(content.get("role", "user") in ("user", "model"), "Please use a valid role: user, model.")
        require(content["parts"], "contents.parts must not be empty.")
        if calls := _calls(content):
            require(before and before.get("role") != "model", "A function call turn must come after a user turn.")
            require(len(calls) == len(_results(after)), "The number of function response parts is not that of calls.")
            require(calls[0].get("thoughtSignature"), "Function call is missing a thought_signature.")
        require(not _results(content) or _calls(before), "A function response turn must come after a function call.")


def tokens_of(body):
    return sum(count(part.get("text", str(part))) for content in body["contents"] for part in content["parts"])


def error(status, kind, message):
    return web.json_response({"error": {"code": status, "message": message, "status": kind}}, status=status)


@contextmanager
def gemini_upstream(window=1_000_000):
    async def handle(request):
        if not request.headers.get("x-goog-api-key"):
            return error(403, "PERMISSION_DENIED", "Method doesn't allow unregistered callers.")
        action, body = request.path.rpartition(":")[2], request["received"].json
        if action == "batchEmbedContents":
            return web.json_response({"embeddings": [{"values": [0.6, 0.8]} for _ in body["requests"]]})
        try:
            check(body)
            size = tokens_of(body)
            limit = f"The input token count ({size}) exceeds the maximum number of tokens allowed ({window})."
            require(size <= window, limit)
        except Refusal as refusal:
            return error(400, "INVALID_ARGUMENT", str(refusal))
        parts = [{"text": ANSWER[:4]}, {"text": ANSWER[4:]}]
        if body.get("tools") and not _results(body["contents"][-1]):
            name = next(iter(body["tools"][0].values()))[0]["name"]
            parts = [{"functionCall": {"name": name, "args": ARGUMENTS}, "thoughtSignature": SIGNATURE}]
        usage = {"promptTokenCount": size, "candidatesTokenCount": 5, "totalTokenCount": size + 5}

        def answer(parts, **end):
            return {"candidates": [{"content": {"role": "model", "parts": parts}, **end}], "usageMetadata": usage}

        if action == "generateContent":
            return web.json_response(answer(parts, finishReason="STOP"))
        answers = [*(answer([part]) for part in parts[:-1]), answer(parts[-1:], finishReason="STOP")]
        return await streaming(*map(event, answers))(request)

    with chat_upstream(handle) as upstream:
        upstream.url += "beta"
        yield upstream
