"""Replay's bill, from the log of a session that went direct, against the same session really pruned."""

import json

import pytest
import yaml

from gateway.apis import MESSAGES
from gateway.config.settings import load_config
from gateway.replay.engine import Destination
from gateway.replay.files import read_corpus
from harness.conversations import agent_run, assistant
from harness.logs import Session, claude_code
from harness.records import run_json, saved_lines
from harness.standins.anthropic import Claude

MODEL = "claude-x"
PRICE = {"input": 4, "cache_read": 0.4, "cache_write": 5}
UNLOGGED = [{"type": "text", "text": "Work with care. " * 1500, "cache_control": {"type": "ephemeral"}}]


def dollars(usages):
    rates = {"input_tokens": 4, "cache_read_input_tokens": 0.4, "cache_creation_input_tokens": 5}
    return sum(usage[name] * rate for usage in usages for name, rate in rates.items()) / 1e6


@pytest.mark.parametrize("policy", ["auto", "recent"])
def test_the_predicted_bill_is_within_a_fiftieth_of_what_the_provider_charges(tmp_path, offline, pruner, policy):
    route = {"base_url": "http://127.0.0.1:1/v1", "price": PRICE, "context_window": "200k", "budget": "16k"}
    (offline / "config.yaml").write_text(yaml.safe_dump({"models": {MODEL: route}}))
    config = load_config()
    destination = Destination.of(config, MODEL, None)
    records = claude_code(Session([*agent_run(40, lines=100)[1:], assistant("Done.")], model=MODEL))
    log = saved_lines(tmp_path / "s.jsonl", records)
    replies = [record["message"] for record in records if record["type"] == "assistant"]
    direct = Claude()
    behind_winnow = Claude()
    for saved, reply in zip(read_corpus([log], [], True, lambda: None).requests, replies, strict=True):
        body = {**json.loads(saved.body()), "system": UNLOGGED, "max_tokens": 100}
        reply["usage"] = direct.answer(body)["usage"]
        request = MESSAGES.parse(json.dumps(body).encode())
        pruned = pruner.plan(request, destination.options(config.policy(policy), saved.time))
        answer = behind_winnow.answer(json.loads(MESSAGES.render(request, pruned.rewrite, MODEL, False)))
        pruner.settle(pruned, MESSAGES.usage(json.dumps(answer).encode()))

    _, predicted = run_json("replay", saved_lines(log, records), "--policy", policy)["policies"]
    assert predicted["cost_without"] == pytest.approx(dollars(direct.usages))
    assert predicted["cost"] == pytest.approx(dollars(behind_winnow.usages), rel=0.02)
    assert predicted["cost"] != pytest.approx(predicted["cost_without"], rel=0.1)
