"""Listening on a port, in one process, or in several that a supervisor keeps alive and on the same settings."""

import ctypes
import errno
import gc
import logging
import multiprocessing
import os
import platform
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import TypeAlias

import uvicorn

from gateway.audit.metrics import shared_metrics
from gateway.config.settings import Config, home
from gateway.errors import ConfigError
from gateway.proxy.admission import Access
from gateway.proxy.reloading import Reload, Settings, SettingsFiles, on_hangup, reload_message

# Longer than the idle time of clients' pools and of load balancers, so that they close first and no request is reset.
KEEP_ALIVE = 125
# While a thread works on a large request, this is what each step of a small one may wait. Python's own is 5 ms.
SWITCH_INTERVAL = 0.0005
# New objects between collections. At Python's own 700, one unseen history sets off a dozen.
GC_THRESHOLD = 20_000
OPEN_FILES = 65_536

# glibc's M_ARENA_MAX: by default each thread gets a heap that keeps its peak size, though they take turns anyway.
# M_MMAP_THRESHOLD and M_TRIM_THRESHOLD: a request's buffers are reused, not given back and faulted in again.
_MALLOC = {-8: 1, -3: 2**22, -1: 2**24}

# A worker says this once it is ready, and then every `PULSE` seconds. Its only other words are the outcome of a
# reload: None, or what the problem was.
ALIVE = True
PULSE = 5.0
# Seconds before a silent worker is replaced. Loading a model can hold it that long.
SILENCE = 60.0
# A worker that could not start is tried again after this many seconds.
RESTART_PAUSE = 5.0
_TICK = 0.1

Pipe: TypeAlias = "Connection[object, object]"
Work: TypeAlias = Callable[[Settings, socket.socket, Pipe], None]


def serve(config_path: Path | None, keys_path: Path | None, host: str, port: int, workers: int) -> None:
    _allow_many_sockets()
    files = SettingsFiles(config_path, keys_path)
    config = files.current.config
    listener = _listen(config, host, port)
    address, port = listener.getsockname()[:2]
    greeting = _greeting(config, address, port, workers)
    if workers == 1:
        _serve_alone(files, listener, greeting)
    else:
        with shared_metrics():
            Supervisor(_serve_supervised, files, listener).run(workers, greeting)


def _serve_alone(files: SettingsFiles, listener: socket.socket, greeting: str) -> None:
    hangups: SimpleQueue[None] = SimpleQueue()
    on_hangup(lambda: hangups.put(None))

    def attend(reload: Reload) -> None:
        print(greeting, file=sys.stderr)
        while True:
            hangups.get()
            print(reload_message(files.reload(reload)), file=sys.stderr)

    _run(files.current, listener, attend, supervised=False)


def _serve_supervised(settings: Settings, listener: socket.socket, supervisor: Pipe) -> None:
    # A signal to the whole process group is the supervisor's to act on.
    on_hangup(lambda: None)
    _run(settings, listener, partial(_obey, supervisor), supervised=True)


def _run(settings: Settings, listener: socket.socket, attend: Callable[[Reload], None], supervised: bool) -> None:
    """One worker's life. Once it is ready, `attend` runs in a thread, with the means to give it new settings."""
    logging.basicConfig(format="winnow: %(message)s", level=logging.WARNING)
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)
    sys.setswitchinterval(SWITCH_INTERVAL)
    # What is made at start stays to the end, so the collector need never look at it.
    gc.disable()
    from gateway.proxy.app import Application

    def ready(reload: Reload) -> None:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()
        threading.Thread(target=attend, args=[reload], name="settings", daemon=True).start()

    options = uvicorn.Config(
        Application(settings.config, listener.getsockname()[0], supervised, ready),
        lifespan="on",
        ws="none",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(options).run([listener])


class Worker:
    """The supervisor's handle on one process."""

    def __init__(self, work: Work, settings: Settings, listener: socket.socket) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(settings, listener, theirs))
        self.process.start()
        theirs.close()
        self.ready = False
        self.outcomes: list[str | None] = []
        self._heard = time.monotonic()

    def listen(self) -> None:
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                message = self.pipe.recv()
                self._heard = time.monotonic()
                self.ready = True
                if message is not ALIVE:
                    self.outcomes.append(message)

    def is_lost(self) -> bool:
        silence = time.monotonic() - self._heard
        if self.process.is_alive():
            return self.ready and silence > SILENCE
        return self.ready or silence > RESTART_PAUSE


class Supervisor:
    def __init__(self, work: Work, files: SettingsFiles, listener: socket.socket) -> None:
        self._work = work
        self._files = files
        self._listener = listener
        self._workers: list[Worker] = []
        self._stopping = False
        self._reload_wanted = False

    def run(self, count: int, greeting: str) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_stop)
        on_hangup(self._on_hangup)
        try:
            self._start_first()
            if not self._stopping:
                self._workers += [self._new_worker() for _ in range(count - 1)]
                print(greeting, file=sys.stderr)
            while not self._stopping:
                self._tend()
        finally:
            self._stop()

    def _new_worker(self) -> Worker:
        return Worker(self._work, self._files.current, self._listener)

    def _start_first(self) -> None:
        """One starts ahead of the rest, so that what stops them all is reported once."""
        first = self._new_worker()
        self._workers.append(first)
        self._wait_for(first, lambda: first.ready)
        if not (first.ready or self._stopping):
            sys.exit(first.process.exitcode)

    def _tend(self) -> None:
        time.sleep(_TICK)
        for place, worker in enumerate(self._workers):
            worker.listen()
            if worker.is_lost() and not self._stopping:
                worker.process.kill()
                worker.process.join()
                worker.pipe.close()
                self._workers[place] = self._new_worker()
        if self._reload_wanted:
            self._reload_wanted = False
            print(reload_message(self._files.reload(self._offer_to_all)), file=sys.stderr)

    def _offer_to_all(self, settings: Settings) -> str | None:
        """Workers take the settings in turn, and all go back if one cannot."""
        for place, worker in enumerate(self._workers):
            problem = self._offer(worker, settings)
            if problem:
                for earlier in self._workers[:place]:
                    self._offer(earlier, self._files.current)
                return problem
        return None

    def _offer(self, worker: Worker, settings: Settings) -> str | None:
        """A worker that has died is no problem: the one that replaces it starts on the settings then in force."""
        with suppress(OSError):
            worker.pipe.send(settings)
        self._wait_for(worker, lambda: bool(worker.outcomes))
        return worker.outcomes.pop() if worker.outcomes else None

    def _wait_for(self, worker: Worker, condition: Callable[[], bool]) -> None:
        while not (condition() or self._stopping) and worker.process.is_alive():
            worker.pipe.poll(_TICK)
            worker.listen()

    def _stop(self) -> None:
        # While any process has the port open, new connections wait there instead of being refused.
        self._listener.close()
        for worker in self._workers:
            worker.process.terminate()
        for worker in self._workers:
            worker.process.join()

    def _on_stop(self, *_: object) -> None:
        self._stopping = True

    def _on_hangup(self) -> None:
        self._reload_wanted = True


def _obey(supervisor: Pipe, reload: Reload) -> None:
    """A worker's side of the pipe, for a thread of its own."""
    with suppress(EOFError, OSError):
        while True:
            supervisor.send(ALIVE)
            if supervisor.poll(PULSE):
                settings = supervisor.recv()
                assert isinstance(settings, Settings)
                supervisor.send(reload(settings))
    # A worker whose supervisor was killed would keep the port from the next start.
    os.kill(os.getpid(), signal.SIGTERM)


def _listen(config: Config, host: str, port: int) -> socket.socket:
    try:
        # IPv4 comes first.
        family, *_, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        # A config that is unsafe on this address is refused before the port opens.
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
    crew = f" with {workers} workers" if workers > 1 else ""
    return (
        f"Winnow is listening{reach}{crew}. Ctrl+C stops it.\n"
        f"  base URL   {url}/v1\n"
        f"  dashboard  {url}/dashboard\n"
        f"  config     {config.path}\n"
        f"  data       {home()}"
    )
