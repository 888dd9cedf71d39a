"""The measure `session`: real coding agents' sessions, with an agent that reads again what an edit lacks."""

import asyncio
import json
import re
import uuid
from collections import Counter, defaultdict
from functools import lru_cache, partial

from bench.yardstick.measures import Bills
from bench.yardstick.messages import calls_of, parts_of

# Seconds. A little more than the `cache_ttl` that config.yaml gives the model `expiring`.
PAUSE = 3.2
MOST_REREADS = 2
SHORTEST_LINE = 20
# An identifier of eight characters or more, in camelCase or snake_case.
NAME = re.compile(r"\b(?=\w*(?:[a-z][A-Z]|[A-Za-z]_[A-Za-z]))\w{8,}")
# What tools put before a line of a file: its number, with or without a path, or a diff's mark.
GUTTER = re.compile(r"^\s*(?:[\w./-]+[:-])?\d+[→\t:-]|^[+-]")


async def session(client, sessions):
    bills = Bills(client)
    counts = Counter()
    for each in sessions:
        counts += await _replay(client, each, bills.open())
    return {
        "requests": counts["requests"],
        **bills.figures(),
        "forwarded": bills.forwarded(),
        "edits": counts["edits"],
        "edits_in_view": round(1 - counts["blind edits"] / max(counts["edits"], 1), 3),
        "rereads": counts["rereads"],
        "names_in_view": round(counts["names in view"] / max(counts["names"], 1), 3),
    }


async def _replay(client, session, direct):
    forward = partial(client.forwarded, budget=client.options.budget)
    # It stands for the client's own prompt and tool definitions, which the logs leave out.
    prompt = f"You are a coding agent ({uuid.uuid4().hex[:8]})." + " word" * session["prefix"]
    system = {"role": "system", "content": prompt}
    source = session["messages"]
    history = [system]
    counts = Counter()
    for index, message in enumerate(source):
        if message["role"] == "assistant" and history[-1]["role"] != "assistant":
            if index in session["expired"] and client.options.model == "expiring":
                direct.expire()
                client.provider.meter.expire()
                await asyncio.sleep(PAUSE)
            direct.charge([system, *source[:index]])
            client.provider.reply = message
            counts += await _request(forward, history, message)
        history.append(message)
    return counts


async def _request(forward, history, reply):
    """Adds to `history` the rounds in which the agent reads again."""
    got = await forward(history)
    names = _names_in_view(reply, history, got)
    counts = Counter({"requests": 1, "names": len(names), "names in view": names.count(True)})
    needed = _shown(_lines_to_replace(reply), history)
    missing = needed - _shown(needed, got)
    if needed:
        counts["edits"] += 1
    if missing:
        counts["blind edits"] += 1
    while missing and counts["rereads"] < MOST_REREADS:
        history += _reread(missing, history)
        missing = needed - _shown(needed, await forward(history))
        counts["rereads"] += 1
    return counts


def _lines_to_replace(reply):
    """The lines that the reply's edits must quote exactly."""
    quoted = []
    for call in calls_of(reply):
        text = call["function"]["arguments"]
        if call["function"]["name"] == "apply_patch":
            quoted += [line[1:] for line in _decoded(text).splitlines() if line.startswith((" ", "-"))]
        elif '"old' in text:
            arguments = json.loads(text)
            quoted += (arguments.get("old_string") or arguments.get("oldText") or "").splitlines()
    return {line for line in _lines_of("\n".join(quoted)) if len(line) >= SHORTEST_LINE}


def _names_in_view(reply, history, got):
    """For each identifier that the reply takes from the history: whether a whole line that has it arrived."""
    used = {name for part in parts_of(reply) for name in _lines_by_name(part)}
    sources = defaultdict(set)
    for part in _parts(history):
        for name in used & _lines_by_name(part).keys():
            sources[name].update(_lines_by_name(part)[name])
    arrived = _shown(set().union(*sources.values()), got)
    return [not lines.isdisjoint(arrived) for lines in sources.values()]


def _reread(missing, history):
    """A new round that brings back the earlier message with most of the missing lines."""
    source = max(reversed(history), key=lambda message: len(_shown(missing, [message])))
    calls = (call for message in history for call in calls_of(message))
    repeated = (call["function"] for call in calls if call["id"] == source.get("tool_call_id"))
    function = next(repeated, {"name": "Read", "arguments": "{}"})
    call = {"id": f"call_{uuid.uuid4().hex[:12]}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "\n".join(map(_decoded, parts_of(source)))},
    ]


def _shown(lines, messages):
    return {line for part in _parts(messages) for line in _lines_of(part) & lines}


def _parts(messages):
    return [part for message in messages for part in parts_of(message)]


@lru_cache(maxsize=50_000)
def _lines_of(part):
    """Without line numbers, diff marks and indentation."""
    return frozenset(GUTTER.sub("", line).strip() for line in _decoded(part).splitlines())


@lru_cache(maxsize=50_000)
def _lines_by_name(part):
    found = {}
    for line in _lines_of(part):
        for name in NAME.findall(line):
            found.setdefault(name, []).append(line)
    return found


def _decoded(part):
    """A call's arguments as plain text."""
    try:
        return "\n".join(strings(json.loads(part))) if part.startswith("{") else part
    except ValueError:
        return part


def strings(value):
    """Every string in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings(inner)
