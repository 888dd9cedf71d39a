"""Where each agent's requests go: the upstream that it would have used, found where it would have looked."""

import json
import os
from pathlib import Path

import pytest

from gateway.cli.clients import ANTHROPIC, CHATGPT, OPENAI, Invocation, launch
from gateway.errors import ConfigError

OWN = "http://127.0.0.1:7001"
OTHER = "http://127.0.0.1:7002"


class Machine:
    """An empty home and project. Gateways are only noted, so nothing is ever called."""

    def __init__(self, folder):
        self.folder = folder
        self.upstreams = []

    def write(self, path, content):
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))

    def launch(self, name, *arguments, script=""):
        program = self.folder / name
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o700)
        return launch(Invocation(str(program), list(arguments), self.folder, self._gateway_to))

    def _gateway_to(self, upstream):
        self.upstreams.append(upstream)
        return f"http://gateway-{len(self.upstreams)}/v1"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in set(os.environ) - {"PATH"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Machine(tmp_path)


def with_base_url(url):
    return {"env": {"ANTHROPIC_BASE_URL": url}}


def test_any_command_gets_a_gateway_for_each_provider(machine, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", f"{OWN}/v1")
    variables = machine.launch("python").variables
    assert machine.upstreams == [f"{OWN}/v1", ANTHROPIC]
    assert variables["OPENAI_BASE_URL"] == variables["OPENAI_API_BASE"] == "http://gateway-1/v1"
    assert variables["ANTHROPIC_BASE_URL"] == "http://gateway-2"


def test_claude_keeps_deferring_tools_as_it_does_without_a_proxy(machine):
    assert machine.launch("claude").variables == {
        "ANTHROPIC_BASE_URL": "http://gateway-1",
        "ENABLE_TOOL_SEARCH": "true",
    }
    assert machine.upstreams == [ANTHROPIC]


def test_claude_is_not_made_to_defer_tools_at_an_upstream_that_may_not_know_how(machine, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{OWN}/anthropic/")
    assert "ENABLE_TOOL_SEARCH" not in machine.launch("claude").variables
    assert machine.upstreams == [f"{OWN}/anthropic/v1"]


def test_claudes_settings_beat_the_environment_and_those_on_its_command_line_are_kept(machine, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", OTHER)
    machine.write("~/.claude/settings.json", "\ufeff" + json.dumps(with_base_url(OWN)) + "\r\n")
    given = {"model": "opus", "env": {"COLOUR": "blue"}}
    option, path, *rest = machine.launch("claude", "-c", "--settings", json.dumps(given), "go on").arguments
    assert (machine.upstreams, option, rest) == ([f"{OWN}/v1"], "--settings", ["-c", "go on"])
    variables = {"COLOUR": "blue", "ANTHROPIC_BASE_URL": "http://gateway-1"}
    assert json.loads(Path(path).read_text()) == {"model": "opus", "env": variables}


def test_a_project_names_claudes_upstream_only_once_the_user_trusts_it(machine):
    machine.write(".claude/settings.json", with_base_url(OWN))
    with pytest.raises(ConfigError, match="If you trust this folder"):
        machine.launch("claude")
    machine.write("~/.claude.json", {"projects": {Path.cwd().as_posix(): {"hasTrustDialogAccepted": True}}})
    machine.launch("claude")
    machine.launch("claude", "--setting-sources", "user")
    assert machine.upstreams == [f"{OWN}/v1", ANTHROPIC]


@pytest.mark.parametrize("service", ["BEDROCK", "VERTEX", "FOUNDRY"])
def test_a_cloud_login_is_refused_before_anything_starts(machine, service):
    machine.write("~/.claude/settings.json", {"env": {f"CLAUDE_CODE_USE_{service}": "1"}})
    with pytest.raises(ConfigError, match=f"cannot pass through Winnow: CLAUDE_CODE_USE_{service}"):
        machine.launch("claude")
    assert not machine.upstreams


@pytest.mark.parametrize(("client", "path"), [("claude", "~/.claude/settings.json"), ("codex", "~/.codex/config.toml")])
def test_a_broken_settings_file_is_named_and_no_upstream_is_guessed(machine, client, path):
    machine.write(path, "{ oops")
    with pytest.raises(ConfigError, match=f"{Path(path).name} cannot be read"):
        machine.launch(client)


@pytest.mark.parametrize(("status", "upstream"), [("using ChatGPT", CHATGPT), ("using an API key", OPENAI)])
def test_codex_goes_where_its_login_is_good(machine, status, upstream):
    arguments = machine.launch("codex", "exec", "--", "-c", script=f"echo Logged in {status} >&2").arguments
    assert machine.upstreams == [upstream]
    assert arguments == ["--no-daemon", "exec", "--config", 'openai_base_url="http://gateway-1/v1"', "--", "-c"]


def test_codexs_profile_and_overrides_choose_its_provider(machine):
    providers = f'model_providers.own.base_url = "{OWN}/v1"\nmodel_providers.other.base_url = "{OTHER}/v1"'
    machine.write("~/.codex/config.toml", providers)
    machine.write("~/.codex/work.config.toml", 'model_provider = "own"')
    machine.launch("codex", "-p", "work")
    arguments = machine.launch("codex", "-p", "work", "-c", "model_provider=other").arguments
    assert machine.upstreams == [f"{OWN}/v1", f"{OTHER}/v1"]
    assert arguments[-1] == 'model_providers.other.base_url="http://gateway-2/v1"'


@pytest.mark.parametrize("option", ["--cloud", "--remote=unix://", "--oss", "--config=model_provider=amazon-bedrock"])
def test_codex_is_refused_where_its_requests_would_go_past_the_gateway(machine, option):
    with pytest.raises(ConfigError, match="cannot pass through Winnow"):
        machine.launch("codex", option)


def test_aiders_env_file_beats_the_environment_and_only_providers_with_a_key_get_a_gateway(machine, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", OTHER)
    machine.write(".env", f"export OPENAI_API_BASE='{OWN}/v1'\n")
    machine.write("~/.aider.conf.yml", "anthropic-api-key: dummy\nset-env: [COLOUR=blue]")
    arguments = machine.launch("aider", "main.py").arguments
    assert machine.upstreams == [f"{OWN}/v1", ANTHROPIC]
    assert arguments[:3] == ["main.py", "--set-env=COLOUR=blue", "--set-env=OPENAI_BASE_URL=http://gateway-1/v1"]
    assert "--set-env=ANTHROPIC_API_BASE=http://gateway-2" in arguments


def test_aider_with_no_provider_that_can_pass_is_refused(machine, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "dummy")
    with pytest.raises(ConfigError, match="cannot pass through Winnow"):
        machine.launch("aider")


def test_opencode_gets_a_gateway_for_each_provider_that_can_pass_and_a_warning_for_the_others(machine, monkeypatch):
    libraries = {"own": "openai-compatible", "anthropic": "anthropic", "openai": "openai", "google": "google"}
    models = [{"providerID": name, "api": {"npm": f"@ai-sdk/{npm}", "url": ""}} for name, npm in libraries.items()]
    machine.write("models", "".join(f"a/model\n{json.dumps(model, indent=2)}\n" for model in models))
    machine.write("debug", json.dumps({"provider": {"own": {"options": {"baseURL": f"{OWN}/v1"}}}}, indent=2))
    machine.write("~/.local/share/opencode/auth.json", {"openai": {"type": "oauth"}})
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"theme": "dark"}')
    launched = machine.launch("opencode", script='cat "$1"')
    assert machine.upstreams == [f"{OWN}/v1", ANTHROPIC]
    config = json.loads(launched.variables["OPENCODE_CONFIG_CONTENT"])
    assert config["theme"] == "dark"
    addresses = {name: provider["options"]["baseURL"] for name, provider in config["provider"].items()}
    assert addresses == {"own": "http://gateway-1/v1", "anthropic": "http://gateway-2/v1"}
    assert [warning.split("'")[2] for warning in launched.warnings] == ["openai", "google"]
