"""Times the audit's writer and everything that reads the log or a conversation file.

    python -m bench.audit

The log is made of the records of real plans for a 100k-token conversation as it grows, repeated with new ids, times
and names. Commands are timed whole, from the start of their process; each figure is the median of three runs.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

from bench.suites import add_suites_option, read_suite
from gateway import jsonio
from gateway.apis import CHAT
from gateway.audit.log import DAY, FILE_BYTES, AuditLog
from gateway.config.policy import load_policy
from gateway.config.settings import AuditSettings
from gateway.models.model import Model, PromptCache, Usage
from gateway.pruner import Options, Pruner
from gateway.state.memory import NoStore
from tests.audit.parts import facts
from tests.servers import running_gateway, winnow

RUNS = 3
MODEL = Model(10**6, price=1.0, cache=PromptCache(0.1, 1.25))
PRICE = {"input": 1.0, "cache_read": 0.1, "cache_write": 1.25}
CONFIG = {"models": {"m": {"base_url": "http://127.0.0.1:9/v1", "price": PRICE, "context_window": 10**6}}}


def real_records(home, messages):
    """The record of each turn, with how many messages it had."""
    pruner, policy = Pruner(NoStore(), home / "cache"), load_policy("auto", home)
    whole = CHAT.parse(json.dumps({"model": "m", "messages": messages}).encode())
    for length in (index + 1 for index, message in enumerate(messages) if message["role"] == "user"):
        pruned = pruner.plan(replace(whole, messages=whole.messages[:length]), Options(policy, MODEL, time=length))
        prompt, cached = pruned.plan.tokens, pruned.ledger.shared(pruned.plan)[1]
        reported = {
            "prompt_tokens": prompt,
            "completion_tokens": 200,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        usage = Usage(prompt, cached, None, reported)
        bill = pruner.settle(pruned, usage)
        planned = {"conversation": pruned.conversation, "plan": pruned.plan, "policy": "auto", "usage": usage}
        yield length, facts(cost=bill.cost, cost_without=bill.cost_without, client="key-0123456789ab", **planned)


def write_log(folder, samples, count):
    """Gives the oldest record's id, and the log's size."""
    folder.mkdir(parents=True)
    rng, records, began, size = random.Random(0), [record for _, record in samples], time.time() - 20 * DAY, 0
    per_file = FILE_BYTES * len(records) // sum(len(jsonio.dumps(each)) for each in records)
    for start in range(0, count, per_file):
        with (folder / f"{start}.jsonl").open("wb") as file:
            for number in range(start, min(start + per_file, count)):
                each = records[number % len(records)]
                each.time = datetime.fromtimestamp(began + 20 * DAY * number / count, UTC).isoformat()[:23] + "Z"
                each.request_id, each.model = f"{number:024x}", f"model-{rng.randrange(8)}"
                each.ttft_ms, each.overhead_ms = round(rng.lognormvariate(6, 0.5), 2), round(rng.uniform(1, 5), 2)
                size += file.write(jsonio.dumps(each) + b"\n")
    return f"{0:024x}", size


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def show(name, action, used=lambda: sum(os.times()[2:4]), runs=RUNS):
    """`used` gives the processor time so far of whatever does the work."""
    before, wall = used(), statistics.median(seconds(action) for _ in range(runs))
    print(f"{name:<64}{wall:8.2f} s {(used() - before) / runs:8.2f} s of CPU", flush=True)


def time_writing(home, samples):
    log = AuditLog(AuditSettings(), home / "written")
    terminal, quiet = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 2)
    for name, chosen in (("short conversations", samples[:5]), ("the longest conversations", samples[-50:])):
        times = [seconds(lambda record=record: log.write(record)) for _, record in chosen * (2000 // len(chosen))]
        name = f"write a record, {name} (to {chosen[-1][0]} messages)"
        print(f"{name:<64}{statistics.median(times) * 1e6:8.0f} µs")
    log.close()
    os.dup2(terminal, 2)


def time_dashboard(home):
    with running_gateway(home, CONFIG) as gateway, httpx.Client(base_url=gateway.url, timeout=60) as client:

        def load():
            client.get("/dashboard").raise_for_status()
            newest = client.get("/dashboard/data", params={"hours": 720}).json()["recent"][0]
            client.get(f"/dashboard/requests/{newest['request_id']}").raise_for_status()

        def used():
            return sum(psutil.Process(gateway.process.pid).cpu_times()[:2])

        show("dashboard, 100,000 records, first load", load, used, runs=1)
        show("dashboard, 100,000 records", load, used)


def main(suites, home):
    def command(*args):
        env = {**os.environ, "WINNOW_HOME": str(home), "WINNOW_CONFIG": str(home / "config.yaml")}
        return lambda: subprocess.run(winnow(*args), env=env, check=True, capture_output=True)

    messages = read_suite(suites, "longmemeval", 1)[0]["messages"]
    samples = list(real_records(home, messages))
    time_writing(home, samples)
    write_log(home / "audit", samples, 100_000)
    time_dashboard(home)
    for count in (1000, 1_000_000):
        oldest, size = write_log(home / str(count), samples, count)
        show(f"report, {count:,} records ({size / 1e6:,.0f} MB)", command("report", home / str(count)))
        show(f"explain, the oldest of {count:,} records", command("explain", oldest, home / str(count)))
    for length, record in (samples[4], samples[-1]):
        file, size = home / "request.json", f"{record.tokens_in:,} tokens"
        file.write_text(json.dumps({"model": "m", "messages": messages[:length]}))
        show(f"prune, {size}", command("prune", file))
        for policy in ("auto", "dycp", "acm", "recent") if record is samples[-1][1] else ("auto",):
            show(f"replay, {size}, {policy} beside off", command("replay", file, "--policy", policy))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_suites_option(parser)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().suites, Path(scratch))
