"""The least that a pruning proxy on FastAPI can do: parse, hash each message, forward.

uvicorn bench.yardstick.floor:app
"""

from contextlib import asynccontextmanager

import aiohttp
import orjson
from fastapi import FastAPI, Request, Response

from bench.yardstick import DIRECT


@asynccontextmanager
async def lifespan(app):
    async with aiohttp.ClientSession() as app.state.http:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/v1/chat/completions")
async def complete(request: Request):
    body = await request.body()
    for message in orjson.loads(body)["messages"]:
        hash(message["content"])
    return await forward("/chat/completions", body)


@app.post("/v1/messages")
async def create_message(request: Request):
    body = await request.body()
    for message in orjson.loads(body)["messages"]:
        for block in message["content"]:
            hash(str(block.get("text") or block.get("content")))
    return await forward("/messages", body)


async def forward(path, body):
    async with app.state.http.post(DIRECT + path, data=body) as reply:
        return Response(await reply.read(), reply.status, media_type=reply.content_type)
