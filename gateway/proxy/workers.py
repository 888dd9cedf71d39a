"""Listening on a port, in one process or in several."""

import ctypes
import errno
import gc
import logging
import math
import multiprocessing
import os
import platform
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors.multiprocess import Multiprocess, Process

from gateway.audit.sharing import shared_metrics
from gateway.config.settings import Config, home, load_config
from gateway.errors import ConfigError
from gateway.proxy.access import Access

# Longer than the idle time of clients' pools and of load balancers, so that they close first and no request is reset.
KEEP_ALIVE = 125
# Seconds before a worker that does not answer its supervisor is replaced. Loading a model can hold it that long.
WORKER_SILENCE = 60
# While a thread works on a large request, this is what each step of a small one may wait. Python's own is 5 ms.
SWITCH_INTERVAL = 0.0005
# New objects between collections. At Python's own 700, one unseen history sets off a dozen.
GC_THRESHOLD = 20_000
OPEN_FILES = 65_536

# glibc's M_ARENA_MAX: by default each thread gets a heap that keeps its peak size, though they take turns anyway.
# M_MMAP_THRESHOLD and M_TRIM_THRESHOLD: a request's buffers are reused, not given back and faulted in again.
_MALLOC = {-8: 1, -3: 2**22, -1: 2**24}


def serve(path: Path | None, host: str, port: int, workers: int) -> None:
    _allow_many_sockets()
    config = load_config(path)
    listener = _listen(config, host, port)
    address, port = listener.getsockname()[:2]
    greeting = _greeting(config, address, port, workers)
    settings = uvicorn.Config(
        partial(_application, config.path, address, None if workers > 1 else greeting),
        factory=True,
        workers=workers,
        lifespan="on",
        ws="none",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_worker_healthcheck=WORKER_SILENCE,
    )
    if workers == 1:
        with suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])
    else:
        with shared_metrics():
            _Workers(settings, listener, greeting).run()


class _Workers(Multiprocess):
    """Starts one worker ahead of the rest, so that what stops them all is reported once."""

    def __init__(self, settings: uvicorn.Config, listener: socket.socket, greeting: str) -> None:
        super().__init__(settings, [listener])
        self._greeting = greeting

    def init_processes(self) -> None:
        while len(self.processes) < self.processes_num:
            self.processes.append(worker := Process(self.config, self.sockets))
            worker.start()
            if len(self.processes) == 1 and not worker.wait_until_ready(math.inf):
                sys.exit(worker.exitcode)
        print(self._greeting, file=sys.stderr)

    def terminate_all(self) -> None:
        # While any process has the port open, new connections wait there instead of being refused.
        self.sockets[0].close()
        super().terminate_all()


def _stop_with(supervisor: multiprocessing.process.BaseProcess) -> None:
    """A worker whose supervisor was killed would keep the port from the next start."""
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _application(path: Path, address: str, greeting: str | None) -> ASGIApp:
    """Runs in each worker. Only a lone one has a `greeting`."""
    logging.basicConfig(format="winnow: %(message)s", level=logging.WARNING)
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)
    if supervisor := multiprocessing.parent_process():
        threading.Thread(target=_stop_with, args=[supervisor], daemon=True).start()
    sys.setswitchinterval(SWITCH_INTERVAL)
    # What is made at start stays to the end, so the collector need never look at it.
    gc.disable()
    from gateway.proxy.app import Gateway

    def ready() -> None:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()
        if greeting:
            print(greeting, file=sys.stderr)

    return Gateway(load_config(path), address, workers=not greeting, ready=ready)


def _listen(config: Config, host: str, port: int) -> socket.socket:
    try:
        family, *_, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        Access(config, str(where[0]))
        return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code in (errno.EADDRINUSE, errno.EACCES):
            problem = "is already in use" if code == errno.EADDRINUSE else "needs privileges"
            raise ConfigError(f"Port {port} on {host} {problem}. Choose another with --port.") from None
        raise ConfigError(f"{host!r} is no address of this machine. Choose another with --host.") from None


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES if hard < 0 else hard), hard))


def _greeting(config: Config, address: str, port: int, workers: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    reach = " on every interface" if host != address else ""
    return (
        f"Winnow is listening{reach}{f' with {workers} workers' if workers > 1 else ''}. Ctrl+C stops it.\n"
        f"  base URL   {url}/v1\n"
        f"  dashboard  {url}/dashboard\n"
        f"  config     {config.path}\n"
        f"  data       {home()}"
    )
