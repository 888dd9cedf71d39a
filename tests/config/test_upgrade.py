"""Files of release 0.1.0 open whole. That release served with these settings, and wrote this log and this report."""

import json
from pathlib import Path

from typer.testing import CliRunner

from gateway.cli.main import app
from gateway.config.settings import load_config
from harness.conversations import FACT, chat
from winnow import Pruner

OLD = Path(__file__).parent / "from-0.1.0"
RECORDS = [json.loads(line) for line in (OLD / "audit.jsonl").read_bytes().splitlines()]


def output(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"LOCAL_KEY": "none"})
    assert result.exit_code == 0, result.output
    return result.stdout


def test_its_configuration_means_what_it_meant():
    config = load_config(OLD / "config.yaml")
    demo = config.target("demo")
    support = config.target("support/desk")
    assert (demo.context_window, demo.cache_ttl, demo.timeout, demo.price.cache_write) == (32_000, 300, 120, 3.75)
    assert (support.model, support.policy, support.budget) == ("desk", "support", 6000)
    assert config.target("watched").shadow
    assert config.target("local").api_key_env == "LOCAL_KEY"
    assert (config.audit.retention, config.audit.max_size, config.audit.store_text) == (30 * 86_400, 500 * 10**6, True)
    assert config.store.max_size == 2**30
    assert output("check", "--config", OLD / "config.yaml").rstrip().endswith("is valid.")


def test_its_policies_keep_their_values_and_prune(home):
    config = load_config(OLD / "config.yaml")
    support = config.policy("support")
    ranked = config.policy("ranked")
    assert (support.min_history, support.recent_tokens, support.recall_tokens, support.deadline) == (
        2000,
        300,
        1000,
        30,
    )
    assert [pattern.pattern for pattern in support.pin.patterns] == ["(?i)violin teacher is", r"^IMPORTANT\b"]
    assert (ranked.algorithm, ranked.budget, ranked.tau, ranked.theta, ranked.lexical) == (
        "dycp",
        1500,
        0.7,
        0.9,
        False,
    )
    assert (ranked.threshold, ranked.summary_tokens, ranked.summary_tokens_per_turn) == (0.5, 200, 20)
    for name in ("support.yaml", "ranked.yaml"):
        result = Pruner(folder=home / "cache", policy=OLD / name).prune({"model": "gpt-5", "messages": chat(150)})
        assert result.tokens_saved > 0
        assert FACT in json.dumps(result.messages)


def test_its_audit_log_gives_every_figure_that_it_gave():
    then = json.loads((OLD / "report.json").read_bytes())
    now = json.loads(output("report", OLD / "audit.jsonl", "--json"))
    assert (now["requests"], now["unreadable_lines"]) == (len(RECORDS), 0)
    for old, new in zip(then.pop("groups"), now["groups"], strict=True):
        assert {name: new[name] for name in old} == old
    assert {name: now[name] for name in then} == then


def test_each_of_its_requests_can_be_explained():
    explanations = [output("explain", record["request_id"], OLD / "audit.jsonl") for record in RECORDS]
    for record, explanation in zip(RECORDS, explanations, strict=True):
        assert f"status {record['status']}" in explanation
    assert "18 kept, 16 summarised" in explanations[3]
    assert "My violin teacher" in explanations[3]
