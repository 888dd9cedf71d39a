"""The public conversations that benchmarks read. They are not in the project: docs/benchmarks.md describes them."""

import gzip
import json
import os
from itertools import islice
from pathlib import Path

VARIABLE = "WINNOW_SUITES"
# The line of a suite at which each half starts, counting from 0. A half takes every second line.
HALVES = {"tune": 0, "report": 1}


def add_suites_option(parser):
    default = os.environ.get(VARIABLE)
    explanation = f"the folder of suites, which docs/benchmarks.md describes (default: ${VARIABLE})"
    parser.add_argument("--suites", type=Path, default=default, required=not default, help=explanation)


def read_suite(folder, name, limit=None, half=None):
    """The first `limit` conversations of a suite, or of one half of it."""
    path = folder / f"{name}.jsonl.gz"
    if not path.is_file():
        raise SystemExit(f"There is no {path}. docs/benchmarks.md says what the folder of suites holds.")
    with gzip.open(path) as lines:
        chosen = islice(lines, HALVES[half], None, 2) if half else lines
        return [json.loads(line) for line in islice(chosen, limit)]
