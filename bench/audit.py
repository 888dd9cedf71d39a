"""Times the audit's writer and everything that reads the log or a conversation file.

    python -m bench.audit

The log is made of the records of real plans for a 100k-token conversation as it grows, repeated with new ids, times
and names. Commands are timed whole, from the start of their process; each figure is the median of three runs.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from bench.suites import add_suites_option, read_suite
from gateway import jsonio
from gateway.apis import CHAT
from gateway.audit.log import DAY, FILE_BYTES, AuditLog
from gateway.audit.record import timestamp
from gateway.config.policy import load_policy
from gateway.config.settings import AuditSettings
from gateway.models.model import Model, PromptCache, Usage
from gateway.pruner import Options, Pruner
from gateway.state.memory import NoStore
from harness.records import facts
from harness.servers import running_gateway, winnow

RUNS = 3
SESSION_LENGTH = 20
MODEL = Model(10**6, price=1.0, cache=PromptCache(0.1, 1.25))
PRICE = {"input": 1.0, "cache_read": 0.1, "cache_write": 1.25}
CONFIG = {"models": {"m": {"base_url": "http://127.0.0.1:9/v1", "price": PRICE, "context_window": 10**6}}}


def real_records(home, messages):
    """The record of each turn, with how many messages it had."""
    pruner = Pruner(NoStore(), home / "cache")
    policy = load_policy("auto", home)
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
    rng = random.Random(0)
    records = [record for _, record in samples]
    began = time.time() - 20 * DAY
    size = 0
    per_file = FILE_BYTES * len(records) // sum(len(jsonio.dumps(each)) for each in records)
    for start in range(0, count, per_file):
        with (folder / f"{start}.jsonl").open("wb") as file:
            for number in range(start, min(start + per_file, count)):
                each = records[number % len(records)]
                each.time = timestamp(began + 20 * DAY * number / count)
                each.request_id = hashed(number)
                each.session = hashed(number // SESSION_LENGTH)[:12]
                each.model = f"model-{rng.randrange(8)}"
                each.ttft_ms = round(rng.lognormvariate(6, 0.5), 2)
                each.overhead_ms = round(rng.uniform(1, 5), 2)
                size += file.write(jsonio.dumps(each) + b"\n")
    return hashed(0), size


def hashed(number):
    """As hard to compress as a real id."""
    return hashlib.sha256(str(number).encode()).hexdigest()[:24]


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


def time_dashboard(home, count, oldest, sample):
    with running_gateway(home, CONFIG) as gateway, httpx.Client(base_url=gateway.url, timeout=120) as client:
        process = psutil.Process(gateway.process.pid)

        def get(path, **params):
            return client.get(f"/dashboard{path}", params=params).raise_for_status()

        def load(**view):
            get("")
            get("/data", hours=720, mode="live", **view)
            get("/requests", hours=720, mode="live")

        def load_after_a_request():
            with max((home / "audit").iterdir(), key=os.path.getmtime).open("ab") as file:
                file.write(jsonio.dumps(sample) + b"\n")
            load()

        def search(words):
            assert get("/requests", q=words).json()["rows"]

        def used():
            return sum(process.cpu_times()[:2])

        name = f"dashboard, {count:,} records"
        memory = process.memory_info().rss
        show(f"{name}, first load", load, used, runs=1)
        show(f"{name}, refresh after a request", load_after_a_request, used)
        show(f"{name}, by session", lambda: load(by="session"), used)
        show(f"{name}, search for a part of an id", lambda: search(oldest[:8]), used)
        show(f"{name}, search for a model", lambda: search("model-3"), used)
        show(f"{name}, the last page", lambda: get("/requests", page=count // 25), used)
        show(f"{name}, open the oldest request", lambda: get(f"/requests/{oldest}"), used)
        print(f"{name + ', memory':<64}{(process.memory_info().rss - memory) / 1e6:8.0f} MB")


def main(suites, home, most):
    def command(*args):
        env = {**os.environ, "WINNOW_HOME": str(home), "WINNOW_CONFIG": str(home / "config.yaml")}
        return lambda: subprocess.run(winnow(*args), env=env, check=True, capture_output=True)

    messages = read_suite(suites, "longmemeval", 1)[0]["messages"]
    samples = list(real_records(home, messages))
    time_writing(home, samples)
    for count in (1000, most):
        oldest, size = write_log(home / "audit", samples, count)
        time_dashboard(home, count, oldest, samples[-1][1])
        show(f"report, {count:,} records ({size / 1e6:,.0f} MB)", command("report"))
        show(f"explain, the oldest of {count:,} records", command("explain", oldest))
        shutil.rmtree(home / "audit")
    for length, record in (samples[4], samples[-1]):
        file, size = home / "request.json", f"{record.tokens_in:,} tokens"
        file.write_text(json.dumps({"model": "m", "messages": messages[:length]}))
        show(f"prune, {size}", command("prune", file))
        for policy in ("auto", "dycp", "acm", "recent") if record is samples[-1][1] else ("auto",):
            show(f"replay, {size}, {policy} beside off", command("replay", file, "--policy", policy))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_suites_option(parser)
    parser.add_argument("--records", type=int, default=1_000_000, help="in the large log")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.suites, Path(scratch), arguments.records)
