import csv
import io
import json
import os
import subprocess
from datetime import UTC, datetime

import pytest

from gateway.audit.queries import Criteria, open_log
from gateway.models.model import Usage
from harness.records import complaint, facts, refused, run, run_json, write_log
from harness.servers import winnow

DAY = 86_400


def figures(report, *names):
    return [report[name] for name in names]


def test_savings_count_only_requests_that_the_upstream_took(tmp_path):
    folder = write_log(
        tmp_path,
        facts(usage=Usage(400, 300, None, {})),
        facts(2000, 600, 0.1, 0.5, fallback="deadline", usage=Usage(600, None, None, {})),
        facts(status=499),
        refused(429),
        refused(499),
    )
    report = run_json("report", folder)
    assert figures(report, "requests", "errors", "cancelled", "fallbacks") == [5, 1, 2, 1]
    assert figures(report, "tokens_in", "tokens_out", "tokens_saved") == [4000, 1400, 2600]
    assert figures(report, "cost", "cost_without", "cost_saved", "cache_hit_share") == [0.9, 2.5, 1.6, 0.75]


def test_percentiles_are_of_pruned_calls_and_not_of_those_passed_through(tmp_path):
    passed = facts(cost=None, cost_without=None, api="passthrough", conversation=None, plan=None, ttft_ms=9e9)
    report = run_json(
        "report", write_log(tmp_path, passed, *(facts(ttft_ms=n, overhead_ms=n / 10) for n in range(101)))
    )
    assert figures(report, "ttft_p50_ms", "ttft_p95_ms", "ttft_p99_ms", "overhead_p95_ms") == [50, 95, 99, 9.5]
    assert report["unpriced_requests"] == 0


def test_measured_estimated_and_unknown_costs_are_told_apart(tmp_path):
    unpriced = facts(cost=None, cost_without=None, measured=False, model="local")
    folder = write_log(tmp_path, facts(), facts(cost=0.25, measured=False), unpriced)
    report = run_json("report", folder)
    assert figures(report, "cost_measured", "cost_estimated", "unpriced_requests") == [0.4, 0.25, 1]
    assert [(group["model"], group["cost"]) for group in report["groups"]] == [("m", 0.65), ("local", None)]
    text = run("report", folder).stdout
    assert "$0.40 measured for 1 request, ~$0.25 estimated for 1 request, price unknown for 1" in text
    assert next(line for line in text.splitlines() if line.startswith("local")).count("unknown") == 2
    assert [row["cost"] for row in csv.DictReader(io.StringIO(run("report", folder, "--csv").stdout))] == ["0.65", ""]


def test_a_free_model_costs_zero_and_a_loss_shows_as_a_loss(tmp_path):
    assert run_json("report", write_log(tmp_path / "free", facts(cost=0.0, cost_without=0.0)))["cost"] == 0
    text = run("report", write_log(tmp_path, facts(cost=2.0, cost_without=1.0))).stdout
    assert "Money lost   ~$1.00 (100%)" in text
    assert "~$1.00 lost (100%)" in text


def test_what_shadow_would_have_saved_is_not_counted_as_saved(tmp_path):
    folder = write_log(tmp_path, facts(), facts(5000, 1000, 1.0, 4.0, measured=False, shadow=True))
    report = run_json("report", folder)
    assert figures(report, "tokens_out", "tokens_saved", "cost", "cost_saved") == [5400, 600, 4.4, 0.6]
    assert figures(report, "shadow_requests", "shadow_tokens_saved", "shadow_cost_saved") == [1, 4000, 3.0]
    assert (
        "1 request went whole; would have saved 4,000 tokens (80%), money: ~$3.00 (75%)" in run("report", folder).stdout
    )


def test_live_and_shadow_requests_share_no_figure_in_the_text_or_under_mode(tmp_path):
    trial = facts(5000, 1000, 5.44, 4.0, measured=False, shadow=True, session="s", rereads=2)
    folder = write_log(tmp_path, facts(), trial)
    live, shadow = run("report", folder).stdout.split("Shadow ")
    assert "~$0.60 (60%) against ~$1.00" in live
    assert "raise the bill by 36%" in shadow
    assert "1 of 1 conversation would have cost more" in shadow
    names = "requests", "tokens_saved", "cost_without", "cost_saved", "rereads", "losing_conversations"
    assert figures(run_json("report", folder, "--mode", "live"), *names) == [1, 600, 1.0, 0.6, 0, 0]
    assert figures(run_json("report", folder, "--mode", "shadow"), *names) == [1, 4000, 4.0, -1.44, 2, 1]
    assert figures(run_json("report", folder), "rereads", "losing_conversations") == [0, 0]


def test_asks_are_a_share_of_pruned_requests_and_their_discarded_output_comes_off_the_saving(tmp_path):
    went_whole = facts(1000, 1000, 1.5, 1.0, asks=2, discarded_tokens=30, discarded_cost=0.1)
    short = facts(1000, 1000, 1.0, 1.0)
    folder = write_log(tmp_path, facts(rereads=2), facts(rereads=1), facts(), went_whole, short, refused(429))
    report = run_json("report", folder)
    assert figures(report, "pruned_requests", "asking_requests", "asks", "ask_share", "rereads") == [4, 1, 2, 0.25, 3]
    assert figures(report, "discarded_tokens", "discarded_cost", "cost_saved") == [30, 0.1, 1.2]
    text = run("report", folder).stdout
    assert "in 1 of 4 pruned requests (25.0%); its discarded output cost ~$0.10" in text
    assert "3 tool results read again" in text


def test_a_conversation_lost_money_only_if_all_its_requests_together_did(tmp_path):
    recovered = facts(cost=1.5, session="a"), facts(session="a")
    losing = facts(cost=1.5, session="b"), facts(cost=0.9, session="b")
    through_asks = facts(cost=1.0, discarded_cost=0.25, session="c", model="n")
    others = facts(cost=1.0, session="even"), facts(cost=None, cost_without=None, session="unpriced"), facts(cost=9.0)
    folder = write_log(tmp_path, *recovered, *losing, through_asks, *others)
    report = run_json("report", folder)
    names = "conversations", "losing_conversations", "losing_cost"
    assert [figures(row, *names) for row in (report, *report["groups"])] == [[4, 2, 0.65], [3, 1, 0.4], [1, 1, 0.25]]
    assert "2 of 4 conversations cost more than without Winnow, by ~$0.65" in run("report", folder).stdout


def test_a_log_of_failures_does_not_ask_for_a_price(tmp_path):
    text = run("report", write_log(tmp_path, refused(401))).stdout
    assert "none was billed" in text
    assert "price" not in text
    assert "unknown" not in text


def test_a_table_that_is_kept_follows_files_that_grow_appear_and_go(tmp_path):
    [first] = write_log(tmp_path, facts()).iterdir()
    line = first.read_bytes()
    with open_log([first.parent]) as log:

        def counts():
            log.load()
            log.compact()
            return log.total(Criteria())["requests"], log.unreadable_lines()

        first.write_bytes(line + line[:50])
        assert counts() == (1, 1)
        first.write_bytes(line + line)
        write_log(tmp_path, facts())
        assert counts() == counts() == (3, 0)
        first.unlink()
        assert counts() == (1, 0)


@pytest.mark.parametrize(
    ("by", "keys"),
    [
        ("model", ["b", "m"]),
        ("policy", ["acm", "dycp"]),
        ("Client", ["ci", "app"]),
        ("session", ["s", None]),
        ("day", ["1970-01-01", "1970-01-02"]),
    ],
)
def test_groups_are_by_model_policy_client_session_or_day(tmp_path, by, keys):
    others = [facts(model="b", policy="acm", client="ci", session="s", time=DAY - 1) for _ in range(2)]
    groups = run_json("report", write_log(tmp_path, facts(time=DAY), *others), "--by", by)["groups"]
    assert [(group[by.lower()], group["requests"]) for group in groups] == [(keys[0], 2), (keys[1], 1)]


@pytest.mark.parametrize(("since", "requests"), [("30m", 1), ("2H", 2), ("1.5d", 2), ("1w", 3), ("2001-01-01", 4)])
def test_since_takes_a_span_or_a_date(tmp_path, since, requests):
    folder = write_log(tmp_path, facts(), facts(age=3600), facts(age=3 * DAY), facts(age=30 * DAY))
    assert run_json("report", folder, "--since", since)["requests"] == requests


def test_since_is_utc_unless_it_names_a_zone(tmp_path):
    folder = write_log(tmp_path, facts(time=datetime(2020, 1, 4, 9, tzinfo=UTC).timestamp()))
    assert run_json("report", folder, "--since", "2020-01-04T09:30")["requests"] == 0
    assert run_json("report", folder, "--since", "2020-01-04 09:30+01:00")["requests"] == 1


@pytest.mark.parametrize("since", ["yesterday", "7", "01/02/2027", "1e30d", "nand", "1' OR '1"])
def test_a_time_that_cannot_be_read_is_refused_with_examples(since):
    assert "such as 24h or 7d" in complaint("report", "--since", since)


def test_many_gateways_are_read_together_and_no_file_twice(tmp_path):
    names = ["a", "it's [b]*", "model=c"]
    folders = [write_log(tmp_path / name, facts(), facts()) for name in names]
    report = run_json("report", tmp_path, *folders, next(folders[0].iterdir()))
    assert [(group["model"], group["requests"]) for group in report["groups"]] == [("m", 6)]


@pytest.mark.parametrize("damage", [b'{"v":1,"time":"20', b"\0" * 4096, b'{"level":"info","status":500}', b"\xff\xfe"])
def test_a_torn_or_foreign_line_is_counted_and_costs_no_other(tmp_path, damage):
    [file] = write_log(tmp_path, request := facts()).iterdir()
    line = file.read_bytes()
    file.write_bytes(damage + b"\n" + line + b"\n" + line.replace(b"\n", b"\r\n") + line[:-40])
    assert figures(run_json("report", file), "requests", "errors", "unreadable_lines") == [2, 0, 2]
    assert "2 lines torn or unreadable" in run("report", file).stdout
    assert "Left out 2" in run("report", file, "--csv").stderr
    assert run_json("explain", request.request_id, file)["tokens_in"] == 1000


def test_a_log_can_be_piped_in(tmp_path):
    [file] = write_log(tmp_path, facts(), facts()).iterdir()
    result = subprocess.run(winnow("report", "/dev/stdin", "--json"), input=file.read_bytes(), capture_output=True)
    assert json.loads(result.stdout)["requests"] == 2


def test_an_empty_log_says_where_it_looked():
    assert run("report").stdout == f"No requests in {os.environ['WINNOW_HOME']}{os.sep}audit.\n"
    assert figures(run_json("report"), "requests", "tokens_in", "cost", "groups") == [0, 0, None, []]


def test_model_names_stay_text_in_the_terminal_the_csv_and_the_query(tmp_path):
    names = ["=1+1", " @SUM(A1)", "a;-2+3", 'x","=y', "\x1b[2J[red]\n", "'); DROP TABLE records; --"]
    folder = write_log(tmp_path, *(facts(model=name) for name in names))
    assert {group["model"] for group in run_json("report", folder)["groups"]} == set(names)
    text = run("report", folder).stdout
    assert r"\x1b[2J[red]\n " in text
    cells = {row["model"] for row in csv.DictReader(io.StringIO(run("report", folder, "--csv").stdout))}
    assert cells == {"'=1+1", "' @SUM(A1)", "a;'-2+3", 'x","=y', r"\x1b[2J[red]\n", "'); DROP TABLE records;' --"}
