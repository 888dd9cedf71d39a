"""A client and a provider in one event loop, for timings that the yardstick does not take."""

import asyncio
import json
import statistics
import time
import uuid
from collections import deque
from contextlib import asynccontextmanager

import aiohttp
import orjson
from aiohttp import web

from bench.yardstick import DIRECT, KEY
from bench.yardstick.provider import listening

HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
CHUNKS = 40
# Seconds between the chunks of a stream.
PACE = 0.1

_HEAD = {"id": "reply-1", "created": 1, "model": "m"}


class Client:
    def __init__(self, http):
        self.http = http
        self.replies = deque()
        """What the provider says next, before it goes back to "OK."."""
        self.heard = b""

    async def seconds(self, url, body, path="/chat/completions", **headers):
        started = time.perf_counter()
        async with self.http.post(url + path, data=body, headers={**HEADERS, **headers}) as response:
            self.heard = await response.read()
        if response.status != 200 or "x-winnow-fallback" in response.headers:
            raise SystemExit(f"{response.status} {response.headers.get('x-winnow-fallback')} {self.heard[:300]}")
        return time.perf_counter() - started

    async def added_ms(self, url, bodies, path="/chat/completions", **headers):
        """The median over a direct call."""
        direct = [await self.seconds(DIRECT, body, path) for body in bodies]
        through = [await self.seconds(url, body, path, **headers) for body in bodies]
        return (statistics.median(through) - statistics.median(direct)) * 1000

    async def answer(self, request):
        # Parsing the body would take longer than some of the times that are measured.
        ending = (await request.read())[-400:]
        if b'"stream":true' in ending.replace(b": ", b":"):
            return await _paced_stream(request)
        text = self.replies.popleft() if self.replies else "OK."
        if request.path == "/v1/messages":
            message = {"role": "assistant", "content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
            return web.json_response({**_HEAD, "type": "message", **message})
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return web.json_response({**_HEAD, "object": "chat.completion", "choices": [choice]})


async def _paced_stream(request):
    """Each chunk says when it was sent."""
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)

    async def send(delta, finish_reason):
        await asyncio.sleep(PACE)
        choices = [{"index": 0, "delta": delta(), "finish_reason": finish_reason}]
        chunk = json.dumps({**_HEAD, "object": "chat.completion.chunk", "choices": choices})
        await response.write(f"data: {chunk}\n\n".encode())

    for _ in range(CHUNKS):
        await send(lambda: {"content": f"@{time.perf_counter()}@"}, None)
    await send(dict, "stop")
    await response.write(b"data: [DONE]\n\n")
    return response


@asynccontextmanager
async def traffic():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        client = Client(http)
        async with listening("/v1/{path:.*}", client.answer):
            yield client


def unseen(messages):
    salt = uuid.uuid4().hex[:6]
    return [{**message, "content": f"{salt} {message['content'] or ''}"} for message in messages]


def turns(history, questions):
    """The message lists of a conversation that goes on."""
    for question in questions:
        history = [*history, {"role": "user", "content": question}]
        yield history
        history = [*history, {"role": "assistant", "content": "OK."}]


def encoded(messages, model="flat", **fields):
    return orjson.dumps({"model": model, "messages": messages, **fields})
