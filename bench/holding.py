"""How much later a reply's first text arrives because the model might have asked: python -m bench.holding

It times the first text from the upstream's socket to the client's, through a real gateway, for a long conversation,
whose prompt holds an invitation, and in turn for a short one, whose prompt holds none. Times are medians.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web

from gateway.apis.stitchers import stitcher_for
from harness.conversations import SYSTEM, user
from harness.formats import as_api
from harness.needs import conversation
from harness.replies import APIS, Text
from harness.servers import free_port, running_gateway

FIRST = b"Certainly"
# Long enough for the gateway to be idle again when the text comes.
PAUSE = 0.01


class Upstream:
    def __init__(self):
        self.wrote = 0.0
        self.invited = False

    async def answer(self, request):
        self.invited = b"<recall>" in await request.read()
        events = APIS[request.path.split("/")[2]].events([Text(FIRST.decode())], 1, str.split)
        first = next(place for place, event in enumerate(events) if FIRST in event and b"delta" in event)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"".join(events[:first]).replace(FIRST, b""))
        await asyncio.sleep(PAUSE)
        self.wrote = time.perf_counter()
        await response.write(events[first])
        await asyncio.sleep(PAUSE)
        await response.write_eof(b"".join(events[first + 1 :]))
        return response


async def first_text_ms(session, upstream, api, messages):
    body = as_api(api, messages, stream=True, store=False)
    async with session.post(f"/v1{APIS[api].wire.path}", json=body) as response:
        while FIRST not in await response.content.readany():
            assert not response.content.at_eof()
        delay = time.perf_counter() - upstream.wrote
        await response.read()
    return delay * 1000


def later_event_us(api):
    """The processor time that watching for a tag takes for each event of a long reply."""
    events = APIS[api].events([Text("word " * 5000)], 1, str.split)
    stitcher = stitcher_for(APIS[api].wire)
    stitcher.begin("recall", may_ask=True)
    began = time.thread_time()
    for event in events:
        stitcher.feed(event)
    return (time.thread_time() - began) / len(events) * 1e6


async def measure(url, port, runs):
    upstream = Upstream()
    app = web.Application()
    app.router.add_post("/v1/{path:.*}", upstream.answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    conversations = {True: conversation(), False: [SYSTEM, user("Hello")]}
    async with aiohttp.ClientSession(url) as session:
        # The first long request waits for the gateway to load its models.
        await first_text_ms(session, upstream, "chat", conversations[True])
        for api in APIS:
            times = {True: [], False: []}
            for _ in range(runs):
                for invited, messages in conversations.items():
                    times[invited].append(await first_text_ms(session, upstream, api, messages))
                    assert upstream.invited == invited
            figures = {
                "uninvited_ms": median(times[False]),
                "invited_ms": median(times[True]),
                "added_ms": median(times[True]) - median(times[False]),
                "later_event_us": later_event_us(api),
            }
            print(json.dumps({"api": api, **{name: round(value, 2) for name, value in figures.items()}}))
    await runner.cleanup()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    port = free_port()
    route = {"base_url": f"http://127.0.0.1:{port}/v1", "context_window": "200k", "price": {"input": 1}}
    with TemporaryDirectory() as home, running_gateway(Path(home), {"models": {"m": route}}) as gateway:
        asyncio.run(measure(gateway.url, port, runs))


if __name__ == "__main__":
    main()
