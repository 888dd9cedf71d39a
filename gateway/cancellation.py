"""Stopping work that nobody waits for any more. A thread cannot be stopped from outside, so long loops call `check`."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Cancelled(BaseException):
    """No `Exception`, so that code which falls back on a failure does not carry on."""


class TimeLimit:
    """How long some work may go on. Another thread may end it sooner."""

    __slots__ = ("ends",)

    def __init__(self, seconds: float = math.inf) -> None:
        self.ends = time.monotonic() + seconds

    def cancel(self) -> None:
        self.ends = -math.inf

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
    if limit is not None and time.monotonic() > limit.ends:
        raise Cancelled
