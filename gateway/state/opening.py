"""The store that the configuration asks for."""

from importlib.util import find_spec
from pathlib import Path

from gateway.config.settings import StoreSettings
from gateway.errors import ConfigError
from gateway.state.disk import DiskBackend
from gateway.state.store import Backend, BufferedStore


def open_backend(settings: StoreSettings, home: Path) -> Backend:
    if not settings.redis_url:
        return DiskBackend(home / "cache", settings.max_size)
    if not find_spec("redis"):
        raise ConfigError("A Redis store needs the `redis` extra: pip install 'winnow-gateway[redis]'")
    from gateway.state.redis import RedisBackend

    return RedisBackend(settings.redis_url)


def open_store(settings: StoreSettings, home: Path, workers: bool = False) -> BufferedStore:
    return BufferedStore(open_backend(settings, home), workers)
