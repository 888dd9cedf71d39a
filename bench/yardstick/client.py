"""The yardstick's client: it builds requests as real clients do, and sees what became of each."""

import random
import time
import uuid
from collections import Counter
from functools import cached_property

import orjson

from bench.suites import read_suite
from bench.yardstick import KEY
from bench.yardstick.messages import faults, text_of, tokens

HABITS = ("plain", "clock", "rag", "editor", "window")
PASSAGES = 6
WINDOW_TURNS = 100

_RAG_FORMS = (
    "Use these sources if they help.\n\n{passages}\n\n{text}",
    "{text}\n\n<context>\n{passages}\n</context>",
    "{passages}\n---\nQ: {text}",
)
_EDITOR_FORMS = {
    "user": "<system-reminder>The open file is main.py.</system-reminder>\n{}",
    "assistant": "{}\n```python\npass\n```",
}


def make_unseen(messages):
    """With a fresh first message the conversation is new to the gateway, whatever that has stored."""
    messages[0]["content"] = f"({uuid.uuid4().hex[:8]}) {messages[0]['content']}"


class Client:
    def __init__(self, options, http, provider):
        self.options = options
        self.provider = provider
        self.faults = Counter()
        self.heard = b""
        """The body of the last reply."""
        self._http = http

    @cached_property
    def _passages(self):
        return [dialogue["passage"] for dialogue in read_suite(self.options.suites, "quac")]

    def as_sent(self, history):
        """Real clients do more than append."""
        habit = self.options.client
        newest = history[-1]
        rng = random.Random(f"{len(history)}{text_of(newest)}")
        if habit == "clock":
            return [{"role": "system", "content": f"The time is {rng.randrange(10**9)}."}, *history]
        if habit == "rag" and newest["role"] == "user":
            passages = "\n\n".join(rng.sample(self._passages, PASSAGES))
            content = rng.choice(_RAG_FORMS).format(passages=passages, text=text_of(newest))
            return [*history[:-1], {"role": "user", "content": content}]
        if habit == "editor":
            return list(map(_as_an_editor_sends, history))
        if habit == "window":
            starts = [index for index, message in enumerate(history) if message["role"] == "user"]
            return history[starts[-WINDOW_TURNS:][0] :]
        return history

    def encode(self, messages, **fields):
        given = {name: value for name, value in fields.items() if value}
        return orjson.dumps({"model": self.options.model, "messages": messages, **given})

    async def post(self, body, url=None, budget=None):
        """The reply's status, and the seconds that it took."""
        headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
        if self.options.policy:
            headers["x-winnow-policy"] = self.options.policy
        if budget:
            headers["x-winnow-budget"] = str(budget)
        address = f"{url or self.options.url}/chat/completions"
        started = time.perf_counter()
        async with self._http.post(address, data=body, headers=headers) as response:
            self.heard = await response.read()
        return response.status, time.perf_counter() - started

    async def forwarded(self, sent, budget=None, tools=None):
        """What reached the provider, or nothing if the request failed."""
        received = self.provider.received
        received.clear()
        status, _ = await self.post(self.encode(sent, tools=tools), budget=budget)
        if status != 200 or not received:
            self.faults[f"status {status}"] += 1
            return []
        if len(received) > 1:
            self.faults["more than one upstream call"] += 1
        got = received[-1]
        self.faults.update(faults(sent, got))
        if budget and tokens(got) > budget:
            self.faults["over the budget"] += 1
        return got


def _as_an_editor_sends(message):
    form = _EDITOR_FORMS.get(message["role"])
    return {**message, "content": form.format(text_of(message))} if form else message
