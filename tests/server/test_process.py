"""Starting, stopping and being killed."""

import asyncio
import os
import signal
import subprocess
import threading

import httpx
import psutil
import pytest
import yaml

from harness.calls import ask, saved, streamed
from harness.conversations import chat
from harness.servers import eventually, running_gateway, winnow
from harness.upstreams import chat_upstream, chunk, event, streaming


@pytest.fixture
def upstream():
    with chat_upstream() as upstream:
        yield upstream


def config_for(upstream):
    return {"models": {"model": {"base_url": upstream.url, "policy": "dycp"}}}


def run(home, *args):
    environment = {**os.environ, "WINNOW_HOME": str(home)}
    command = winnow(*args, "--config", home / "config.yaml")
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def refused(gateway):
    try:
        httpx.get(f"{gateway.url}/health", timeout=1, trust_env=False)
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_refuses_new_requests_and_lets_open_streams_finish(home, upstream, workers):
    release, rest = threading.Event(), chunk({"content": " two"}, "stop") + event(b"[DONE]")

    upstream.script(streaming(chunk({"content": "One"}), lambda _: asyncio.to_thread(release.wait, 120), rest))
    with running_gateway(home, config_for(upstream), "--workers", workers) as gateway:
        with streamed(gateway) as response:
            gateway.process.terminate()
            eventually(lambda: refused(gateway))
            assert gateway.process.poll() is None
            release.set()
            assert response.read().endswith(rest)
        assert gateway.process.wait(60) in (0, -signal.SIGTERM)
    assert gateway.audit_of(response)["status"] == 200
    assert gateway.output().count(f"{gateway.url}/v1") == 1 and "Traceback" not in gateway.output()


def test_a_killed_worker_is_replaced_and_workers_end_with_a_killed_supervisor(home, upstream):
    def workers():
        return [child for child in supervisor.children() if "spawn_main" in " ".join(child.cmdline())]

    with running_gateway(home, config_for(upstream), "--workers", 2) as gateway:
        supervisor = psutil.Process(gateway.process.pid)
        eventually(lambda: "listening" in gateway.output() and len(workers()) == 2)
        (killed := workers()[0]).kill()
        eventually(lambda: not killed.is_running() and len(workers()) == 2)
        assert ask(gateway).is_success
        supervisor.kill()
        eventually(lambda: refused(gateway))


def test_after_kill_9_every_finished_request_is_in_the_log_and_the_cache_opens(home, upstream):
    with running_gateway(home, config_for(upstream)) as gateway:
        responses = [ask(gateway, chat(100))]
        eventually(lambda: "message indexes" in run(home, "cache").stdout)
        responses += [ask(gateway, chat(100, seed), stream=seed % 2 == 0) for seed in range(1, 11)]
        gateway.process.kill()
    assert [line["request_id"] for line in gateway.audit()] == [r.headers["x-winnow-request-id"] for r in responses]
    shown = run(home, "cache").stdout
    assert int(shown.split("message indexes")[1].split()[0].replace(",", "")) >= len(chat(100))
    with running_gateway(home, config_for(upstream)) as gateway:
        response = ask(gateway, chat(100))
        assert saved(response) == saved(responses[0]) and "x-winnow-fallback" not in response.headers
        assert run(home, "cache", "clear").returncode == 0
        gateway.process.send_signal(signal.SIGINT)
        assert gateway.process.wait(60) == 0 and "Traceback" not in gateway.output()
    assert len(gateway.audit()) == len(responses) + 1


def test_the_default_path_loads_no_large_library_and_connects_only_to_its_upstream(home, upstream):
    with running_gateway(home, config_for(upstream), env={"PYTHONPROFILEIMPORTTIME": "1"}) as gateway:
        assert saved(ask(gateway, chat(100))) > 0
        ends = {(c.laddr.port, c.raddr.port) for c in psutil.Process(gateway.process.pid).net_connections() if c.raddr}
    imported = {line.rpartition("|")[2].strip() for line in gateway.output().splitlines()}
    assert "numpy" in imported and not imported & {"litellm", "duckdb", "torch", "rich", "redis"}
    assert {theirs for ours, theirs in ends if ours != httpx.URL(gateway.url).port} == {httpx.URL(upstream.url).port}


@pytest.mark.parametrize("workers", [1, 3])
def test_a_missing_model_stops_the_start_with_one_message(home, workers):
    (home / "mine.yaml").write_text(yaml.safe_dump({"extends": "dycp", "encoder": {"kind": "remote", "model": "gone"}}))
    route = {"base_url": "http://127.0.0.1:1/v1", "policy": "mine.yaml"}
    (home / "config.yaml").write_text(yaml.safe_dump({"models": {"model": route}}))
    result = run(home, "serve", "--port", 0, "--workers", workers)
    assert result.returncode != 0 and result.stderr.count("policy 'mine'") == 1
    assert "Traceback" not in result.stderr and "listening" not in result.stderr


@pytest.mark.parametrize(
    ("route", "options", "named"),
    [
        ({"api_key_env": "HELD"}, ["--host", "0.0.0.0"], "WINNOW_KEYS"),
        ({"polcy": "auto"}, ["--workers", 2], "did you mean 'policy'"),
        ({}, ["--host", "a..b"], "--host"),
    ],
)
def test_a_mistake_stops_the_start_with_its_remedy(tmp_path, route, options, named):
    route = {"base_url": "http://127.0.0.1:1/v1", **route}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"models": {"model": route}}))
    result = run(tmp_path, "serve", "--port", 0, *options)
    assert result.returncode == 1 and named in result.stderr and len(result.stderr.splitlines()) == 1
