"""Requests at the gateway's limits, each in its own way."""

import json
import re
from pathlib import Path

from aiohttp import web

from gateway.apis.fields import MAX_BODY, MAX_MESSAGES, MAX_TEXT, MAX_VALUES
from harness.conversations import SYSTEM, assistant, history, tool_round, user

NEARLY = 0.98


async def accepting(request):
    return web.json_response({"id": "accepted"})


def peak_memory(gateway):
    """Resident bytes, on Linux."""
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def encoded(messages, **fields):
    return json.dumps({"model": "model", "messages": messages, **fields}, ensure_ascii=False).encode()


def log(characters, mark="log"):
    lines = "".join(f"{mark} {n} worker-{n % 97} took {n * 7919 % 1000} ms on shard {n % 13}\n" for n in range(20_000))
    return (lines * (characters // len(lines) + 1))[:characters]


def tool_results(count, characters, opening=""):
    rounds = [tool_round(f"c{n}", "read", {"path": n}, opening + log(characters // count, n)) for n in range(count)]
    return encoded([SYSTEM, user("Why is it slow?"), *(message for pair in rounds for message in pair)])


def photos(count, characters):
    messages = []
    for number in range(count):
        data = f"data:image/png;base64,{number:04}" + "A" * (characters // count)
        messages += [user([{"type": "image_url", "image_url": {"url": data}}]), assistant("I see it.")]
    return encoded([*messages, user("Which is best?")])


def chat_of(turns):
    return encoded([SYSTEM, *history(turns), user("And the compost heap?")])


_TEXT = int(MAX_TEXT * NEARLY)
SHAPES = {
    "chat-100k-tokens": lambda: chat_of(900),
    "chat-2M-tokens": lambda: chat_of(18_000),
    "photo": lambda: photos(1, 5_000_000),
    "most-messages": lambda: chat_of(MAX_MESSAGES // 2 - 1),
    "most-values": lambda: encoded([user([{"type": "text", "text": "a"}] * int(MAX_VALUES * NEARLY / 3))]),
    "most-photos": lambda: photos(20, int(MAX_BODY * NEARLY)),
    "longest-run": lambda: tool_results(100, _TEXT),
    # One such character makes Python keep every other in four bytes.
    "longest-result": lambda: tool_results(1, _TEXT, "🙂"),
    "too-much-text": lambda: tool_results(1, int(MAX_BODY * 0.92), "🙂"),
}
