"""The folder through which workers add up their metrics."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# The counters are mapped files, and writing to one on a full disk kills the process.
_MEMORY = "/dev/shm"


@contextmanager
def shared_metrics() -> Iterator[None]:
    """Around the workers' whole lives. prometheus_client reads the variable once, when it is imported."""
    parent = _MEMORY if os.access(_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="winnow-metrics-", dir=parent) as os.environ[VARIABLE]:
        try:
            yield
        finally:
            del os.environ[VARIABLE]
