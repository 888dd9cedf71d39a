"""Data files inside other packages, found without importing them: both imports are slow and have side effects."""

from importlib.util import find_spec
from pathlib import Path

from gateway.errors import ConfigError


def packaged(package: str, *path: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ConfigError(f"The package {package} is missing. Reinstall winnow-gateway.")
    return Path(spec.origin).parent.joinpath(*path)
