"""The logs of Claude Code and Codex: how they are read, found and billed."""

import json

import pytest
import yaml

from gateway.replay.files import read_corpus
from harness.conversations import agent_run, assistant, tool_round, user
from harness.logs import OUTPUT, Session, claude_code, codex
from harness.records import complaint, run, run_json, saved_lines

pytestmark = pytest.mark.usefixtures("offline")
either_agent = pytest.mark.parametrize("log", [claude_code, codex])

PRICE = {"input": 2.0, "cache_read": 0.2, "output": 10.0}
FIRST_LINE = "def first_of_all(rows): return sorted(rows)[0]"


@pytest.fixture(autouse=True)
def routes(offline):
    config = yaml.safe_load((offline / "config.yaml").read_text())
    config["models"]["m"] = {"price": PRICE}
    (offline / "config.yaml").write_text(yaml.safe_dump(config))


def work(rounds=6, seed=0, lines=20):
    return [*agent_run(rounds, seed, lines)[1:], assistant("It is mended.")]


def read(tmp_path, records):
    return read_corpus([saved_lines(tmp_path / "s.jsonl", records)], [], True, lambda: None)


def texts(request):
    return [message.content for message in request.parse().messages if message.role != "system"]


def rows(*args):
    return {row["policy"]: row for row in run_json("replay", *args)["policies"]}


def record(uuid, parent, role, content, **fields):
    message = {"role": role, "content": content, "id": fields.pop("reply", uuid), "model": fields.pop("model", "m")}
    return {"type": role, "uuid": uuid, "parentUuid": parent, "message": message, **fields}


def call(name):
    return [{"type": "tool_use", "id": name, "name": "Read", "input": {"file_path": name}}]


def result(name):
    return [{"type": "tool_result", "tool_use_id": name, "content": f"text of {name}"}]


def item(role, text):
    return {"type": "response_item", "payload": {"type": "message", "role": role, "content": text}}


@either_agent
def test_a_session_gives_each_request_with_its_model_time_and_usage(tmp_path, log):
    session = Session(work(2))
    (transcript,) = read(tmp_path, log(session)).transcripts
    requests = transcript.requests
    assert [(each.usage.prompt, each.usage.cached) for each in requests] == list(session.counts().values())
    assert {(each.model, each.output_tokens) for each in requests} == {("m", OUTPUT)}
    assert [each.time - requests[0].time for each in requests] == [0, 20, 40]
    assert texts(requests[-1]) == [message["content"] or "" for message in session.messages[:-1]]


@either_agent
def test_a_session_may_be_saved_as_one_list(tmp_path, log):
    assert len(read(tmp_path, [log(Session(work(2)))]).requests) == 3


def test_claude_codes_parallel_results_are_gathered_from_their_branches(tmp_path):
    records = [
        record("1", None, "user", "Read both."),
        record("2", "1", "assistant", call("a"), reply="r"),
        record("3", "2", "assistant", call("b"), reply="r"),
        record("4", "2", "user", result("a")),
        {"type": "progress", "uuid": "5", "parentUuid": "3"},
        record("6", "5", "user", result("b")),
        record("7", "6", "assistant", [{"type": "text", "text": "Done."}]),
    ]
    first, second = read(tmp_path, records).requests
    assert len(first.parse_reply()[0].calls) == 2
    assert texts(second) == ["Read both.", "", "text of a", "text of b"]


def test_claude_codes_rewinds_subagents_and_compactions_each_keep_their_own_history(tmp_path):
    records = [
        record("1", None, "user", "One."),
        record("2", "1", "assistant", "Yes."),
        record("3", "2", "user", "Rewound."),
        record("s1", None, "user", "Subtask.", isSidechain=True),
        record("s2", "s1", "assistant", "Report.", isSidechain=True),
        record("4", "3", "assistant", "Paid for all the same."),
        record("5", "2", "user", "Two."),
        record("6", "5", "assistant", "API Error", model="<synthetic>"),
        record("7", "6", "assistant", "Yes again."),
        {"type": "system", "subtype": "compact_boundary", "uuid": "8", "parentUuid": None, "logicalParentUuid": "7"},
        record("9", "8", "user", "Summary."),
        record("10", "9", "assistant", "Going on."),
    ]
    assert [list(map(texts, each.requests)) for each in read(tmp_path, records).transcripts] == [
        [["One."], ["One.", "Yes.", "Rewound."], ["One.", "Yes.", "Two."]],
        [["Subtask."]],
        [["Summary."]],
    ]


def test_codexs_rollbacks_and_compactions_change_the_history(tmp_path):
    rollback = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    newer = {"type": "compacted", "payload": {"replacement_history": [item("user", "Summary.")["payload"]]}}
    older = {"type": "compacted", "payload": {"message": "Second summary."}}
    reply = item("assistant", "Yes.")
    records = [item("user", "One."), reply, item("user", "Undone."), reply, rollback, item("user", "Two."), reply]
    records += [newer, reply, older, reply]
    assert [list(map(texts, each.requests)) for each in read(tmp_path, records).transcripts] == [
        [["One."], ["One.", "Yes.", "Undone."], ["One.", "Yes.", "Two."]],
        [["Summary."]],
        [["Summary.", "Second summary."]],
    ]


@either_agent
def test_a_record_that_cannot_be_read_is_counted_and_skipped(tmp_path, log):
    lines = [json.dumps(each).encode() for each in log(Session(work()))]
    lines[4:4] = [lines[-1][:40], b'"\xff"', b"[1]"]
    bad = {"claude_code": record("x", None, "user", [{"type": "text"}]), "codex": item("robot", "Hi")}
    lines += [json.dumps(bad[log.__name__]).encode(), lines[-1][:40]]
    (tmp_path / "s.jsonl").write_bytes(b"\n".join(lines))
    shown = run("replay", tmp_path / "s.jsonl", "--json")
    found = json.loads(shown.stdout)
    assert (found["unreadable_records"], found["policies"][0]["requests"]) == (5, 7)
    assert f"Skipped 5 unreadable records. The first: {tmp_path / 's.jsonl'}, line 5" in shown.stderr


@pytest.mark.parametrize("moved", [False, True])
def test_with_no_file_the_sessions_of_both_agents_are_found(tmp_path, user_home, monkeypatch, moved):
    claude, other = (tmp_path / "a", tmp_path / "b") if moved else (user_home / ".claude", user_home / ".codex")
    if moved:
        monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(claude))
        monkeypatch.setenv("CODEX_HOME", str(other))
    assert str(claude / "projects") in complaint("replay")
    logs = {
        claude / "projects/-work/s.jsonl": claude_code(Session(work(1))),
        claude / "projects/-work/s/subagents/agent-1.jsonl": claude_code(Session(work(2, seed=1))),
        claude / "projects/-work/empty.jsonl": [{"type": "queue-operation", "sessionId": "1"}],
        other / "sessions/2027/01/04/rollout-1.jsonl": codex(Session(work(3))),
    }
    for path, records in logs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        saved_lines(path, records)
    found = run_json("replay")
    assert (found["files"], found["unreadable_records"]) == (3, 0)
    assert [(row["policy"], row["requests"]) for row in found["policies"]] == [("off", 9), ("auto", 9)]
    assert run("replay", claude, other).stdout.startswith(
        "3 conversations in 3 files, with sessions of Claude Code and"
    )


@either_agent
def test_what_a_fork_copies_is_billed_once(tmp_path, log):
    messages = work()
    saved_lines(tmp_path / "a.jsonl", log(Session(messages)))
    fork = saved_lines(tmp_path / "b.jsonl", log(Session([*messages, user("More."), assistant("Yes.")])))
    assert rows(tmp_path)["off"] == pytest.approx(rows(fork)["off"])


@either_agent
def test_the_direct_bill_is_what_the_log_says_was_counted(tmp_path, log):
    session = Session(work(), misses=(5,))
    counts = session.counts().values()
    off = rows(saved_lines(tmp_path / "s.jsonl", log(session)))["off"]
    assert off["cost"] == pytest.approx(sum((prompt - cached) * 2 + cached * 0.2 for prompt, cached in counts) / 1e6)
    assert off["bill"] - off["cost"] == pytest.approx(len(counts) * OUTPUT * 10 / 1e6)
    assert (off["cost_without"], off["saved"]) == (off["cost"], 0)


def test_claudes_writes_for_an_hour_cost_double(tmp_path):
    records = claude_code(Session([user("Hi"), assistant("Hello.")], model="claude-haiku-4-5"))
    usage = records[-1]["message"]["usage"]
    config = saved_lines(tmp_path / "c.yaml", [{"models": {"demo": {"provider": "demo"}}}])
    short = rows(saved_lines(tmp_path / "s.jsonl", records), "--config", config)["off"]["cost"]
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": usage["cache_creation_input_tokens"]}
    long = rows(saved_lines(tmp_path / "s.jsonl", records), "--config", config)["off"]["cost"]
    assert long / short == pytest.approx(2 / 1.25)


@either_agent
def test_a_token_left_out_is_worth_the_logs_own_density_and_the_saving_is_of_the_whole_bill(tmp_path, log):
    messages = work(8, lines=100)
    never_cached = tuple(range(len(messages)))
    file = saved_lines(tmp_path / "s.jsonl", log(Session(messages, fixed=0, density=1.5, misses=never_cached)))
    row = rows(file, "--policy", "recent", "--budget", "4k")["recent"]
    assert row["saved"] == pytest.approx((row["tokens_in"] - row["tokens_out"]) * 1.5 * 2 / 1e6, rel=0.03)
    assert row["saved_share"] == pytest.approx(row["saved"] / (row["cost_without"] + 9 * OUTPUT * 10 / 1e6))
    assert row["saved"] > 0


@either_agent
def test_a_cut_pays_for_the_cache_hits_that_it_spoils_and_the_fixed_prompt_takes_room(tmp_path, log):
    file = saved_lines(tmp_path / "s.jsonl", log(Session(work(12, lines=100))))
    row = rows(file, "--policy", "recent", "--budget", "25k")["recent"]
    assert row["tokens_out"] < row["tokens_in"]
    assert row["saved"] < 0


@pytest.mark.parametrize(
    ("log", "tool", "arguments"),
    [
        (claude_code, "Edit", {"file_path": "first.py", "old_string": FIRST_LINE, "new_string": ""}),
        (claude_code, "MultiEdit", {"file_path": "first.py", "edits": [{"old_string": FIRST_LINE}]}),
        (codex, "apply_patch", {"input": f"*** Begin Patch\n*** Update File: first.py\n-{FIRST_LINE}\n*** End Patch"}),
    ],
)
def test_an_edit_whose_text_was_pruned_away_is_charged_for_reading_it_again(tmp_path, log, tool, arguments):
    task, *rounds, done = work(8, lines=100)
    first = tool_round("first", "Read", {"file_path": "first.py"}, f"     1\t{FIRST_LINE}\n" + "pass\n" * 300)

    def replayed(name):
        messages = [task, *first, *rounds, *tool_round("edit", name, arguments if name == tool else {}, "ok"), done]
        file = saved_lines(tmp_path / "s.jsonl", log(Session(messages, fixed=0)))
        return rows(file, "--policy", "recent", "--budget", "4k")

    edited, looked = replayed(tool), replayed("List")
    assert [edited["off"][key] for key in ("edits", "edits_in_view", "rereads")] == [1, 1, 0]
    assert [edited["recent"][key] for key in ("edits", "edits_in_view", "rereads")] == [1, 0, 1]
    assert looked["recent"]["edits_in_view"] is None
    assert edited["recent"]["cost"] > looked["recent"]["cost"] + 600 * 2 / 1e6
    assert edited["recent"]["output_cost"] > edited["recent"]["output_cost_without"]


def test_claude_codes_attachments_prompt_and_tools_are_sent_where_the_log_has_them(tmp_path):
    def attachment(uuid, parent, role, text):
        shown = {"rendered": [{"content": text}], "renderedRole": role}
        return {"type": "attachment", "uuid": uuid, "parentUuid": parent, **shown}

    shape = {"system": [{"type": "text", "text": "Be brief."}], "tools": [{"name": "Read", "input_schema": {}}]}
    records = [
        record("1", None, "user", "Go."),
        attachment("2", "1", "system", "It is Monday."),
        attachment("3", "2", "user", "Rules."),
        {"type": "api-request-shape", "shapeHash": "h", "shape": shape},
        record("4", "3", "assistant", "Gone."),
    ]
    (saved,) = read(tmp_path, records).requests
    said = [(message.role, message.content) for message in saved.parse().messages]
    assert said == [("system", "Be brief."), ("user", "Go."), ("user", "Rules."), ("system", "It is Monday.")]
    assert json.loads(saved.body())["tools"] == shape["tools"]


def test_codexs_instructions_are_sent_once(tmp_path):
    meta = {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}}
    for opening in ([], [item("developer", "Be brief.")]):
        (saved,) = read(tmp_path, [meta, *opening, item("user", "Go."), item("assistant", "Gone.")]).requests
        assert [message.content for message in saved.parse().messages] == ["Be brief.", "Go."]


def test_several_processes_give_the_result_of_one(tmp_path, monkeypatch):
    for seed, log in enumerate([claude_code, codex]):
        saved_lines(tmp_path / f"{seed}.jsonl", log(Session(work(8, seed, lines=100), fixed=0)))
    alone = rows(tmp_path, "--budget", "6k")
    monkeypatch.setattr("gateway.replay.savings.REQUESTS_PER_PROCESS", 1)
    assert rows(tmp_path, "--budget", "6k") == alone
    assert alone["auto"]["tokens_out"] < alone["auto"]["tokens_in"]


def test_what_was_already_left_out_when_the_session_ran_is_not_saved_again(tmp_path):
    records = claude_code(Session(work(12, lines=100), fixed=0))
    for message in (each["message"] for each in records if each["type"] == "assistant"):
        prompt = message["usage"]["cache_read_input_tokens"] + message["usage"]["cache_creation_input_tokens"]
        message["usage"] = {"input_tokens": min(prompt, 2000), "cache_read_input_tokens": 0}
    row = rows(saved_lines(tmp_path / "s.jsonl", records), "--policy", "recent", "--budget", "6k")["recent"]
    assert row["tokens_out"] < row["tokens_in"]
    assert row["saved"] == pytest.approx(0)
