"""`winnow wrap` as a process: its gateways, its report, and the terminal, signals and status that are the client's."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from gateway.config.files import SHIPPED
from harness.conversations import QUESTION, chat
from harness.servers import eventually, is_listening, winnow
from harness.upstreams import ANSWER, chat_upstream

ASKING = """
import json, os, sys, urllib.request
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", sys.stdin.buffer.read())
request.add_header("authorization", "Bearer own-key")
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"], sys.argv[1:])
print(os.environ.get("OPENBLAS_NUM_THREADS"))
sys.exit(7)
"""
# It waits for SIGINT in a thread. A handler would not run for one that came just before the read of a line.
WAITING = """
import os, signal, sys, threading
def report():
    while signal.sigwait([signal.SIGINT]):
        os.write(1, b"interrupted\\n")
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
signal.signal(signal.SIGINT, signal.SIG_DFL)
threading.Thread(target=report, daemon=True).start()
print(os.environ["ANTHROPIC_BASE_URL"].rpartition(":")[2], flush=True)
for line in sys.stdin:
    if line == "suspend\\n":
        signal.raise_signal(signal.SIGSTOP)
    print("got", line, end="", flush=True)
"""
MESSAGES = chat(200)


@pytest.fixture
def upstream():
    with chat_upstream() as upstream:
        yield upstream


@pytest.fixture
def environment(home, upstream, tmp_path):
    """Both providers are at `upstream`."""
    addresses = {"OPENAI_BASE_URL": upstream.url, "ANTHROPIC_BASE_URL": upstream.url.removesuffix("/v1")}
    return {"HOME": str(tmp_path), "WINNOW_HOME": str(home), "PYTHONPATH": str(SHIPPED), **addresses}


def ask(environment, *options, cwd=None):
    body = json.dumps({"model": "deepseek/some-model", "messages": MESSAGES})
    command = winnow("wrap", *options, "--", sys.executable, "-c", ASKING, "--shadow", "--help")
    return subprocess.run(command, input=body, env=environment, cwd=cwd, capture_output=True, text=True, timeout=120)


def test_a_command_keeps_its_upstream_key_arguments_output_and_status(environment, upstream, home, tmp_path):
    (tmp_path / "config.yaml").write_text("some: other program's file")
    (home / "audit").mkdir()
    (home / "audit" / "earlier.jsonl").write_text("not of this session\n")
    gateway_keys = {"WINNOW_KEYS": "alice=0123456789abcdef"}
    result = ask({**environment, **gateway_keys, "http_proxy": "http://127.0.0.1:1"}, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, f"{ANSWER} ['--shadow', '--help']\nNone\n")
    assert upstream.last.headers["authorization"] == "Bearer own-key"
    assert upstream.last.json["model"] == "deepseek/some-model"
    assert len(upstream.last.messages) < len(MESSAGES) / 2
    assert "1 (0 errors" in result.stderr
    assert "unreadable" not in result.stderr
    assert sum(path.read_text().count("request_id") for path in home.glob("audit/*.jsonl")) == 1


def test_the_users_config_gives_the_policy_but_not_the_upstream(environment, upstream, tmp_path):
    (tmp_path / "brief.yaml").write_text("extends: recent\nbudget: 500\npin: {patterns: ['Margu.rite']}")
    routes = "defaults: {policy: brief.yaml}\nmodels: {other: {base_url: 'http://127.0.0.1:1/v1'}}"
    (tmp_path / "own.yaml").write_text(routes)
    ask({**environment, "WINNOW_CONFIG": str(tmp_path / "own.yaml")})
    assert upstream.last.tokens <= 500
    assert "Marguerite" in upstream.last.text
    assert upstream.last.messages[-1]["content"].endswith(QUESTION)


def test_a_client_with_no_upstream_of_its_own_follows_the_users_routes(environment, upstream, tmp_path):
    (tmp_path / "own.yaml").write_text(f"models: {{'*': {{base_url: '{upstream.url}', upstream_model: renamed}}}}")
    del environment["OPENAI_BASE_URL"]
    result = ask(environment, "--shadow", "--config", tmp_path / "own.yaml")
    assert upstream.last.json == {"model": "renamed", "messages": MESSAGES}
    assert "would have saved" in result.stderr


def test_a_missing_program_is_named(environment):
    result = subprocess.run(winnow("wrap", "no-such-agent"), env=environment, capture_output=True, text=True)
    assert (result.returncode, "'no-such-agent'" in result.stderr) == (127, True)


def test_a_base_url_with_a_password_is_refused_and_not_shown(environment):
    result = ask({**environment, "OPENAI_BASE_URL": "http://me:secret@127.0.0.1:1/v1"})
    assert (result.returncode, result.stdout) == (1, "")
    assert "no password" in result.stderr
    assert "secret" not in result.stderr


@contextmanager
def waiting(environment, launcher=(), **streams):
    command = [*launcher, *winnow("wrap", "--", sys.executable, "-c", WAITING)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **streams) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def test_ctrl_c_reaches_the_client_once_and_leaves_the_gateway_and_a_suspended_client_comes_back(environment):
    keyboard, terminal = os.openpty()
    # The first terminal that a new session opens becomes its own.
    take_terminal = ["sh", "-c", f'exec "$@" <{os.ttyname(terminal)}', "sh"]
    with waiting(environment, take_terminal, start_new_session=True) as (process, port):
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == "interrupted\n"
        os.write(keyboard, b"suspend\n")
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.readline() == "got suspend\n"
        assert is_listening(port)
        os.write(keyboard, b"\x04")
        assert (process.wait(60), process.stdout.read()) == (0, "")
    assert not is_listening(port)
    os.close(keyboard)
    os.close(terminal)


def test_signals_sent_to_wrap_are_passed_on_and_it_ends_as_the_client_did(environment):
    with waiting(environment, stdin=subprocess.PIPE, start_new_session=True) as (process, port):
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert not is_listening(port)


def run_script(environment, script, launcher=()):
    command = [*launcher, *winnow("wrap", "--", "/bin/sh", "-c", script)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_a_signal_that_comes_as_the_client_starts_is_passed_on(environment):
    result = run_script(environment, "kill -TERM $PPID; exec sleep 100")
    assert result.returncode == -signal.SIGTERM
    assert "no request came" in result.stderr


def test_under_nohup_the_client_outlasts_a_hangup(environment):
    result = run_script(environment, "kill -HUP $PPID $$; echo still here", ["nohup"])
    assert (result.returncode, result.stdout) == (0, "still here\n")


def test_the_clients_end_is_seen_though_the_launcher_blocked_its_signal(environment):
    blocking = "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])"
    launcher = [sys.executable, "-c", f"{blocking}; os.execv(sys.argv[1], sys.argv[1:])"]
    assert run_script(environment, "exit 7", launcher).returncode == 7


def test_the_gateway_does_not_outlive_a_wrap_that_is_killed(environment, tmp_path):
    with waiting({**environment, "TMPDIR": str(tmp_path)}, stdin=subprocess.PIPE) as (process, port):
        process.kill()
        eventually(lambda: not is_listening(port))
