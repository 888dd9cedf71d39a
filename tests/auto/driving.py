"""A client and a provider around `Pruner`, in process. The provider keeps its own cache and its own bill."""

import json
import re
from dataclasses import dataclass
from functools import cache, cached_property

from gateway.apis import CHAT
from gateway.config.policy import Policy
from gateway.conversation import Ask, Plan
from gateway.models.model import Bill, Model, PromptCache, Usage
from gateway.pruner import Options
from gateway.search.tokens import count
from harness.conversations import SYSTEM, assistant, history, user
from harness.upstreams import text_of

UNCACHED = Model(1_000_000, price=1, cache=None)
CACHED = Model(1_000_000, price=1, cache=PromptCache(read=0.1, write=1.25, ttl=300))
_count = cache(count)


def parts_of(message):
    content = message.get("content") or ""
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return [*texts, text_of({**message, "content": ""})] if "tool_calls" in message else texts


class Meter:
    """Bills in tokens at the input price. A prefix of whole parts is cached until it goes unused for `ttl`."""

    def __init__(self, prices):
        self.prices, self.ttl, self.bill, self._used = prices, prices.ttl if prices else 0, 0.0, {}

    def charge(self, messages, time=0):
        prefix, total, cached = 0, 3, 0
        for message in messages:
            total += 3
            for part in filter(None, parts_of(message)):
                prefix, total = hash((prefix, message["role"], part)), total + _count(part)
                if prefix in self._used and time - self._used[prefix] <= self.ttl and total >= 1024:
                    cached = total
                self._used[prefix] = time
        if not self.prices:
            self.bill += total
            return Usage(total, None, None, {})
        self.bill += cached * self.prices.read + (total - cached) * self.prices.write
        return Usage(total, cached, total - cached, {})

    def forget(self):
        self._used.clear()


@dataclass
class Forwarded:
    messages: list
    plan: Plan
    usage: Usage
    bill: Bill

    @cached_property
    def text(self):
        return "\n".join(map(text_of, self.messages))

    def __contains__(self, text):
        return text in self.text

    def extends(self, earlier):
        return self.messages[: len(earlier.messages)] == earlier.messages


class Client:
    def __init__(self, pruner, model=UNCACHED, budget=None, scope=b"client", **policy):
        self.pruner, self.model, self.budget, self.scope, self.policy = pruner, model, budget, scope, Policy(**policy)
        self.provider, self.direct, self.time = Meter(model.cache), Meter(model.cache), 0

    @property
    def share(self):
        """Of the bill without Winnow."""
        return self.provider.bill / self.direct.bill

    def send(self, messages, asks=(), **fields):
        """The model answers with each of `asks` in turn. Gives the last call."""
        request = CHAT.parse(json.dumps({"model": "m", "messages": messages, **fields}).encode())
        options = Options(self.policy, self.model, self.budget, self.scope, self.time, answers_asks=True)
        self.direct.charge(messages, self.time)
        pruned = self.pruner.plan(request, options)
        self.calls = [self._call(pruned)]
        for ask in asks:
            pruned = self.pruner.plan_again(pruned, ask, self.calls[-1].usage)
            self.calls.append(self._call(pruned))
        return self.calls[-1]

    def _call(self, pruned):
        forwarded = json.loads(CHAT.render(pruned.request, pruned.rewrite, "m", False))["messages"]
        usage = self.provider.charge(forwarded, self.time)
        return Forwarded(forwarded, pruned.plan, usage, self.pruner.settle(pruned, usage))

    def replay(self, messages, start=1, wrap=None):
        """Each request that a client would have made, from the one with `start` messages on."""
        for stop in range(start, len(messages) + 1):
            following = messages[stop]["role"] if stop < len(messages) else "assistant"
            if messages[stop - 1]["role"] in ("user", "tool") and following == "assistant":
                newest = user(wrap(messages[stop - 1]["content"], stop)) if wrap else messages[stop - 1]
                yield self.send([*messages[: stop - 1], newest])

    def ask(self, earlier, *turns, wrap=None):
        """Goes on from a turn that was cut and recalled nothing. `turns` alternate, from a user's."""
        earlier = [*earlier, user("Thanks!"), assistant("You are welcome.")]
        self.send(earlier[:-1])
        *_, last = self.replay([*earlier, *exchange(*turns)], len(earlier) + 1, wrap)
        assert len(last.messages) < len(earlier) / 2, f"nothing was pruned: {last.plan.reason}"
        return last


def exchange(*turns):
    return [(user, assistant)[place % 2](turn) for place, turn in enumerate(turns)]


@cache
def long_chat(turns):
    """With an assistant, whose replies are ten times as long as the user's messages: about 390 tokens a turn."""
    questions = [message["content"] for message in history(turns)[::2]]
    return [message for seed, text in enumerate(questions) for message in exchange(text, prose(5, seed))]


@cache
def among_equals(turns):
    """Two people who write as much as each other: about 70 tokens a turn."""
    return exchange(*[message["content"] for message in history(2 * turns)[::2]])


def burying(*plants, turns=60, filler=long_chat):
    """A long chat with `plants` spread over its first half. Each is a user's text, or a list of messages."""
    messages = list(filler(turns))
    for place, plant in reversed(list(enumerate(plants, 1))):
        at = turns * place // (len(plants) + 1) // 2 * 2
        messages[at:at] = exchange(plant, "Okay.") if isinstance(plant, str) else plant
    return [SYSTEM, *messages]


def numbers(*indexes):
    return Ask(tuple(range(index, index + 1) for index in indexes))


def prose(paragraphs, seed=1):
    """About 70 tokens a paragraph, on the subjects of the chat around it."""
    replies = history(paragraphs, seed)[1::2]
    return "\n\n".join(re.sub(r" \(Note.*", "", reply["content"]) for reply in replies)


WRAPPERS = {
    "tags": "### Task:\nAnswer from the context, citing sources.\n\n### Rules:\n- If unsure, ask.\n\n"
    '<context>\n<source id="1">{passages}</source>\n</context>\n\n{text}',
    "query tag": "<context>{passages}</context>\n<user_query>\n{text}\n</user_query>",
    "label first": "Answer with the retrieved context. Be brief.\nQuestion: {text} \nContext: {passages} \nAnswer:",
    "label last": "Context follows.\n-------\n{passages}\n-------\nUse only the context.\nQuery: {text}\nAnswer: ",
    "dutch label": "Gevonden documenten:\n\n{passages}\n\nVraag: {text}",
    "trailing": "{text}\n\n<environment_details>\n{passages}\n</environment_details>",
    "bare": "{passages}\n\n{text}",
}


def long_reply(text):
    """Too long to stay whole in an outline, with `text` beyond the reach of its label."""
    padding = " ".join(f"Point {number} needs no comment." for number in range(30))
    return f"Let me go through what I know about this, one point at a time. {text} {padding}"


def wrapping(name):
    return lambda text, seed: WRAPPERS[name].format(text=text, passages=prose(12, seed))
