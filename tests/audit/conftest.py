import pytest
import yaml

from harness.records import PRICE
from harness.upstreams import chat_upstream


@pytest.fixture(scope="module")
def upstream():
    with chat_upstream() as upstream:
        yield upstream


@pytest.fixture
def offline(home, upstream, monkeypatch):
    """A configuration for commands that must send nothing, with an upstream that would notice."""
    models = {
        "m": {"price": PRICE},
        "flat": {"price": {"input": 2.0}},
        "small": {"price": PRICE, "context_window": 2000, "policy": "recent"},
        "unpriced": {},
    }
    defaults = {"base_url": upstream.url, "context_window": 200_000}
    (home / "config.yaml").write_text(yaml.safe_dump({"defaults": defaults, "models": models}))
    monkeypatch.setenv("WINNOW_HOME", str(home))
    monkeypatch.setenv("WINNOW_CONFIG", str(home / "config.yaml"))
    upstream.reset()
    yield home
    assert upstream.requests == []
