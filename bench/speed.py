"""The time that Winnow adds, as a multiple of what the floor adds, in one run on an idle machine.

    python -m bench.speed --litellm PATH/bin/litellm

The LiteLLM proxy needs an environment of its own, with `litellm[proxy]==1.108.22`.
"""

import asyncio
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import orjson

from bench import peers
from bench.peers import row, table
from bench.suites import read_suite
from bench.traffic import encoded, traffic, turns, unseen
from bench.yardstick import DIRECT
from bench.yardstick.messages import calls_of, has_json_arguments, tokens
from harness.formats import as_api
from harness.servers import winnow

SIZES = {"short": "locomo --messages 4", "22k": "locomo", "108k": "longmemeval --limit 20"}
VARIANTS = {
    "": "",
    ", streamed": "--stream",
    ", cached": "--model cached",
    ", cached, streamed": "--model cached --stream",
}
AGENT_TOKENS = 150_000
TIMED_TURNS = 30


def against(milliseconds, floor):
    return f"{milliseconds:.2f} ({milliseconds / floor:.1f}×)"


def latency(options, peer, arguments, rounds):
    """The median of each figure over several runs."""
    command = f"latency {arguments} --requests {options.requests}"
    runs = [peers.yardstick(options.suites, peer, command) for _ in range(rounds)]
    if faults := [run["faults"] for run in runs if run["faults"]]:
        raise SystemExit(f"{arguments}: {faults}")
    return {
        "p50": statistics.median(run["added_warm"]["p50_ms"] for run in runs),
        "p95": statistics.median(run["added_warm"]["p95_ms"] for run in runs),
        "unseen": statistics.median(run["added_cold"]["p50_ms"] for run in runs),
        "rate": statistics.median(run["requests_per_s"] for run in runs),
    }


def chats(options, floor, gateway, litellm):
    table("case", "floor p50", "p50", "p95", "unseen p50", "requests/s", "LiteLLM p50", "LiteLLM requests/s")
    for size in options.sizes:
        variants = {"": ""} if size == "short" else VARIANTS
        for variant, flags in variants.items():
            arguments = f"{SIZES[size]} {flags}"
            least = latency(options, floor, arguments, options.rounds)
            ours = latency(options, gateway, arguments, options.rounds)
            times = [against(ours[name], least["p50"]) for name in ("p50", "p95")]
            times.append(against(ours["unseen"], least["unseen"]))
            rates = [f"{ours['rate']:.0f}", "", ""]
            if litellm:
                theirs = latency(options, litellm, arguments, 1)
                rates = [f"{ours['rate']:.0f} ({ours['rate'] / theirs['rate']:.1f}×)", theirs["p50"], theirs["rate"]]
            row(size + variant, least["p50"], *times, *rates)


def agent_requests(session):
    """The session's last requests as Claude Code would send them. No gateway has seen their text.

    Logs leave out the tools' definitions, so each tool gets a schema of its arguments, and the descriptions fill the
    room that the real ones took.
    """
    arguments = {}
    for call in (call["function"] for message in session["messages"] for call in calls_of(message)):
        arguments.setdefault(call["name"], {}).update(orjson.loads(call["arguments"]))
    description = "word " * (session["prefix"] // len(arguments))
    tools = []
    for name, given in arguments.items():
        schema = {"type": "object", "properties": {argument: {} for argument in given}}
        tools.append({"name": name, "description": description, "parameters": schema})

    messages = unseen([{"role": "system", "content": "You are a coding agent."}, *session["messages"]])
    ends = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    bodies = []
    for end in [end for end in ends if messages[end - 1]["role"] != "assistant"][-TIMED_TURNS:]:
        body = as_api("messages", messages[:end], tools, "cached")
        for message in body["messages"]:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        body["messages"][-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        bodies.append(orjson.dumps(body))
    return bodies


async def agent(client, options, floor, gateway):
    def size(session):
        return session["prefix"] + tokens(session["messages"])

    sessions = read_suite(options.suites, "sessions", half="report")
    session = min(filter(has_json_arguments, sessions), key=lambda each: abs(size(each) - AGENT_TOKENS))

    async def added(peer):
        cold = []
        warm = []
        for _ in range(options.rounds):
            first, *later = agent_requests(session)
            cold.append(await client.added_ms(peer.url, [first], "/messages"))
            warm.append(await client.added_ms(peer.url, later, "/messages"))
        return statistics.median(warm), statistics.median(cold)

    name = f"agent session, {size(session) / 1000:.0f}k tokens, Messages"
    for case, least, ours in zip(("next turn", "unseen"), await added(floor), await added(gateway), strict=True):
        row(f"{name}, {case}", least, against(ours, least))


async def asked_again(client, options, floor, gateway):
    """The model's first reply asks for an old message, so the gateway plans and calls twice."""
    conversation = read_suite(options.suites, "longmemeval", 1, "report")[0]
    history = unseen(conversation["messages"])
    questions = [f"{conversation['probes'][0]['question']} ({turn})" for turn in range(TIMED_TURNS)]
    first, *bodies = [encoded(messages) for messages in turns(history, questions)]
    await client.seconds(gateway.url, first)
    old_replies = [index for index, message in enumerate(history) if message["role"] == "assistant"]
    added = []
    for body, wanted in zip(bodies, old_replies[::3], strict=False):
        direct = await client.seconds(DIRECT, body)
        client.replies.append(f"<recall>{wanted}</recall>")
        added.append(await client.seconds(gateway.url, body) - direct)
        if b"recall>" in client.heard:
            raise SystemExit("The gateway relayed the model's ask, and did not call again.")
    least = await client.added_ms(floor.url, bodies)
    row("108k tokens, asked again (both calls, against one)", least, against(statistics.median(added) * 1000, least))


async def wrap_start(client, options, home):
    """Until the client runs, against the floor's time to its first answer. The client here only prints a line."""
    program = home / "claude"
    program.write_text("#!/bin/sh\necho started\n")
    program.chmod(0o700)
    environment = {**os.environ, "HOME": str(home), "WINNOW_HOME": str(home), "ANTHROPIC_BASE_URL": DIRECT}
    floors = []
    wraps = []
    for _ in range(options.rounds):
        with peers.floor() as floor:
            await client.seconds(floor.url, encoded([]))
            floors.append(time.perf_counter() - floor.started)
        wraps.append(seconds_to_first_line(winnow("wrap", program), environment))
    least = statistics.median(floors) * 1000
    row("start of `winnow wrap`", f"{least:.0f}", against(statistics.median(wraps) * 1000, least))


def seconds_to_first_line(command, environment):
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.readline():
            raise SystemExit(f"{' '.join(command)} failed.")
        return time.perf_counter() - started


async def other_cases(options, floor, gateway, home):
    table("case", "floor", "Winnow")
    async with traffic() as client:
        if "agent" in options.cases:
            await agent(client, options, floor, gateway)
        if "asked" in options.cases:
            await asked_again(client, options, floor, gateway)
        if "wrap" in options.cases:
            await wrap_start(client, options, home)


def main():
    cases = ["chats", "agent", "asked", "wrap"]
    parser = peers.parser(__doc__)
    parser.add_argument("--litellm", help="the LiteLLM proxy's program; without it, only the floor is compared")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case for the floor and Winnow")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="of the chats")
    parser.add_argument("--requests", type=int, default=100, help="timed in each run of a chat")
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        floor = stack.enter_context(peers.floor())
        gateway = stack.enter_context(peers.gateway(home))
        litellm = stack.enter_context(peers.litellm(options.litellm)) if options.litellm else None
        peers.yardstick(options.suites, gateway, "latency locomo --requests 10")
        print("Times are milliseconds.")
        if "chats" in options.cases:
            chats(options, floor, gateway, litellm)
        asyncio.run(other_cases(options, floor, gateway, home))
        print(
            f"\nResident MB: Winnow {gateway.megabytes():.0f}", f"LiteLLM {litellm.megabytes():.0f}" if litellm else ""
        )


if __name__ == "__main__":
    main()
