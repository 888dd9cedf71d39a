"""Whose key a call is made with."""

import os
from collections.abc import Mapping

from gateway.config.routes import Route
from gateway.errors import ConfigError

KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# Local servers take placeholders such as "x" or "ollama", and to hide those would garble their errors.
_SHORTEST_SECRET = 8


def held_key(route: Route) -> str | None:
    if not route.api_key_env:
        return None
    key = os.environ.get(route.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError(f"This model's route needs the variable {route.api_key_env} to hold a key, on one line.")
    return key


def callers_key(headers: Mapping[str, str]) -> str | None:
    value = next((headers[name] for name in KEY_HEADERS if headers.get(name)), "")
    return (value[6:] if value[:7].lower() in ("bearer ", "bearer") else value).strip() or None


def without_key(text: bytes, key: str | None) -> bytes:
    return text.replace(key.encode(), b"[key]") if key and len(key) >= _SHORTEST_SECRET else text
