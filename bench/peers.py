"""The gateways that benchmarks compare. All forward to the yardstick's provider, whose port is fixed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from bench.suites import add_suites_option
from bench.yardstick import GATEWAY_CONFIG, LITELLM_CONFIG
from harness.servers import eventually, free_port, is_listening, winnow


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
    add_suites_option(options)
    return options


@contextmanager
def _serving(command, **variables):
    port = free_port()
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    started = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, env={**os.environ, **variables}, stdout=output, stderr=output)
        try:
            eventually(lambda: is_listening(port) or process.poll() is not None, 120)
            if process.poll() is not None:
                output.seek(0)
                sys.exit(output.read().decode())
            yield Peer(f"http://127.0.0.1:{port}/v1", process, started)
        finally:
            process.terminate()
            process.wait()


def floor():
    return _serving([sys.executable, "-m", "uvicorn", "bench.yardstick.floor:app", "--no-access-log"])


def litellm(program):
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_OFFLINE_MODE": "true"}
    return _serving([program, "--config", LITELLM_CONFIG], **offline)


def gateway(home, config=GATEWAY_CONFIG, **variables):
    """Winnow with its defaults: one worker, and the audit log and the disk cache on."""
    return _serving(winnow("serve", "--config", config), WINNOW_HOME=str(home), **variables)


def yardstick_command(suites, url, arguments):
    return [sys.executable, "-m", "bench.yardstick", *arguments.split(), "--suites", suites, "--url", url]


def yardstick(suites, peer, arguments):
    return json.loads(subprocess.check_output(yardstick_command(suites, peer.url, arguments)))


def row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def table(*headings):
    print()
    row(*headings)
    print("|---" * len(headings) + "|")
