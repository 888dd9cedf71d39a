"""The store that the configuration asks for."""

from pathlib import Path

from gateway.config.store import StoreSettings
from gateway.store.base import Store
from gateway.store.disk import DiskStore


def open_store(settings: StoreSettings, home: Path) -> Store:
    return DiskStore(home / "cache", settings.max_size)
