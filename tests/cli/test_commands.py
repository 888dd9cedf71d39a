"""What all the commands share. `winnow demo` is run by tests/packaging, from an installed copy."""

import socket
import subprocess
import sys
from importlib.metadata import version

from harness.servers import winnow
from tests.cli.manual import PAGE, manual

HEAVY = {"aiohttp", "duckdb", "fastapi", "litellm", "numpy", "pydantic", "redis", "rich", "torch", "uvicorn"}


def run(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_manual_says_what_help_says():
    assert PAGE.read_text(encoding="utf-8") == manual(), "Run: .venv/bin/python -m tests.cli.manual"


def test_help_imports_nothing_heavy():
    result = run([sys.executable, "-X", "importtime", "-m", "gateway", "--help"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"typer", *HEAVY} == {"typer"}


def test_the_version_is_the_installed_one():
    assert run(winnow("--version")).stdout == f"winnow {version('winnow-gateway')}\n"


def test_a_mistake_is_one_line_and_no_traceback(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("models: {demo: {provider: demo, polcy: acm}}")
    for command in ("check", "serve"):
        result = run(winnow(command, "--config", config))
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr == f"winnow: {config}: models.demo: unknown key 'polcy'; did you mean 'policy'?\n"


def test_a_busy_port_names_the_option_that_chooses_another(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("models: {demo: {provider: demo}}")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = run(winnow("serve", "--config", config, "--port", port))
    assert result.returncode == 1
    assert f"Port {port} " in result.stderr
    assert "--port" in result.stderr
