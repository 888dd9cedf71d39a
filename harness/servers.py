"""Real servers on loopback: the gateway as users start it, and upstreams for it to call."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml
from aiohttp import web


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def eventually(check, seconds=60):
    """The first true value of `check()`."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


@contextmanager
def serving(app, ssl_context=None):
    """Runs an aiohttp application in a thread, and gives its URL."""
    loop, runner, port = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.2), free_port()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, ssl_context=ssl_context).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@dataclass
class Gateway:
    url: str
    home: Path
    process: subprocess.Popen

    def output(self):
        return (self.home / "output.txt").read_text()

    def audit(self):
        lines = [line for path in self.home.glob("audit/*.jsonl") for line in path.read_bytes().split(b"\n")[:-1]]
        return sorted(map(json.loads, lines), key=lambda line: line["time"])

    def audit_of(self, response):
        """The line for an HTTP response. It is written just after the response ends."""
        request_id = response.headers["x-winnow-request-id"]
        return eventually(lambda: [line for line in self.audit() if line["request_id"] == request_id])[0]

    def is_up(self):
        assert self.process.poll() is None, self.output()
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False


def winnow(*args):
    return [sys.executable, "-m", "gateway", *map(str, args)]


def running_gateway(home, config, *args, env=None):
    """`winnow serve` in a process of its own. `config` is what config.yaml holds, and names only loopback hosts."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return running(home, winnow("serve", "--config", home / "config.yaml", *args), {**os.environ, **(env or {})})


@contextmanager
def running(home, command, env, cwd=None):
    """`command` serves, and is given a free port."""
    port, environment = free_port(), {**env, "WINNOW_HOME": str(home)}
    with (home / "output.txt").open("ab") as output:
        process = subprocess.Popen([*command, f"--port={port}"], env=environment, cwd=cwd, stdout=output, stderr=output)
    gateway = Gateway(f"http://127.0.0.1:{port}", home, process)
    try:
        eventually(gateway.is_up, 180)
        yield gateway
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()
