"""A gateway on a free port, for as long as a command needs one."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from gateway.config.settings import ADMIN_VARIABLE, CLIENTS_VARIABLE
from gateway.errors import WinnowError

HOST = "127.0.0.1"
# Seconds that a stopping gateway has to finish its requests and write its audit log.
GRACE = 15


@dataclass(frozen=True)
class Gateway:
    port: int
    output: Path
    """Its standard output, where audit records go under `audit.output: stdout` or `both`."""
    log: Path
    """Its standard error."""
    process: "subprocess.Popen[bytes]"

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def wait_until_ready(self) -> None:
        while not self._is_healthy():
            if self.process.poll() is not None:
                raise WinnowError(f"The gateway did not start:\n{self.log.read_text(errors='replace').strip()}")
            time.sleep(0.02)

    def _is_healthy(self) -> bool:
        with closing(HTTPConnection(HOST, self.port)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except OSError:
                return False


@contextmanager
def running_gateway(config: Path, folder: Path, environment: Mapping[str, str] = os.environ) -> Iterator[Gateway]:
    """`winnow serve` with this config, ready for requests. What it prints goes to files in `folder`."""
    with starting_gateway(config, folder, environment) as gateway:
        gateway.wait_until_ready()
        yield gateway


@contextmanager
def starting_gateway(config: Path, folder: Path, environment: Mapping[str, str] = os.environ) -> Iterator[Gateway]:
    """The same without the wait, so that several can start at once."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    output = folder / f"{port}.jsonl"
    log = folder / f"{port}.log"
    # It serves only the command that started it, which has no gateway key.
    inherited = {name: value for name, value in environment.items() if name not in (CLIENTS_VARIABLE, ADMIN_VARIABLE)}
    # -P: a folder called `gateway` in the working directory is not ours.
    command = [sys.executable, "-P", "-m", __name__, "serve", "--config", str(config), "--port", str(port)]
    with output.open("wb") as stdout, log.open("wb") as stderr:
        # In a session of its own, so that Ctrl+C at the terminal does not reach it.
        process = subprocess.Popen(
            command, env=inherited, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, start_new_session=True
        )
    try:
        yield Gateway(port, output, log, process)
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=GRACE)
        process.kill()


def _stop_with_parent() -> None:
    """Standard input ends when the parent closes it, and also when the parent is killed."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    from gateway.cli.main import main

    threading.Thread(target=_stop_with_parent, daemon=True).start()
    main()
