"""The largest requests that the gateway takes: how long each waits, the memory it needs, and how long it holds others.

python -m bench.largest [--deadline 10s] [SHAPE ...]
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from harness.calls import ask, post
from harness.largest import SHAPES, accepting, peak_memory
from harness.servers import running_gateway
from harness.upstreams import chat_upstream


def measure(gateway, body):
    """The response, and the slowest answer to /health meanwhile."""
    slowest = 0.0
    with ThreadPoolExecutor(1) as pool, httpx.Client(base_url=gateway.url, trust_env=False, timeout=60) as client:
        client.get("/health")
        response = pool.submit(post, gateway, body)
        while not response.done():
            began = time.perf_counter()
            client.get("/health")
            slowest = max(slowest, time.perf_counter() - began)
            time.sleep(0.005)
    return response.result(), slowest


def main(names, deadline, home):
    (home / "mine.yaml").write_text(f"{{extends: auto, deadline: {deadline}}}")
    print("request                   MB  status  fallback  seconds  of CPU  peak MB  /health ms")
    with chat_upstream(accepting) as upstream:
        route = {"base_url": upstream.url, "context_window": "200k", "policy": "mine.yaml"}
        for name in names:
            body = SHAPES[name]()
            with running_gateway(home, {"models": {"model": route}}) as gateway:
                # The first long request waits for the word table.
                while "x-winnow-fallback" in ask(gateway, [{"role": "user", "content": "Hello. " * 5000}]).headers:
                    pass
                process = psutil.Process(gateway.process.pid)
                before = sum(process.cpu_times()[:2])
                response, slowest = measure(gateway, body)
                used = sum(process.cpu_times()[:2]) - before
                line = gateway.audit_of(response)
                print(
                    f"{name:<22}{len(body) / 1e6:6.1f}{line['status']:8}{line['fallback'] or '':>10}"
                    f"{line['duration_ms'] / 1000:9.2f}{used:8.2f}"
                    f"{peak_memory(gateway) / 1e6:9.0f}{slowest * 1000:12.0f}",
                    flush=True,
                )
            upstream.reset()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--deadline", default="10s")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.shapes, arguments.deadline, Path(folder))
