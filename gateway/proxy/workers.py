"""Listening on a port, in one process or in several."""

import ctypes
import errno
import gc
import logging
import platform
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import uvicorn

from gateway.audit.metrics import shared_metrics
from gateway.config.settings import Config, home
from gateway.errors import ConfigError
from gateway.proxy.access import Access
from gateway.proxy.reloading import Reload, Settings, SettingsFiles, on_hangup, report
from gateway.proxy.supervisor import Pipe, Supervisor, obey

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
            print(report(files.reload(reload)), file=sys.stderr)

    _run(files.current, listener, attend, supervised=False)


def _serve_supervised(settings: Settings, listener: socket.socket, supervisor: Pipe) -> None:
    # A signal to the whole process group is the supervisor's to act on.
    on_hangup(lambda: None)
    _run(settings, listener, partial(obey, supervisor), supervised=True)


def _run(settings: Settings, listener: socket.socket, attend: Callable[[Reload], None], supervised: bool) -> None:
    """One worker's life. Once it is ready, `attend` runs in a thread, with the means to give it new settings."""
    logging.basicConfig(format="winnow: %(message)s", level=logging.WARNING)
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)
    sys.setswitchinterval(SWITCH_INTERVAL)
    # What is made at start stays to the end, so the collector need never look at it.
    gc.disable()
    from gateway.proxy.app import Gateway

    def ready(reload: Reload) -> None:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()
        threading.Thread(target=attend, args=[reload], name="settings", daemon=True).start()

    options = uvicorn.Config(
        Gateway(settings.config, listener.getsockname()[0], supervised, ready),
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
    crew = f" with {workers} workers" if workers > 1 else ""
    return (
        f"Winnow is listening{reach}{crew}. Ctrl+C stops it.\n"
        f"  base URL   {url}/v1\n"
        f"  dashboard  {url}/dashboard\n"
        f"  config     {config.path}\n"
        f"  data       {home()}"
    )
