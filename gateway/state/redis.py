"""The store across machines: Redis or Valkey."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gateway.errors import StoreError
from gateway.state.store import Entry

PREFIX = "winnow:"
# Seconds of silence after which the server counts as down. It is the most that a request loses to it.
TIMEOUT = 1.0
_PAGE = 1000


class RedisBackend:
    local = False

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        # One more try, for a pooled connection that the server has closed.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        self._client: Any = redis.Redis.from_url(
            url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=retry
        )

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._translated():
            return list(self._client.mget([PREFIX + key for key in keys]))

    def write(self, entries: Mapping[str, Entry]) -> None:
        with self._translated():
            batch = self._client.pipeline(transaction=False)
            for key, (value, ttl) in entries.items():
                if ttl:
                    batch.execute_command("SET", PREFIX + key, value, "PX", math.ceil(ttl * 1000))
                else:
                    batch.unlink(PREFIX + key)
            (batch if entries else batch.ping()).execute()

    def sizes(self) -> Iterator[tuple[str, int]]:
        with self._translated():
            for keys in self._pages():
                batch = self._client.pipeline(transaction=False)
                for key in keys:
                    batch.strlen(key)
                yield from zip((key.decode().removeprefix(PREFIX) for key in keys), batch.execute(), strict=True)

    def clear(self) -> None:
        """Winnow's keys alone: the database may hold others."""
        with self._translated():
            for keys in self._pages():
                self._client.unlink(*keys)

    def close(self) -> None:
        self._client.close()

    def _pages(self) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != 0:
            cursor, keys = self._client.scan(cursor or 0, f"{PREFIX}*", _PAGE)
            if keys:
                yield keys

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError, ValueError) as error:
            # Only its kind: the client library quotes the command that failed, with the value in it.
            raise StoreError(f"The cache in {self.place} cannot be used ({type(error).__name__}).") from None
