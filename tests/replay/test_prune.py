import json

import pytest

from harness.conversations import FACT, QUESTION, SYSTEM, chat, user
from harness.records import complaint, run, saved, saved_lines

pytestmark = pytest.mark.usefixtures("offline")


def test_a_request_comes_out_with_only_its_messages_changed(tmp_path):
    request = {"model": "m", "temperature": 0.5, "seed": 10**30, "messages": chat(120)}
    result = run("prune", saved(tmp_path / "r.json", request), "--policy", "DYCP", "--budget", "2k")
    pruned = json.loads(result.stdout)
    assert {**pruned, "messages": None} == {**request, "messages": None}
    kept = pruned["messages"]
    assert (kept[0], kept[-1]) == (SYSTEM, user(QUESTION))
    assert user(FACT) in kept
    assert len(kept) < 40
    assert result.stderr.startswith("dycp: ")
    assert f"messages: {len(kept)} kept, {242 - len(kept)} dropped" in result.stderr


def test_a_list_on_standard_input_comes_out_as_a_list_under_the_default_policy():
    result = run("prune", "-", stdin=json.dumps(chat(200)))
    assert len(json.loads(result.stdout)) < 100
    assert FACT in result.stdout
    assert result.stderr.startswith("auto: ")


def test_each_request_of_a_file_gets_its_routes_policy_and_window_and_a_line(tmp_path):
    requests = [{"model": "small", "messages": chat(40)}, {"messages": [user("\ud83d")]}, {"model": "x", "input": "Hi"}]
    result = run("prune", saved_lines(tmp_path / "r.jsonl", requests))
    first, *others = map(json.loads, result.stdout.splitlines())
    assert first["messages"][1:] == chat(40)[1 - len(first["messages"]) :]
    assert len(first["messages"]) < 40
    assert others == requests[1:]
    assert result.stderr.startswith("recent: ")


def test_a_policy_may_be_a_file(tmp_path):
    (tmp_path / "tight.yaml").write_text("extends: acm\nbudget: 1k")
    result = run("prune", saved(tmp_path / "r.json", chat(40)), "--policy", tmp_path / "tight.yaml")
    assert result.stderr.startswith("tight: ")
    assert " summarised" in result.stderr


def test_nothing_of_the_conversation_is_left_behind(tmp_path, offline):
    before = set(offline.rglob("*"))
    run("prune", saved(tmp_path / "r.json", chat(200)), "--model", "m")
    assert set(offline.rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--budget", "lots"], "such as 8000 or 8k"),
        (["--budget", "5"], "maximum context"),
        (["--policy", "dcyp"], "'dycp'"),
    ],
)
def test_a_bad_option_is_named_with_a_fix(tmp_path, options, cause):
    assert cause in complaint("prune", saved(tmp_path / "r.json", chat(4)), *options)


def test_a_missing_file_is_named(tmp_path):
    assert complaint("prune", tmp_path / "none.json") == f"{tmp_path / 'none.json'}: No such file or directory"
