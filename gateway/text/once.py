"""Slow work that two threads may want at the same moment."""

import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary


class Locks:
    """A lock for each key, for as long as a thread holds or awaits it. The second to come finds the first's result."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()

    def __getitem__(self, key: Hashable) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(key, threading.Lock())
