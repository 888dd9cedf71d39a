"""SIGHUP: new routes, policies and keys while the gateway runs."""

import asyncio
import os
import signal
import subprocess
import threading
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import yaml
from aiohttp import web

from gateway.errors import ConfigError
from gateway.proxy.reloading import SettingsFiles
from harness.calls import CLIENT, HELLO, ask, code, saved
from harness.conversations import chat
from harness.servers import eventually, running_gateway, winnow
from harness.upstreams import chat_upstream, chunk, event, failing, streaming

OLD = "old-0123456789abcdef"
NEW = "new-0123456789abcdef"
# Each call opens a connection of its own, so this many reach every worker.
CALLS = 12


def keys(client, upstream):
    return f"WINNOW_KEYS=alice={client}\nHELD={upstream}\n"


def config_for(upstream, **models):
    return {"models": {"model": {"base_url": upstream.url, "api_key_env": "HELD", "policy": "mine.yaml"}, **models}}


def signed(key):
    return {"x-winnow-key": key}


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "two workers"])
def running(request, new_home):
    home = new_home()
    (home / "keys.env").write_text(keys(OLD, "first-key"))
    (home / "mine.yaml").write_text("extends: auto")
    options = ["--workers", request.param, "--keys-file", home / "keys.env"]
    with (
        chat_upstream() as first,
        chat_upstream() as second,
        running_gateway(home, config_for(first), *options) as gateway,
    ):
        eventually(lambda: "listening" in gateway.output())
        yield SimpleNamespace(gateway=gateway, first=first, second=second)
        assert "Traceback" not in gateway.output()


@pytest.fixture
def world(running):
    assert reload(running.gateway, config_for(running.first), keys(OLD, "first-key"), "extends: 'off'") is None
    return running


def reload(gateway, config=None, key_lines=None, policy=None):
    """What the gateway says if it keeps its old settings."""

    def reports():
        return [line for line in gateway.output().splitlines() if "reloaded" in line]

    text = yaml.safe_dump(config) if isinstance(config, dict) else config
    for name, content in {"config.yaml": text, "keys.env": key_lines, "mine.yaml": policy}.items():
        if content is not None:
            (gateway.home / name).write_text(content)
    before = len(reports())
    gateway.process.send_signal(signal.SIGHUP)
    [report] = eventually(lambda: reports()[before:])
    return report if "not reloaded" in report else None


def test_every_worker_takes_new_routes_policies_and_keys_while_a_stream_goes_on(world):
    gateway = world.gateway
    release = threading.Event()
    rest = chunk({"content": " two"}, "stop") + event(b"[DONE]")
    world.first.script(streaming(chunk({"content": "One"}), lambda _: asyncio.to_thread(release.wait, 120), rest))
    body = {"model": "model", "messages": HELLO, "stream": True}
    with CLIENT.stream("POST", f"{gateway.url}/v1/chat/completions", json=body, headers=signed(OLD)) as stream:
        assert reload(gateway, config_for(world.second), keys(NEW, "second-key"), "extends: dycp") is None
        for _ in range(CALLS):
            assert code(ask(gateway, headers=signed(OLD))) == (401, "invalid_api_key")
            assert saved(ask(gateway, chat(100), headers=signed(NEW))) > 0
        release.set()
        assert stream.read().endswith(rest)
    assert [call.headers["authorization"] for call in world.second.requests[-CALLS:]] == ["Bearer second-key"] * CALLS
    assert gateway.audit_of(stream)["status"] == 200


def test_a_request_that_is_open_keeps_its_key_so_the_old_host_never_sees_the_new_one(world):
    async def overflow_after_a_reload(request):
        await asyncio.to_thread(reload, world.gateway, config_for(world.second), keys(OLD, "second-key"))
        return await failing(400, "Too long.", "context_length_exceeded")(request)

    world.first.reset()
    world.first.script(overflow_after_a_reload)
    assert ask(world.gateway, chat(100), headers={**signed(OLD), "x-winnow-policy": "auto"}).is_success
    assert [call.headers["authorization"] for call in world.first.requests] == ["Bearer first-key"] * 2
    assert ask(world.gateway, headers=signed(OLD)).is_success
    assert world.second.last.headers["authorization"] == "Bearer second-key"


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"config": "models: {model: {polcy: auto}}"}, "did you mean 'policy'"),
        ({"config": "models: {model: {provider: demo}}\naudit: {console: false}"}, "needs a restart"),
        ({"policy": "{extends: dycp, encoder: {kind: remote, model: gone}}"}, "policy 'mine'"),
        ({"key_lines": f"WINNOW_KEYS alice={NEW}"}, "keys.env, line 1"),
        ({"key_lines": ""}, "no longer sets WINNOW_KEYS"),
    ],
)
def test_a_bad_file_leaves_all_the_old_settings_and_says_why(world, files, named):
    report = reload(world.gateway, **{"key_lines": keys(NEW, "second-key"), **files})
    assert named in report
    assert NEW not in report
    for _ in range(CALLS):
        assert ask(world.gateway, headers=signed(OLD)).is_success
        assert world.first.last.headers["authorization"] == "Bearer first-key"


def test_a_remote_encoder_follows_its_route(world):
    async def embed(request):
        texts = request["received"].json["input"]
        return web.json_response({"data": [{"index": n, "embedding": [1, len(text)]} for n, text in enumerate(texts)]})

    policy = "{extends: dycp, encoder: {kind: remote, model: embedder}}"
    for _ in range(2):
        with chat_upstream(embed) as embedder:
            config = config_for(world.first, embedder={"base_url": embedder.url})
            assert reload(world.gateway, config, policy=policy) is None
            assert "x-winnow-fallback" not in ask(world.gateway, chat(100), headers=signed(OLD)).headers
            assert embedder.requests


def test_the_last_good_settings_outlast_a_bad_file_and_the_death_of_every_worker(world):
    assert reload(world.gateway, key_lines=keys(NEW, "second-key")) is None
    assert reload(world.gateway, config="not: [valid")
    for child in psutil.Process(world.gateway.process.pid).children():
        if "spawn_main" in " ".join(child.cmdline()):
            child.kill()
            eventually(lambda child=child: not child.is_running())
    assert ask(world.gateway, headers=signed(NEW)).is_success
    assert world.first.last.headers["authorization"] == "Bearer second-key"


def test_closing_its_terminal_still_stops_the_gateway(home):
    (home / "config.yaml").write_text("models: {demo: {provider: demo}}")
    window, terminal = os.openpty()
    command = winnow("serve", "--config", home / "config.yaml", "--port", 0)
    with subprocess.Popen(command, env={**os.environ, "WINNOW_HOME": str(home)}, stderr=terminal) as process:
        try:
            assert b"listening" in os.read(window, 1000)
            os.close(window)
            process.send_signal(signal.SIGHUP)
            process.wait(60)
        finally:
            process.kill()
            os.close(terminal)


@pytest.fixture
def read_keys(tmp_path):
    (tmp_path / "config.yaml").write_text("models: {demo: {provider: demo}}")

    def read(content):
        (tmp_path / "keys.env").write_bytes(content)
        return SettingsFiles(tmp_path / "config.yaml", tmp_path / "keys.env").current

    with patch.dict(os.environ):
        yield read


def test_a_keys_file_is_read_as_editors_and_shells_write_it(read_keys):
    text = f"\ufeff# Clients\r\nexport WINNOW_KEYS=\"alice={OLD},bob={NEW}\"\r\n\r\n  HELD = 'a#b='  \r\n"
    settings = read_keys(text.encode())
    assert settings.config.client_keys.holder(NEW) == "bob"
    assert os.environ["HELD"] == "a#b="


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("HELD=secret".encode("utf-16"), "not UTF-8"),
        (b"HELD=secret\nHELD=other", "line 2"),
        (b"HELD=secret # a comment", "line 1"),
        (b'HELD="secret', "line 1"),
        (b"secret", "line 1"),
    ],
)
def test_a_keys_file_that_could_be_misread_is_refused_without_showing_a_key(read_keys, content, named):
    with pytest.raises(ConfigError, match=named) as raised:
        read_keys(content)
    assert "secret" not in str(raised.value)
