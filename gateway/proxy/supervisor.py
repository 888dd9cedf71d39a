"""Keeping several worker processes alive on one port, and on the same settings."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeAlias

from gateway.proxy.reloading import Reload, Settings, SettingsFiles, on_hangup, report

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
            print(report(self._files.reload(self._offer_to_all)), file=sys.stderr)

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


def obey(supervisor: Pipe, reload: Reload) -> None:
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
