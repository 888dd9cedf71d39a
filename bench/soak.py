"""A long run of mixed requests through one gateway, with streams held open and faults injected throughout.

    python -m bench.soak [--requests 100000] [--streams 500]

It fails unless every request ends as its fault says it should, all that reaches the upstream is valid, each request has
one audit line with the right status, and memory has stopped growing. It plays the clients and the upstream.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import aiohttp
import orjson
import psutil
from aiohttp import web

from harness import replies
from harness.conversations import SYSTEM, agent_run, assistant, history, tool_round, user
from harness.formats import as_api, read_back
from harness.servers import free_port, running_gateway
from harness.upstreams import chunk, event

LANES = 8
TURNS = 10
PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
APIS = {"chat": 8, "responses": 1, "messages": 1}
KINDS = {"short": 75, "long": 15, "agent": 10}
POLICIES = {"auto": 12, "dycp": 1, "acm": 1, "recent": 1, "off": 1}
# Each fault, how often in a thousand requests, and the status that the audit should give.
FAULTS = {
    "none": (828, 200),
    "asks": (70, 200),
    "asks twice": (20, 200),
    "asks, then rate limit": (10, 429),
    "embeddings": (20, 200),
    "bad body": (10, 400),
    "rate limit": (10, 429),
    "garbled": (5, 502),
    "broken stream": (10, 502),
    "silent": (2, 504),
    "leaves waiting": (5, 499),
    "leaves reading": (10, 499),
}
# How often the upstream asks under each of these faults, so long as the prompt invites it to.
ASKS = {"asks": 1, "asks twice": 2, "asks, then rate limit": 1}
MAY_STREAM = ("none", "rate limit", *ASKS)
# The most that memory may grow from the third quarter of the run to the last.
FLAT = 1.05
HELD_CHUNKS, HELD_PAUSE = 60, 1.0

# System, then turns of a user, any tool rounds and a reply; the last turn has no reply yet.
_VALID = re.compile("s(u(ct)*a)*u(ct)*")
_OPENING = {"chat": chunk({"role": "assistant", "content": "Well"}), "responses": b": hi\n\n", "messages": b": hi\n\n"}
_CLOSING = {
    "chat": chunk({}, "stop") + event(b"[DONE]"),
    "responses": b"event: response.completed\n" + event({"type": "response.completed", "response": {}}),
    "messages": b"event: message_stop\n" + event({"type": "message_stop"}),
}


def pick(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def conversation(rng, seed):
    """Its requests. The last message of each ends in a tag that the upstream sends back."""
    kind = pick(rng, KINDS)
    if kind == "agent":
        messages = agent_run(rng.randint(10, 50), seed)
    else:
        messages = [SYSTEM, *history(rng.randint(60, 200) if kind == "long" else 1, seed)]
    for turn in range(TURNS):
        tag = f"<{seed}.{turn}>"
        if kind == "agent":
            messages += tool_round(f"late_{turn}", "read_file", {"path": f"notes/{turn}.md"}, f"Nothing here. {tag}")
        else:
            messages.append(user(f"{history(1, rng.random())[0]['content']} {tag}"))
        yield messages, tag
        messages += [] if kind == "agent" else [assistant(f"Try that first, and tell me. ({seed}.{turn})")]


class Soak:
    def __init__(self, total):
        self.total, self.sent = total, 0
        self.expected = {}
        """The audit's status, by request id."""
        self.unanswered = 0
        self.problems, self.faults = Counter(), Counter()
        self.arrived = {}
        self.asks = Counter()
        """By the tag of the request."""
        self.open_calls = self.held = self.most_held = 0
        self.memory = []

    async def upstream(self, request):
        self.open_calls += 1
        try:
            return await self._answer(request, orjson.loads(await request.read()), request.headers["x-fault"])
        finally:
            self.open_calls -= 1

    async def _answer(self, request, body, fault):
        api = request.path.split("/")[2]
        tag = body["input"] if api == "embeddings" else self._checked(read_back(api, body))
        if self.asks[tag] < ASKS.get(fault, 0) and b"<recall>" in await request.read():
            self.asks[tag] += 1
            return await self._ask(request, api, body, tag)
        if fault.endswith("rate limit"):
            return web.json_response({"error": {"message": "Slow down."}}, status=429)
        if fault == "garbled":
            return web.Response(text="<html>")
        if fault == "leaves waiting":
            self.arrived[tag].set()
        if fault in ("silent", "leaves waiting"):
            await asyncio.Event().wait()
        if not body.get("stream"):
            return web.json_response({"tag": tag})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(_OPENING[api])
        if fault == "leaves reading":
            await asyncio.Event().wait()
        for _ in range(HELD_CHUNKS if fault == "held" else 0):
            await asyncio.sleep(HELD_PAUSE)
            await response.write(chunk({"content": " and"}))
        if fault == "broken stream":
            request.transport.close()
        else:
            await response.write_eof(f": {tag}\n\n".encode() + _CLOSING[api])
        return response

    async def _ask(self, request, api, body, tag):
        """A stream stops short of its end, so the gateway must cancel it."""
        rng = random.Random(f"{tag}{self.asks[tag]}")
        wanted = rng.choice([f"{rng.randint(0, 150)}", "3-9, #40", "the rain barrel", "99999"])
        blocks = [replies.Text(f"<recall>{wanted}</recall>")]
        if not body.get("stream"):
            return web.json_response(replies.APIS[api].whole(blocks, 1))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"".join(replies.APIS[api].events(blocks, 1)[:-3]))
        return await asyncio.Event().wait()

    def _checked(self, said):
        roles = "".join("c" if each.calls else each.role[0] for each in said)
        paired = all(a.calls[0][0] == b.answers for a, b in itertools.pairwise(said) if a.calls)
        if not (_VALID.fullmatch(roles) and paired and said[0].text == SYSTEM["content"]):
            self.problems["an invalid request reached the upstream"] += 1
        return re.findall(r"<[\d.]+>", said[-1].text)[-1]

    async def call(self, session, api, policy, messages, tag, fault, stream):
        self.sent += 1
        self.faults[fault] += 1
        stream = fault in ("broken stream", "leaves reading", "held") or (stream and fault in MAY_STREAM)
        body, path = as_api(api, messages, model="impatient" if fault == "silent" else "m", stream=stream), PATHS[api]
        if fault == "embeddings":
            body, path = {"model": "m", "input": tag}, "embeddings"
        data = orjson.dumps(body)[: -9 if fault == "bad body" else None]
        headers = {"x-fault": fault, "x-winnow-policy": policy, "content-type": "application/json"}
        sending = asyncio.ensure_future(session.post(f"/v1/{path}", data=data, headers=headers))
        if fault == "leaves waiting":
            async with asyncio.timeout(session.timeout.total):
                await self.arrived.setdefault(tag, asyncio.Event()).wait()
            sending.cancel()
            self.unanswered += 1
            return
        status = FAULTS.get(fault, FAULTS["none"])[1]
        async with await sending as response:
            self.expected[response.headers["x-winnow-request-id"]] = status
            self.held += fault == "held"
            self.most_held = max(self.most_held, self.held)
            answer = b"" if fault == "leaves reading" else await response.read()
            self.held -= fault == "held"
        allowed = {200 if stream and status != 429 else status}
        if fault == "broken stream" and api != "chat":
            # These break before their first token. A reply that may yet be an ask has not had its status by then.
            allowed.add(status)
        if response.status not in allowed:
            self.problems[f"{fault}: status {response.status}"] += 1
        elif status == 200 and not (tag.encode() in answer and (not stream or answer.endswith(_CLOSING[api]))):
            self.problems[f"{fault}: the answer was another's, or not whole"] += 1
        elif b"recall" in answer:
            self.problems[f"{fault}: an ask reached the client"] += 1
        elif status not in (200, 499) and b"error" not in answer:
            self.problems[f"{fault}: no error was shown"] += 1

    async def lane(self, session, seeds):
        odds = {fault: share for fault, (share, _) in FAULTS.items()}
        for seed in seeds:
            rng = random.Random(seed)
            api, policy, stream = pick(rng, APIS), pick(rng, POLICIES), rng.random() < 0.5
            for messages, tag in conversation(rng, seed):
                if self.sent >= self.total:
                    return
                await self._counted(self.call(session, api, policy, messages, tag, pick(rng, odds), stream))

    async def holder(self, session, number):
        while self.sent < self.total:
            tag = f"<{number}>"
            await self._counted(self.call(session, "chat", "auto", [SYSTEM, user(f"Go on. {tag}")], tag, "held", True))

    async def _counted(self, call):
        try:
            await call
        except (aiohttp.ClientError, TimeoutError) as error:
            self.problems[f"a request was lost: {type(error).__name__}"] += 1

    async def watch(self, gateway):
        """At each twentieth of the run: notes the memory, and damages the cache."""
        process, damage = psutil.Process(gateway.process.pid), itertools.cycle([lock, delete, overwrite])
        while len(self.memory) < 20:
            await asyncio.sleep(0.1)
            if self.sent * 20 >= self.total * (len(self.memory) + 1):
                self.memory.append(process.memory_info().rss // 10**6)
                print(f"{self.sent:>8,} requests {self.memory[-1]:>5} MB {dict(self.problems)}", file=sys.stderr)
                await asyncio.to_thread(next(damage), gateway.home / "cache")

    def check_audit(self, lines, metrics):
        statuses = {line["request_id"]: line["status"] for line in lines}
        others = Counter(status for key, status in statuses.items() if key not in self.expected)
        counted = sum(map(float, re.findall(r"^winnow_requests_total\{.*\} (\S+)$", metrics, re.MULTILINE)))
        wrong = sum(statuses.get(key) != status for key, status in self.expected.items())
        asks = sum(line.get("asks", 0) for line in lines)
        self.problems += {
            "an audit line is missing or has the wrong status": wrong,
            "the audit has more or fewer lines than there were requests": abs(len(lines) - self.sent),
            "those who left unanswered are not audited as such": others != Counter({499: self.unanswered}),
            "the metrics disagree with the audit": counted != len(lines),
            "the audit has more or fewer asks than were made": asks != self.asks.total(),
            "a policy failed": sum(line["fallback"] == "error" for line in lines),
            "an upstream call outlived its client": self.open_calls,
            "memory is still growing": max(self.memory[15:]) > FLAT * max(self.memory[10:15]),
        }


def lock(folder):
    with suppress(sqlite3.Error), closing(sqlite3.connect(folder / "cache.db")) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        time.sleep(3)


def delete(folder):
    shutil.rmtree(folder, ignore_errors=True)


def overwrite(folder):
    for path in folder.glob("cache.db*"):
        with suppress(OSError), path.open("r+b") as file:
            file.write(random.randbytes(100_000))


async def run(soak, gateway, port, streams):
    app = web.Application(client_max_size=2**28)
    app.router.add_post("/{path:.*}", soak.upstream)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
    connector, seeds, timeout = aiohttp.TCPConnector(limit=0), itertools.count(), aiohttp.ClientTimeout(total=300)
    async with aiohttp.ClientSession(gateway.url, connector=connector, timeout=timeout) as session:
        holders = [soak.holder(session, number) for number in range(streams)]
        await asyncio.gather(soak.watch(gateway), *holders, *(soak.lane(session, seeds) for _ in range(LANES)))
        await asyncio.sleep(1)
        async with session.get("/metrics") as response:
            metrics = await response.text()
    lines = gateway.audit()
    soak.check_audit(lines, metrics)
    await runner.cleanup()
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--streams", type=int, default=500, help="how many are held open throughout")
    args, port, began = parser.parse_args(), free_port(), time.monotonic()
    soak, process = Soak(args.requests), psutil.Process()
    process.rlimit(psutil.RLIMIT_NOFILE, process.rlimit(psutil.RLIMIT_NOFILE)[1:] * 2)
    price = {"input": 1, "cache_read": 0.1}
    config = {
        "defaults": {"base_url": f"http://127.0.0.1:{port}/v1", "context_window": 16_000, "price": price},
        "models": {"m": {}, "impatient": {"timeout": "200ms"}},
        "store": {"max_size": "20MB"},
    }
    with tempfile.TemporaryDirectory() as home, running_gateway(Path(home), config) as gateway:
        lines = asyncio.run(run(soak, gateway, port, args.streams))
        logged = [line for line in gateway.output().splitlines() if line.startswith(("winnow:", "Traceback"))]
    soak.problems += {"a traceback was logged": sum(line.startswith("Traceback") for line in logged)}
    figures = {
        "requests": soak.sent,
        "audit_lines": len(lines),
        "pruned": sum(line["tokens_saved"] > 0 for line in lines),
        "asks": soak.asks.total(),
        "most_streams_held": soak.most_held,
        "faults": soak.faults,
        "fallbacks": Counter(line["fallback"] for line in lines if line["fallback"]),
        "memory_mb": soak.memory,
        "seconds": round(time.monotonic() - began),
        "problems": soak.problems,
    }
    print(*list(dict.fromkeys(logged))[:20], sep="\n", file=sys.stderr)
    print(json.dumps(figures))
    sys.exit(bool(soak.problems))


if __name__ == "__main__":
    main()
