"""The public conversations that benchmarks read. They are kept beside the project, not in it."""

import gzip
import json
from itertools import islice
from pathlib import Path

SHARED = Path(__file__).resolve().parent.parent.parent / "shared"


def read_suite(shared, name, limit=None):
    with gzip.open(shared / "suites" / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in islice(lines, limit)]
