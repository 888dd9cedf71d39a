"""Stopping work that nobody waits for any more. A thread cannot be stopped from outside, so long loops call `check`."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Cancelled(BaseException):
    """No `Exception`, so that code which falls back on a failure does not carry on."""


class TimeLimit:
    """How much of this thread's processor time some work may take. Another thread may end it sooner."""

    __slots__ = ("cancelled", "ends")

    def __init__(self, seconds: float | None = None) -> None:
        self.ends = None if seconds is None else time.thread_time() + seconds
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True

    def run(self, work: Callable[[], T]) -> T:
        """Raises Cancelled from the first `check` past the end."""
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)


_current: ContextVar[TimeLimit | None] = ContextVar("limit", default=None)


def check() -> None:
    limit = _current.get()
    if limit is None:
        return
    if limit.cancelled or (limit.ends is not None and time.thread_time() > limit.ends):
        raise Cancelled
