"""The gateways that speed is compared across. All forward to the yardstick's upstream, whose port is fixed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.suites import SHARED
from tests.servers import eventually, free_port, is_listening, winnow


@dataclass
class Peer:
    url: str
    process: subprocess.Popen
    started: float

    def megabytes(self):
        """Resident."""
        own = psutil.Process(self.process.pid)
        return sum(process.memory_info().rss for process in (own, *own.children(recursive=True))) / 1e6


def parser(description):
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--shared", type=Path, default=SHARED, help="the folder that holds yardstick/ and suites/")
    return options


@contextmanager
def _serving(command, cwd=None, **env):
    port, started = free_port(), time.perf_counter()
    with tempfile.TemporaryFile() as output:
        command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(command, cwd=cwd, env={**os.environ, **env}, stdout=output, stderr=output)
        try:
            eventually(lambda: is_listening(port) or process.poll() is not None, 120)
            if process.poll() is not None:
                output.seek(0)
                sys.exit(output.read().decode())
            yield Peer(f"http://127.0.0.1:{port}/v1", process, started)
        finally:
            process.terminate()
            process.wait()


def floor(shared):
    return _serving([sys.executable, "-m", "uvicorn", "floor:app", "--no-access-log"], shared / "yardstick")


def litellm(shared, program):
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_OFFLINE_MODE": "true"}
    return _serving([program, "--config", shared / "yardstick" / "litellm.yaml"], **offline)


def gateway(shared, home, config=None, **env):
    """Winnow with its defaults: one worker, and the audit log and the disk cache on."""
    command = winnow("serve", "--config", config or shared / "yardstick" / "config.yaml")
    return _serving(command, WINNOW_HOME=str(home), **env)


def yardstick(shared, peer, arguments):
    command = [sys.executable, shared / "yardstick" / "yardstick.py", *arguments.split(), "--url", peer.url]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def table(*headings):
    print()
    row(*headings)
    print("|---" * len(headings) + "|")
