"""The measures behind docs/answers.md, and the answer benchmark against a model of the user's own."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from bench.scores import f1, interval, rouge_l
from gateway.config.files import SHIPPED
from harness.conversations import FACT, QUESTION, chat
from harness.upstreams import answering, chat_upstream


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("The Red Door!", "red door", (100, 80)),
        ("door red", "red door", (100, 50)),
        ("red red red", "red door", (40, 40)),
        ("", "red door", (0, 0)),
    ],
)
def test_f1_ignores_order_and_articles_and_rouge_l_does_not(answer, reference, expected):
    assert (f1(answer, reference), rouge_l(answer, reference)) == pytest.approx(expected)


def test_an_interval_is_as_wide_as_theory_says_and_wider_for_values_that_come_in_groups():
    values = np.tile([0.0, 1.0], 200)
    assert interval(values) == pytest.approx((0.5, 0.451, 0.549), abs=0.004)
    assert interval(np.repeat(values, 4), groups=np.repeat(range(400), 4)) == interval(values)
    assert interval(values + 1, 2 * values + 2) == (0.5, 0.5, 0.5)


def test_the_answer_benchmark_takes_any_compatible_model_and_has_a_full_history_arm(tmp_path):
    async def reader(request):
        return await answering("Marguerite" if FACT in request["received"].text else "No idea")(request)

    messages = chat(40)[1:-1]
    probe = {"question": QUESTION, "answer": "Marguerite", "evidence": [20]}
    suite = json.dumps({"messages": messages, "probes": [probe]})
    (tmp_path / "locomo.jsonl.gz").write_bytes(gzip.compress(suite.encode()))
    with chat_upstream(reader) as upstream:
        model = ["--base-url", upstream.url, "--model", "strong", "--api-key-env", "OWN_KEY"]
        command = [sys.executable, "-m", "bench.answers", "locomo", "--suites", tmp_path, *model]
        arms = ["--arms", "full", "none", "dycp", "evidence"]
        output = subprocess.check_output([*command, *arms], cwd=SHIPPED, env={**os.environ, "OWN_KEY": "k"}, text=True)
    rows = [line.split(" | ") for line in output.splitlines()[3:]]
    assert [float(row[1].split()[0]) for row in rows] == [100, 0, 100, 100]
    full = upstream.requests[0]
    assert (full.messages[1:-1], full.json["model"], full.headers["authorization"]) == (messages, "strong", "Bearer k")
