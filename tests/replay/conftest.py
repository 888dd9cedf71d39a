import pytest

from tests.audit.conftest import offline, upstream

__all__ = ["offline", "upstream"]


@pytest.fixture(autouse=True)
def user_home(tmp_path_factory, monkeypatch):
    """A developer's own sessions must never be found."""
    folder = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    monkeypatch.delenv("CODEX_HOME", raising=False)
    return folder
