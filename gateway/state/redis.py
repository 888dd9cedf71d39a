"""The store across machines: Redis or Valkey."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gateway.errors import StoreError

PREFIX = "winnow:"
# Seconds of silence after which the server counts as down, unless the URL has a `socket_timeout`.
TIMEOUT = 0.5
# A request asks several times, so a server also counts as down once this many calls in a row have been slow.
SLOW_CALLS = 3
# A call is slow if it takes more than this share of the timeout, and these seconds for each key.
SLOW_SHARE = 0.25
SECONDS_PER_KEY = 0.0005
_PAGE = 1000


class RedisBackend:
    local = False

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        # One more try, for a pooled connection that the server has closed.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        timeout = float(dict(parse_qsl(parts.query)).get("socket_timeout", TIMEOUT))
        self._client: Any = redis.Redis.from_url(
            url, socket_timeout=timeout, socket_connect_timeout=timeout, retry=retry
        )
        self._patience = timeout * SLOW_SHARE
        self._slow_calls = 0

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._translated(), self._timed(len(keys)):
            return list(self._client.mget([PREFIX + key for key in keys]))

    def write(self, entries: Mapping[str, tuple[bytes, float]]) -> None:
        with self._translated(), self._timed(len(entries)):
            batch = self._client.pipeline(transaction=False)
            for key, (value, ttl) in entries.items():
                if ttl:
                    batch.execute_command("SET", PREFIX + key, value, "PX", math.ceil(ttl * 1000))
                else:
                    batch.unlink(PREFIX + key)
            if not entries:
                batch.ping()
            batch.execute()

    def sizes(self) -> Iterator[tuple[str, int]]:
        with self._translated():
            for keys in self._pages():
                batch = self._client.pipeline(transaction=False)
                for key in keys:
                    batch.strlen(key)
                names = [key.decode().removeprefix(PREFIX) for key in keys]
                yield from zip(names, batch.execute(), strict=True)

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
    def _timed(self, keys: int) -> Iterator[None]:
        start = time.monotonic()
        yield
        elapsed = time.monotonic() - start
        slow = elapsed > self._patience + keys * SECONDS_PER_KEY
        self._slow_calls = self._slow_calls + 1 if slow else 0
        if self._slow_calls >= SLOW_CALLS:
            raise StoreError(f"The cache in {self.place} is too slow (an answer took {elapsed * 1000:.0f} ms).")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except redis.TimeoutError:
            # It has to be quick again before it is trusted.
            self._slow_calls = SLOW_CALLS
            raise StoreError(f"The cache in {self.place} is too slow, or does not answer.") from None
        except (redis.RedisError, OSError, ValueError) as error:
            # Only its kind: the client library quotes the command that failed, with the value in it.
            raise StoreError(f"The cache in {self.place} cannot be used ({type(error).__name__}).") from None
