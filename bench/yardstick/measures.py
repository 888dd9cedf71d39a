"""The measures `recall`, `bill`, `needs` and `latency`. Each takes a client and a suite, and gives its figures."""

import asyncio
import json
import random
import re
import statistics
import time
import uuid
from collections import defaultdict
from functools import partial

from bench.yardstick import DIRECT
from bench.yardstick.client import make_unseen
from bench.yardstick.messages import calls_of, faults, flatten, text_of, tokens
from bench.yardstick.provider import Meter

REFERENCE = re.compile(r"[A-Za-z0-9][\w./-]*[_/\d][\w./-]*[A-Za-z0-9]")
SHORTEST_REFERENCE = 6
TURNS_A_PROBE = 8
CONVERSATIONS_AT_ONCE = 16


def mean(values):
    return round(statistics.mean(values), 3) if values else None


def means(groups):
    return {name: mean(values) for name, values in sorted(groups.items())}


def share_present(texts, got):
    prompt = flatten(got)
    return statistics.mean(" ".join(text.split()) in prompt for text in texts)


class Bills:
    """What each conversation cost through the gateway, and what it would have cost without one."""

    def __init__(self, client):
        self._client = client
        self._through = []
        self._direct = []

    def open(self):
        """Starts a conversation, and gives the meter for its direct calls."""
        model = self._client.options.model
        self._client.provider.meter = Meter(model)
        self._through.append(self._client.provider.meter)
        self._direct.append(Meter(model))
        return self._direct[-1]

    def discard(self):
        """Leaves out the conversation that was opened last."""
        self._through.pop()
        self._direct.pop()

    def figures(self):
        paid = [meter.bill for meter in self._through]
        direct = [meter.bill for meter in self._direct]
        worst = max(one / other for one, other in zip(paid, direct, strict=True))
        return {"bill": round(sum(paid) / sum(direct), 3), "worst_bill": round(worst, 3)}

    def forwarded(self):
        return round(sum(meter.tokens for meter in self._through) / sum(meter.tokens for meter in self._direct), 3)


async def recall(client, conversations):
    """Asks each probe after the whole history."""
    options = client.options
    client.provider.meter = Meter(options.model)
    by_kind = defaultdict(list)
    shares = []
    for conversation in conversations:
        history = conversation["messages"]
        for probe in conversation["probes"][:: options.every]:
            sent = client.as_sent([*history, {"role": "user", "content": probe["question"]}])
            budget = int(tokens(sent) * options.share) if options.share else None
            got = await client.forwarded(sent, budget)
            evidence = [text_of(history[index]) for index in probe["evidence"]]
            by_kind[probe["kind"]].append(share_present(evidence, got))
            shares.append(tokens(got) / tokens(sent))
    scores = [score for kind in by_kind.values() for score in kind]
    return {"probes": len(scores), "recall": mean(scores), "forwarded": mean(shares), "by_kind": means(by_kind)}


async def bill(client, conversations):
    """Sends each conversation turn by turn, with some of its probes along the way."""
    bills = Bills(client)
    scores = []
    requests = 0
    for conversation in conversations:
        direct = bills.open()
        make_unseen(conversation["messages"])
        for history, reply, needed in _exchanges(conversation):
            sent = client.as_sent(history)
            client.provider.reply = reply
            got = await client.forwarded(sent, tools=conversation.get("tools"))
            direct.charge(sent)
            requests += 1
            if needed:
                scores.append(share_present(needed, got))
    return {"requests": requests, **bills.figures(), "forwarded": bills.forwarded(), "recall": mean(scores)}


def _exchanges(conversation):
    """Each request that a client would have made, its reply, and the earlier texts that the reply needs."""
    source = conversation["messages"]
    due = _probes_by_place(conversation)
    history = []
    for index, message in enumerate([*source, None]):
        for probe in due[index]:
            history.append({"role": "user", "content": probe["question"]})
            reply = {"role": "assistant", "content": "Noted."}
            yield history, reply, [text_of(source[place]) for place in probe["evidence"]]
            history.append(reply)
        if message:
            if message["role"] == "assistant" and history and history[-1]["role"] != "assistant":
                yield history, message, _references(message, history)
            history.append(message)


def _probes_by_place(conversation):
    """A probe is asked at the start of some turn after its evidence, or at the end."""
    roles = [message["role"] for message in conversation["messages"]]
    turns = [index for index in range(1, len(roles)) if roles[index - 1 : index + 1] == ["assistant", "user"]]
    probes = conversation["probes"]
    step = max(1, len(probes) * TURNS_A_PROBE // max(1, len(turns)))
    rng = random.Random(conversation["id"])
    due = defaultdict(list)
    for probe in probes[::step]:
        later = [index for index in turns if index > max(probe["evidence"])]
        due[rng.choice([*later, len(roles)])].append(probe)
    return due


def _references(reply, history):
    """The paths and ids that the reply's calls take from the history."""
    found = {name for call in calls_of(reply) for name in REFERENCE.findall(call["function"]["arguments"])}
    used = [name for name in found if len(name) >= SHORTEST_REFERENCE]
    earlier = flatten(history) if used else ""
    return [name for name in used if name in earlier]


async def needs(client, cases):
    """Sends each situation's question to a model that asks for whatever it lacks."""
    provider = client.provider
    bills = Bills(client)
    first_pass = defaultdict(list)
    reached = []
    shares = []
    for case in cases:
        messages = case["messages"]
        direct = bills.open()
        make_unseen(messages)
        if client.options.turns:
            await _send_earlier_turns(client, case, direct)
        provider.answer = partial(_answer_or_ask, case, provider)
        provider.received.clear()
        status, _ = await client.post(client.encode(messages, tools=case.get("tools"), stream=client.options.stream))
        if status != 200 or _spoken(client.heard) != "OK.":
            client.faults[f"status {status}" if status != 200 else "the client did not get just the answer"] += 1
            bills.discard()
            continue
        calls = provider.received
        client.faults.update(fault for got in calls for fault in faults(messages, got))
        direct.charge(messages)
        first_pass[case["family"]].append(not _missing(case, calls[0]))
        reached.append(not _missing(case, calls[-1]))
        shares.append(tokens(calls[0]) / tokens(messages))
    return {
        "cases": len(reached),
        "first_pass": mean([passed for family in first_pass.values() for passed in family]),
        "reached": mean(reached),
        "forwarded": mean(shares),
        **bills.figures(),
        "by_family": means(first_pass),
    }


async def _send_earlier_turns(client, case, direct):
    messages = case["messages"]
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            client.provider.answer = lambda _, reply=message: reply
            await client.forwarded(messages[:index], tools=case.get("tools"))
            direct.charge(messages[:index])


def _missing(case, got):
    prompt = "\n".join(map(text_of, got))
    return [need for need in case["needs"] if need not in prompt]


def _answer_or_ask(case, provider, got):
    """A model that always knows which messages it lacks, and asks once if it has been told how."""
    holders = set()
    for need in _missing(case, got):
        holders.add(max(index for index, message in enumerate(case["messages"]) if need in text_of(message)))
    if holders and len(provider.received) == 1 and "<recall>" in flatten(got):
        return {"role": "assistant", "content": f"<recall>{' '.join(map(str, sorted(holders)))}</recall>"}
    return {"role": "assistant", "content": "OK."}


def _spoken(body):
    """A reply's text, streamed or not."""
    if not body.startswith(b"data:"):
        return text_of(json.loads(body)["choices"][0]["message"])
    events = [json.loads(line.removeprefix(b"data:")) for line in body.splitlines() if line.startswith(b"data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event.get("choices", []))


async def latency(client, conversations):
    """Times further turns of the first conversation, through the gateway and direct."""
    options = client.options
    questions = [probe["question"] for each in conversations for probe in each["probes"]] or ["What next?"]
    history = conversations[0]["messages"][: options.messages]

    def chat(messages, turns):
        """Consecutive requests of one conversation. A history that --messages cut short stays short."""
        bodies = []
        for turn in range(turns):
            question = {"role": "user", "content": f"{questions[turn % len(questions)]} ({uuid.uuid4().hex[:6]})"}
            bodies.append(client.encode([*messages, question], stream=options.stream))
            if not options.messages:
                messages = [*messages, question, client.provider.reply]
        return bodies

    async def timed(bodies, url=None):
        results = [await client.post(body, url) for body in bodies]
        client.faults.update(f"status {status}" for status, _ in results if status != 200)
        return [seconds for _, seconds in results]

    def unseen():
        salt = uuid.uuid4().hex[:6]
        return [{**message, "content": f"{salt} {message['content']}"} for message in history]

    await timed(chat(history, 5))
    bodies = chat(history, options.requests)
    direct = statistics.median(await timed(bodies, DIRECT))
    warm = await timed(bodies)

    lanes = [chat(unseen(), 1 + max(2, options.requests // 8)) for _ in range(CONVERSATIONS_AT_ONCE)]
    await timed([lane.pop(0) for lane in lanes])
    started = time.perf_counter()
    await asyncio.gather(*map(timed, lanes))
    rate = sum(map(len, lanes)) / (time.perf_counter() - started)

    cold = await timed([chat(unseen(), 1)[0] for _ in range(5)])
    return {
        "tokens": tokens(history),
        "direct_ms": round(direct * 1000, 2),
        "added_warm": _percentiles([seconds - direct for seconds in warm]),
        "added_cold": _percentiles([seconds - direct for seconds in cold]),
        "requests_per_s": round(rate, 1),
    }


def _percentiles(seconds):
    ordered = sorted(seconds)
    median = ordered[len(ordered) // 2]
    slow = ordered[int(len(ordered) * 0.95)]
    return {"p50_ms": round(median * 1000, 2), "p95_ms": round(slow * 1000, 2)}
