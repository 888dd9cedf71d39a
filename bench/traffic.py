"""A client and an upstream in one event loop, for timings that the yardstick does not take."""

import asyncio
import json
import statistics
import time
import uuid
from contextlib import asynccontextmanager

import aiohttp
import orjson
from aiohttp import web

PORT = 9100
DIRECT = f"http://127.0.0.1:{PORT}/v1"
HEADERS = {"authorization": "Bearer sk-yardstick", "content-type": "application/json"}
CHUNKS, PACE = 40, 0.1

_COMMON = {"id": "chatcmpl-1", "created": 1, "model": "m"}
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "OK."}, "finish_reason": "stop"}


async def _answer(request):
    """A stream is paced, and each of its chunks says when it was sent."""
    if b'"stream":true' not in (await request.read()).replace(b": ", b":")[-400:]:
        return web.json_response({**_COMMON, "object": "chat.completion", "choices": [_CHOICE]})
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for number in range(CHUNKS + 1):
        await asyncio.sleep(PACE)
        delta, finish = ({"content": f"@{time.perf_counter()}@"}, None) if number < CHUNKS else ({}, "stop")
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        await response.write(
            f"data: {json.dumps({**_COMMON, 'object': 'chat.completion.chunk', 'choices': choices})}\n\n".encode()
        )
    await response.write(b"data: [DONE]\n\n")
    return response


class Client:
    def __init__(self, http):
        self.http = http

    async def seconds(self, url, body, path="/chat/completions", **headers):
        started = time.perf_counter()
        async with self.http.post(url + path, data=body, headers={**HEADERS, **headers}) as response:
            reply = await response.read()
        if response.status != 200 or "x-winnow-fallback" in response.headers:
            raise SystemExit(f"{response.status} {response.headers.get('x-winnow-fallback')} {reply[:300]}")
        return time.perf_counter() - started

    async def added_ms(self, url, bodies, path="/chat/completions", **headers):
        """The median over a direct call."""
        direct = [await self.seconds(DIRECT, body, path) for body in bodies]
        through = [await self.seconds(url, body, path, **headers) for body in bodies]
        return (statistics.median(through) - statistics.median(direct)) * 1000


@asynccontextmanager
async def traffic():
    app = web.Application(client_max_size=2**28)
    app.router.add_post("/v1/{path:.*}", _answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", PORT, backlog=1024).start()
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            yield Client(http)
    finally:
        await runner.cleanup()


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
