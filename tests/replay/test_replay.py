import json
import os
import pty
import subprocess

import pytest

from harness.conversations import SYSTEM, agent_run, history, user
from harness.records import complaint, run, run_json, saved, saved_lines
from harness.servers import winnow

pytestmark = pytest.mark.usefixtures("offline")


def outcomes(*args):
    return {row["policy"]: row for row in run_json("replay", *args)["policies"]}


def unpruned(file, *options):
    return outcomes(file, "--model", "m", "--policy", "off", *options)["off"]


def requests_of(messages):
    return [messages[: index + 1] for index, message in enumerate(messages) if message["role"] == "user"]


def test_every_light_policy_is_shown_beside_no_pruning(tmp_path):
    file = saved(tmp_path / "c.json", history(30))
    rows = outcomes(file, "--model", "flat", "--budget", "1k")
    assert list(rows) == ["off", "auto", "dycp", "acm", "recent"]
    off = rows.pop("off")
    assert (off["requests"], off["tokens_out"], off["cost"]) == (30, off["tokens_in"], off["cost_without"])
    for row in rows.values():
        assert (row["tokens_in"], row["cost_without"]) == (off["tokens_in"], pytest.approx(off["cost"]))
        assert row["tokens_out"] <= 30 * 1000 < off["tokens_out"]
        assert row["cost"] / off["cost"] == pytest.approx(row["tokens_out"] / off["tokens_out"])


def test_a_sliding_window_saves_tokens_and_is_shown_to_lose_money_against_a_cache(tmp_path):
    file = saved(tmp_path / "c.json", history(60))
    text = run("replay", file, "--model", "m", "--policy", "recent", "--budget", "3k").stdout
    assert "60 requests\nm: $2 a million input tokens, cached reads at 0.1 of that, window 200,000" in text
    assert " lost (" in next(line for line in text.splitlines() if line.startswith("recent"))


def test_a_request_log_gives_what_its_conversations_give(tmp_path):
    first, second = history(20, seed=1), history(20, seed=2)
    interleaved = [each for pair in zip(requests_of(first), requests_of(second), strict=True) for each in pair]
    log = unpruned(saved_lines(tmp_path / "log.jsonl", [{"messages": messages} for messages in interleaved]))
    assert log == pytest.approx(unpruned(saved(tmp_path / "c.json", [first, second])))
    assert log["requests"] == 40


@pytest.mark.parametrize(
    "client",
    [
        lambda messages: [{"role": "system", "content": f"It is turn {len(messages)}."}, *messages],
        lambda messages: [SYSTEM, *messages[-15:]],
        lambda messages: messages if len(messages) == 1 else [*messages[:-1], user(f"Sources: ... {messages[-1]}")],
    ],
    ids=["changing system prompt", "trimmed front", "rewritten question"],
)
def test_a_logged_request_is_replayed_once_though_its_client_does_more_than_append(tmp_path, client):
    assert unpruned(saved_lines(tmp_path / "log.jsonl", map(client, requests_of(history(20)))))["requests"] == 20


def test_each_tool_round_of_an_agents_run_is_a_request(tmp_path):
    assert unpruned(saved(tmp_path / "run.json", agent_run(7)))["requests"] == 8


@pytest.mark.parametrize(
    "stamp", [lambda n: 1.8e9 + n * 3600, lambda n: 1_800_000_000_000 + n * 3_600_000, "2027-01-04T{:02}:00:00Z".format]
)
def test_the_cache_expires_by_the_files_own_times(tmp_path, stamp):
    requests = [{"time": stamp(n), "request": {"messages": m}} for n, m in enumerate(requests_of(history(24)))]
    log = saved_lines(tmp_path / "log.jsonl", requests)
    assert unpruned(log) == unpruned(log, "--gap", 3600)
    assert unpruned(log)["cost"] > 2 * unpruned(log, "--gap", 10)["cost"]


def test_a_chatgpt_export_is_replayed_at_its_own_pace(tmp_path):
    mapping = {
        str(n): {
            "parent": str(n - 1),
            "message": {
                "author": {"role": m["role"]},
                "content": {"parts": [m["content"]]},
                "create_time": 1e9 + n * 1800,
            },
        }
        for n, m in enumerate(history(24))
    }
    export = saved(tmp_path / "conversations.json", [{"mapping": mapping, "current_node": "47"}])
    assert unpruned(export) == unpruned(saved(tmp_path / "c.json", history(24)), "--gap", 3600)


def test_an_ambiguous_time_is_refused_with_a_way_round(tmp_path):
    log = saved(tmp_path / "log.json", {"time": "01/02/2027", "messages": [user("Hi")]})
    assert "Give --gap" in complaint("replay", log, "--model", "m")
    assert unpruned(log, "--gap", 30)["requests"] == 1


def test_an_unknown_price_is_unknown_and_requests_past_the_window_are_counted(tmp_path):
    file = saved(tmp_path / "c.json", {"model": "unpriced", "messages": history(30)})
    assert outcomes(file, "--policy", "off")["off"]["cost"] is None
    assert "The price of 30 requests is unknown" in run("replay", file, "--policy", "off").stdout
    rows = outcomes(file, "--model", "small", "--policy", "recent")
    assert rows["off"]["too_long"] > 10
    assert rows["recent"]["too_long"] == 0


def test_a_conversation_with_no_model_is_priced_as_a_well_known_one(tmp_path):
    result = run_json("replay", saved(tmp_path / "c.json", history(2)), "--policy", "off")
    assert result["models"] == ["gpt-5"]
    assert result["policies"][0]["cost"] > 0


def test_a_policy_that_would_call_an_upstream_is_refused(tmp_path):
    (tmp_path / "far.yaml").write_text("algorithm: dycp\nencoder: {kind: remote, model: m}")
    file = saved(tmp_path / "c.json", history(2))
    assert "replay sends nothing" in complaint("replay", file, "--policy", tmp_path / "far.yaml")


def test_a_terminal_shows_progress_apart_from_the_result(tmp_path):
    ours, theirs = pty.openpty()
    command = winnow("replay", saved(tmp_path / "c.json", history(2)), "--model", "m", "--policy", "off", "--json")
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    assert json.loads(result.stdout)["policies"][0]["requests"] == 2
    os.set_blocking(ours, False)
    assert b"Replaying" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
