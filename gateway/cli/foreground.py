"""Running a client so that the terminal, the signals and the exit status are its own."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gateway.errors import ConfigError

_SIGNALS_A_READ = 256


def run(command: list[str], environment: dict[str, str]) -> int:
    """The client's exit status, which is negative if a signal ended it.

    Signals that come once it has ended are dropped, so that one Ctrl+C too many does not lose the report.
    """
    if sys.platform == "win32":
        client = _start(command, environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return client.wait()
    from_keys = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
    for_client = (*from_keys, signal.SIGTERM, signal.SIGHUP)
    # As under nohup. The client inherits that only if they are still ignored when it starts.
    ignored = {number for number in for_client if signal.getsignal(number) == signal.SIG_IGN}

    arrivals = _signal_pipe()
    _catch({*for_client, signal.SIGCHLD} - ignored)
    client = _start(command, environment)
    _catch(ignored)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    while client.returncode is None:
        for number in os.read(arrivals, _SIGNALS_A_READ):
            # The terminal sends its keys' signals to the client as well, and a second Ctrl+C makes an agent quit.
            has_it_already = number in from_keys and _in_foreground()
            if number in for_client and not has_it_already:
                with suppress(ProcessLookupError):
                    os.kill(client.pid, number)
        _follow(client)
    return client.returncode


def exit_as(status: int) -> NoReturn:
    """A shell treats a command that a signal ended differently from one that failed: it leaves a loop, for one."""
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _start(command: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise ConfigError(f"{command[0]} cannot be run: {error.strerror}") from None


def _signal_pipe() -> int:
    """A descriptor that gives the number of each caught signal, as one byte.

    A handler is not enough: if its signal comes just before a blocking call, Python runs it only when that call ends.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    return reading


def _catch(numbers: Iterable[int]) -> None:
    for number in numbers:
        signal.signal(number, lambda *_: None)


def _follow(client: "subprocess.Popen[bytes]") -> None:
    """Notes the client's end. While it is suspended this process stops too, since the shell watches this one."""
    changed, status = os.waitpid(client.pid, os.WNOHANG | os.WUNTRACED)
    if not changed:
        return
    if os.WIFSTOPPED(status):
        signal.raise_signal(signal.SIGSTOP)
        os.kill(client.pid, signal.SIGCONT)
    else:
        client.returncode = os.waitstatus_to_exitcode(status)


def _in_foreground() -> bool:
    try:
        with Path(os.ctermid()).open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
