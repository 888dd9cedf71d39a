"""The audit of a running gateway."""

import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.conversations import FACT, assistant, chat, history, user
from harness.records import PRICE, ask, complaint, get, run, run_json, saved, saved_lines
from harness.servers import eventually, running_gateway
from harness.upstreams import answering
from tests.conftest import need

KEY = {"authorization": "Bearer sk-a-secret-key"}


def configuration(upstream, **audit):
    defaults = {"base_url": upstream.url, "price": PRICE, "context_window": 200_000, "budget": 2000, "policy": "dycp"}
    return {"defaults": defaults, "models": {"m": {}, "trial": {"shadow": True}}, "audit": audit}


def metric(gateway, name, **labels):
    samples = [s for family in text_string_to_metric_families(get(gateway, "/metrics").text) for s in family.samples]
    return sum(s.value for s in samples if s.name == f"winnow_{name}" and labels.items() <= s.labels.items())


@pytest.fixture(scope="module")
def gateway(new_home, upstream):
    with running_gateway(new_home(), configuration(upstream)) as gateway:
        yield gateway


def test_the_line_agrees_with_the_headers_the_upstream_and_the_console(gateway, upstream):
    upstream.script(answering(usage={"prompt_tokens_details": {"cached_tokens": 0}}))
    messages = chat(120)
    response = ask(gateway, messages, headers=KEY, stream=True)
    line = gateway.audit_of(response)
    for name in ("tokens_in", "tokens_out", "tokens_saved", "overhead_ms", "policy"):
        assert str(line[name]) == response.headers[f"x-winnow-{name.replace('_', '-')}"]
    assert line["usage"]["prompt_tokens"] == line["prompt_tokens"] == upstream.last.tokens
    assert (line["cost"], line["measured"]) == (pytest.approx(upstream.last.tokens * 2e-6), True)
    assert line["overhead_ms"] <= line["ttft_ms"] <= line["duration_ms"]
    verdicts = run_json("explain", line["request_id"], gateway.home)["messages"]
    assert [messages[v["index"]] for v in verdicts if v["fate"] == "kept"] == upstream.last.messages
    eventually(lambda: re.search(rf"200 m dycp .* saved\) .*first token .* {line['request_id']}\n", gateway.output()))
    assert not re.search("violin|a-secret-key", f"{gateway.audit()}{gateway.output()}{get(gateway, '/metrics').text}")


def test_explain_shows_text_only_from_the_request_that_was_sent(gateway, tmp_path):
    messages = chat(120, seed=1)
    command = "explain", ask(gateway, messages).headers["x-winnow-request-id"], gateway.home
    assert "--request FILE" in run(*command).stdout
    file = saved_lines(tmp_path / "log.jsonl", [chat(120, seed=2), [*messages, assistant("On Thursdays.")]])
    row = next(line for line in run(*command, "--request", file).stdout.splitlines() if FACT[:40] in line)
    assert re.match(r" *61  user +kept +\d+\.\d\d  relevant to the question", row)
    other = saved(tmp_path / "other.json", [*messages[:-1], user("Another question?")])
    assert "does not hold this request's 242 messages" in complaint(*command, "--request", other)


def test_explain_tells_of_a_refused_request_and_of_an_unknown_id(gateway):
    request_id = ask(gateway, [user("Hi")], "nowhere").headers["x-winnow-request-id"]
    assert "status 404, error model_not_found" in run("explain", f" {request_id.upper()}", gateway.home).stdout
    assert "there is no request 'model'" in complaint("explain", "model", gateway.home)


def test_shadow_forwards_the_very_bytes_and_logs_what_would_have_been_saved(gateway, upstream):
    live = gateway.audit_of(ask(gateway, chat(120, seed=3)))
    response = ask(gateway, chat(120, seed=3), "trial", stream=True)
    assert upstream.last.body == response.request.content
    assert response.headers["x-winnow-tokens-saved"] == "0"
    line = gateway.audit_of(response)
    assert (line["shadow"], line["tokens_saved"], line["plan"]) == (True, live["tokens_saved"], live["plan"])
    [group] = [group for group in run_json("report", gateway.home)["groups"] if group["model"] == "trial"]
    assert (group["tokens_saved"], group["cost_saved"], group["shadow_tokens_saved"]) == (0, 0, live["tokens_saved"])
    assert group["shadow_cost_saved"] > 0
    assert metric(gateway, "tokens_out_total", mode="shadow") == live["tokens_out"]
    assert "what would have happened" in run("explain", line["request_id"], gateway.home).stdout


def test_shadow_forwards_even_what_pruning_would_refuse(gateway, upstream):
    response = ask(gateway, [user("word " * 5000)], "trial")
    assert (response.status_code, upstream.last.body) == (200, response.request.content)


def test_replay_predicts_the_tokens_that_the_gateway_forwards(gateway, tmp_path, monkeypatch):
    messages = history(30, seed=4)
    lines = [gateway.audit_of(ask(gateway, messages[:length])) for length in range(1, 60, 2)]
    monkeypatch.setenv("WINNOW_HOME", str(gateway.home))
    options = "--model", "m", "--policy", "dycp", "--config", gateway.home / "config.yaml"
    _, predicted = run_json("replay", saved(tmp_path / "c.json", messages), *options)["policies"]
    for name in ("tokens_in", "tokens_out"):
        assert predicted[name] == sum(line[name] for line in lines)
    assert predicted["tokens_out"] < predicted["tokens_in"]


def test_duckdb_is_loaded_only_for_the_dashboard(gateway):
    maps = Path(f"/proc/{gateway.process.pid}/maps")
    need(maps.exists(), "needs Linux")
    ask(gateway, [user("Hi")])
    assert "duckdb" not in maps.read_text()
    assert get(gateway, "/dashboard/data").json()["total"]["requests"] == len(gateway.audit())
    assert "duckdb" in maps.read_text()


def test_a_full_disk_and_a_kill_fail_no_request_and_lose_only_what_is_counted(home, upstream):
    need(hasattr(resource, "prlimit"), "needs Linux")
    with running_gateway(home, configuration(upstream)) as gateway:
        responses = [ask(gateway, [user("Hi")])]
        [file] = (home / "audit").iterdir()
        usual = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
        # The kernel then takes a part of the next line, and refuses the rest.
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (file.stat().st_size + 100, usual[1]))
        responses += [ask(gateway, [user("Hi")]) for _ in range(3)]
        assert metric(gateway, "audit_lost_records_total") == 3
        assert run_json("report", home)["requests"] == 1
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, usual)
        responses += [ask(gateway, [user("Hi")], stream=stream) for stream in (False, True)]
        gateway.process.kill()
    assert [response.status_code for response in responses] == [200] * 6
    report = run_json("report", home)
    assert (report["requests"], report["lost_records"], report["unreadable_lines"]) == (3, 3, 1)


def test_workers_share_their_metrics_their_folder_and_standard_output(home, upstream):
    config = configuration(upstream, output="both", console=False, store_text=True)
    with running_gateway(home, config, "--workers", 2) as gateway, ThreadPoolExecutor(8) as pool:

        def both_have_served():
            list(pool.map(lambda _: ask(gateway, chat(30)), range(8)))
            return len(list((home / "audit").iterdir())) == 2

        eventually(both_have_served, 180)
        report = run_json("report", home / "audit")
        for _ in range(6):
            assert metric(gateway, "requests_total", model="m", status="200") == report["requests"]
        workers = [
            child for child in psutil.Process(gateway.process.pid).children() if "spawn_main" in str(child.cmdline())
        ]
        eventually(lambda: gateway.output().count('{"v":1') == report["requests"])
        workers[0].kill()
        eventually(lambda: not workers[0].is_running() or workers[0].status() == psutil.STATUS_ZOMBIE)
        assert metric(gateway, "tokens_out_total") == report["tokens_out"]
        assert metric(gateway, "first_token_seconds_count") == report["requests"]
    printed = [json.loads(line) for line in gateway.output().splitlines() if line.startswith("{")]
    assert sorted(map(str, printed)) == sorted(map(str, gateway.audit()))
