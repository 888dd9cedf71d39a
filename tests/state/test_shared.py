"""Several processes behind one store."""

import asyncio
import itertools
import sys
from contextlib import closing

import pytest
import yaml
from typer.testing import CliRunner

from gateway.cli.main import app
from gateway.config.settings import StoreSettings
from gateway.errors import ConfigError
from gateway.state import store as buffered
from gateway.state.memory import RecordStore
from gateway.state.store import open_backend, open_store
from harness.calls import ask, saved
from harness.conversations import assistant, chat, user
from harness.servers import eventually, running_gateway
from harness.stores import running_redis
from harness.upstreams import chat_upstream
from tests.conftest import need_module, need_program


@pytest.fixture
def server(tmp_path):
    need_module("redis", "redis")
    need_program("redis-server")
    with running_redis(tmp_path) as server:
        yield server


@pytest.fixture(params=["disk", "redis"])
def settings(request):
    return {"redis_url": request.getfixturevalue("server").url} if request.param == "redis" else {}


def opened(settings, home):
    return closing(open_store(StoreSettings(**settings), home, workers=True))


def test_what_is_shared_can_at_once_be_read_by_another_worker_and_expires(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(buffered, "LINGER", 60)
    monkeypatch.setattr(buffered, "SHARE_TIMEOUT", 60)
    with opened(settings, tmp_path) as store:
        store.flush().result(60)
        with opened(settings, tmp_path) as other:
            store.put({"plan1:a": b"lasting"})
            store.put({"plan1:b": b"brief"}, ttl=0.01)
            asyncio.run(store.share())
            assert other.get(["plan1:a", "plan1:c"]) == [b"lasting", None]
            eventually(lambda: other.get(["plan1:b"]) == [None])


def test_a_deleted_record_is_gone_at_once_and_then_for_every_worker(settings, tmp_path):
    with opened(settings, tmp_path) as store:
        records = RecordStore(store, "plan1", str, 600, 10_000)
        records.put(b"a", "dropped")
        records.put(b"b", "kept")
        store.flush().result(60)
        records.delete([b"a", b"never stored"])
        assert [records.get(b"a"), records.get(b"b")] == [None, "kept"]
    with closing(open_backend(StoreSettings(**settings), tmp_path)) as backend:
        assert [key for key, _ in backend.sizes()] == [f"plan1:{b'b'.hex()}"]


@pytest.mark.parametrize("delay", [0.7, 0.2], ids=["past the timeout", "within it"])
def test_a_slow_redis_counts_as_failing_is_logged_and_is_used_again_once_it_is_quick(server, tmp_path, caplog, delay):
    with server.behind_a_relay() as relay, opened({"redis_url": relay.url}, tmp_path) as store:
        eventually(lambda: store.put({"plan1:a": b"a"}) or store.flush().result(60) or not store.failing)
        relay.delay = delay
        for _ in range(3):
            store.get(["plan1:a"])
        assert store.failing
        assert "is too slow" in caplog.text
        store.flush().result(60)
        assert store.failing, "a slow answer is no recovery"
        assert store.get(["plan1:a"]) == [None]
        relay.delay = 0
        eventually(lambda: store.get(["plan1:a"]) == [b"a"])
    assert "works again" in caplog.text


def test_the_cache_command_shows_each_kind_and_clears_them(settings, tmp_path):
    def cache(*args):
        command = ["cache", *args, "--config", str(tmp_path / "config.yaml")]
        return " ".join(CliRunner().invoke(app, command, env={"WINNOW_HOME": str(tmp_path)}).output.split())

    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"models": {"demo": {"provider": "demo"}}, "store": settings}))
    assert cache().endswith("is empty.")
    with opened(settings, tmp_path) as store:
        store.put({f"static1.1:{n}": bytes(996) for n in range(2000)} | {"plan1:a": b"a", "summary1:a": b"a"})
    assert all(row in cache() for row in ("message indexes 2,000 2.00 MB", "plans 1 ", "summaries 1 "))
    assert cache("clear").startswith("Cleared") and cache().endswith("is empty.")


def test_clearing_redis_leaves_the_keys_of_others(server, tmp_path):
    import redis

    from gateway.state.redis import RedisBackend

    with redis.Redis.from_url(server.url) as client, closing(RedisBackend(server.url)) as backend:
        client.mset({"theirs": "a", "winnow:plan1:a": "b"})
        backend.clear()
        assert client.keys() == [b"theirs"]


def test_a_wrong_password_is_a_miss_and_is_not_logged(server, tmp_path, caplog):
    with opened({"redis_url": server.url.replace("redis://", "Valkey://me:hunter2@")}, tmp_path) as store:
        assert store.get(["plan1:a"]) == [None] and store.failing
    eventually(lambda: "AuthenticationError" in caplog.text)
    assert "hunter2" not in caplog.text


def test_a_mistaken_url_or_a_missing_extra_names_its_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("WINNOW_REDIS_URL", "redis://:pass/word@127.0.0.1")
    with pytest.raises(ConfigError, match=r"WINNOW_REDIS_URL.*percent-encoded$"):
        StoreSettings()
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match="`redis` extra"):
        open_store(StoreSettings(redis_url="redis://127.0.0.1:1"), tmp_path)


def test_replicas_continue_each_others_conversations_and_outlive_redis(server, new_home):
    def converse(gateways, seed):
        """What each turn of a conversation is expected to cost, which depends on finding the turn before it."""
        messages, costs = chat(150, seed), []
        for turn, gateway in zip(range(6), itertools.cycle(gateways)):
            response = ask(
                gateway, messages, headers={"authorization": f"Bearer {len(gateways)}"}, stream=turn % 2 == 0
            )
            line = gateway.audit_of(response)
            costs.append((line["status"], line["tokens_out"], line["cost"], line["fallback"]))
            messages = [*messages, assistant(f"Answer {turn}."), user(f"And what about the pear tree, part {turn}?")]
        return costs

    def mark(gateway):
        response = ask(gateway, chat(100, next(seeds)), headers={"x-winnow-policy": "dycp"})
        assert saved(response) > 0
        return response.headers.get("x-winnow-fallback")

    seeds, env = itertools.count(10), {"WINNOW_REDIS_URL": server.url}
    with chat_upstream() as upstream:
        config = {"models": {"model": {"base_url": upstream.url, "price": {"input": 1, "cache_read": 0.1}}}}
        with running_gateway(new_home(), config, env=env) as one, running_gateway(new_home(), config, env=env) as two:
            assert converse([one], seed=1) == converse([one, two], seed=1)
            with server.frozen():
                assert mark(one) == "store"
            eventually(lambda: mark(one) is None)
            server.kill()
            assert mark(one) == mark(two) == "store"
            server.start()
            eventually(lambda: mark(one) is None and mark(two) is None)
