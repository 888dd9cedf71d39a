import re

import pytest
import yaml
from typer.testing import CliRunner

from gateway.apis import CHAT
from gateway.cli.main import app
from gateway.config.files import SHIPPED
from gateway.config.settings import load_config
from gateway.errors import ConfigError, UnknownModel, WinnowError
from gateway.models.known import known_model
from gateway.pruner import Options
from harness.conversations import chat
from tests.chat.asking import body

URL = "http://127.0.0.1:9/v1"


@pytest.fixture
def check(tmp_path):
    def run(models, *names):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"defaults": {"base_url": URL}, "models": models}))
        arguments = ["check", "--config", str(tmp_path / "config.yaml"), *names]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output

    return run


def test_it_says_where_a_model_goes_with_which_key_window_price_and_policy(check, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "sk-secret")
    route = {"upstream_model": "org/*", "api_key_env": "TEAM_KEY", "context_window": "32k", "budget": "5k"}
    route |= {"price": {"input": 2.5, "cache_read": 0.25}, "policy": "acm", "shadow": True}
    output = check({"team/*": route}, "team/llama")
    assert output.splitlines()[:5] == [
        "team/llama",
        f"  goes to  {URL} as org/llama, with the key in $TEAM_KEY",
        "  window   32,000 tokens",
        "  price    $2.5 per million input tokens; cached ones cost 0.1 of that",
        "  policy   acm, prunes past 5,000 tokens (shadow: only audited)",
    ]
    assert "sk-secret" not in output


@pytest.mark.parametrize(
    "route",
    [
        {"policy": "auto", "context_window": 4096},
        {"policy": "dycp"},
        {"policy": "dycp", "budget": 1000},
        {"policy": "acm"},
        {"policy": "acm", "context_window": 8192},
        {"policy": "recent", "budget": 3000, "context_window": "128k"},
    ],
    ids=str,
)
def test_pruning_starts_where_it_says(check, pruner, tmp_path, route):
    start = int(re.search(r"prunes past ([\d,]+) tokens\n", check({"m": route}))[1].replace(",", ""))
    config = load_config(tmp_path / "config.yaml")
    target, sides = config.target("m"), set()
    for turns in range(start // 112 - 3, start // 112 + 4):
        request = CHAT.parse(body(chat(turns), "m"))
        pruned = pruner.plan(request, Options(config.policy(target.policy), known_model(target), target.budget))
        sides.add((pruned.conversation.total > start, pruned.plan.changes(pruned.conversation)))
    assert sides == {(False, False), (True, True)}


def test_it_says_when_a_route_would_never_prune(check):
    output = check({"a": {"policy": "off"}, "b": {"policy": "recent"}})
    assert "off, never prunes" in output
    assert "recent, prunes only once the window or a budget is known" in output


def test_an_unset_key_variable_fails_the_check(check, monkeypatch):
    monkeypatch.delenv("TEAM_KEY", raising=False)
    with pytest.raises(ConfigError, match="api_key_env: set TEAM_KEY"):
        check({"m": {"api_key_env": "TEAM_KEY"}})


def test_a_policy_whose_model_cannot_be_had_fails_the_check(check, tmp_path):
    (tmp_path / "mine.yaml").write_text("encoder: {kind: remote, model: unrouted}")
    with pytest.raises(WinnowError, match="unrouted"):
        check({"m": {"policy": "mine.yaml"}})


def test_a_misspelt_provider_fails_the_check(check):
    with pytest.raises(ConfigError, match=r"config\.yaml: models\.m\.provider: .*did you mean 'anthropic'"):
        check({"m": {"provider": "antropic"}})


def test_a_name_without_a_route_fails_the_check(check):
    with pytest.raises(UnknownModel, match="no route for the model 'other'"):
        check({"m": {}}, "other")


def test_the_shipped_configuration_is_valid_and_every_route_is_shown():
    path = SHIPPED / "config.yaml"
    output = CliRunner().invoke(app, ["check", "--config", str(path)], catch_exceptions=False).output
    assert set(load_config(path).routes) <= set(re.split(r"[\s,]+", output))
    assert output.endswith(f"{path} is valid.\n")
