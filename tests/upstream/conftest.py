import pytest
import yaml

from gateway.config.settings import load_config


@pytest.fixture
def configure(tmp_path):
    """Loads a config.yaml with these routes."""

    def load(models):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"models": models}, sort_keys=False))
        return load_config(tmp_path / "config.yaml")

    return load
