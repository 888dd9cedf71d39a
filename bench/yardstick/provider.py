"""The yardstick's provider: it records, counts and bills what it is sent."""

import hashlib
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import orjson
from aiohttp import web

from bench.yardstick import PORT
from bench.yardstick.messages import PER_MESSAGE, calls_of, count, parts_of, tokens

MIN_CACHED_TOKENS = 1024
# Characters in a streamed chunk. So few that a gateway must find a tag across several.
CHUNK = 3


@dataclass(frozen=True)
class Model:
    """Prices are multiples of the plain input price. config.yaml tells the gateway the same."""

    window: int = 1_000_000
    read: float = 1.0
    write: float = 1.0


MODELS = {
    "flat": Model(),
    "half": Model(read=0.5),
    "cached": Model(read=0.1, write=1.25),
    "expiring": Model(read=0.1, write=1.25),
    "small": Model(window=8192),
}


class Meter:
    """Bills requests against a prompt cache that matches whole parts of messages."""

    def __init__(self, model):
        self.model = MODELS[model]
        self.tokens = 0
        self.bill = 0.0
        self._prefixes = set()

    def expire(self):
        self._prefixes.clear()

    def charge(self, messages):
        """The prompt's tokens, and how many of them were cached."""
        prefix = hashlib.blake2b()
        total = 0
        cached = 0
        for message in messages:
            prefix.update(message["role"].encode())
            total += PER_MESSAGE
            for part in parts_of(message):
                prefix.update(f"\0{part}\0".encode())
                total += count(part)
                if prefix.digest() in self._prefixes and total >= MIN_CACHED_TOKENS and self.model.read < 1:
                    cached = total
                self._prefixes.add(prefix.digest())
        self.tokens += total
        self.bill += cached * self.model.read + (total - cached) * self.model.write
        return total, cached


class Provider:
    """Without a `meter` it records nothing and reports no usage, so that timings see the gateway alone."""

    def __init__(self):
        self.meter = None
        self.received = []
        self.reply = {"role": "assistant", "content": "OK."}
        self.answer = lambda messages: self.reply

    async def complete(self, request):
        body = orjson.loads(await request.read())
        messages = body["messages"]
        usage = None
        if self.meter:
            self.received.append(messages)
            size = tokens(messages)
            if size > self.meter.model.window:
                return _overflow(size, self.meter.model.window)
            usage = self._charge(messages)
        head = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
        reply = self.answer(messages)
        if not body.get("stream"):
            choice = {"index": 0, "message": reply, "finish_reason": "stop"}
            return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": usage})
        chunks = _chunks(reply)
        if usage and (body.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
        stream = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        return web.Response(text=stream, content_type="text/event-stream")

    def _charge(self, messages):
        total, cached = self.meter.charge(messages)
        written = total - cached if self.meter.model.write > 1 else 0
        details = {"cached_tokens": cached, "cache_write_tokens": written}
        counts = {"prompt_tokens": total, "completion_tokens": 2, "total_tokens": total + 2}
        return {**counts, "prompt_tokens_details": details}


def _overflow(size, window):
    message = (
        f"This model's maximum context length is {window} tokens. However, your messages resulted in {size} tokens."
    )
    kind = {"type": "invalid_request_error", "param": "messages", "code": "context_length_exceeded"}
    return web.json_response({"error": {"message": message, **kind}}, status=400)


def _chunks(reply):
    text = reply["content"] or ""
    deltas = [{"role": "assistant", "content": text[:CHUNK]}]
    deltas += [{"content": text[start : start + CHUNK]} for start in range(CHUNK, len(text), CHUNK)]
    deltas += [{"tool_calls": [{**call, "index": index}]} for index, call in enumerate(calls_of(reply))]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls_of(reply) else "stop"})
    return [{"choices": [choice]} for choice in choices]


@asynccontextmanager
async def listening(path, handler):
    """Answers POSTs to `path` at the provider's address."""
    app = web.Application(client_max_size=2**28)
    app.router.add_post(path, handler)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", PORT, backlog=1024).start()
    try:
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def running_provider():
    provider = Provider()
    async with listening("/v1/chat/completions", provider.complete):
        yield provider
