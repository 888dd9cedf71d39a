"""Has requests answered through a gateway that serves nobody else. `verify` and the answer benchmark both use it."""

import os
import random
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection, HTTPException, HTTPResponse
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import msgspec
import yaml

from gateway import jsonio
from gateway.apis import CHAT, RESPONSES
from gateway.apis.base import Json
from gateway.audit.record import FOLDER, Record, find, log_files
from gateway.audit.wording import printable, shortened
from gateway.config.policy import Policy
from gateway.config.routes import Route
from gateway.config.settings import Config, home, load_config
from gateway.conversation import Call
from gateway.engine import Engine, Pruned
from gateway.errors import WinnowError
from gateway.replay.chats import logged_usage
from gateway.replay.transcripts import SavedRequest
from gateway.search.lexicon import load_lexicon
from gateway.state.store import BufferedStore, open_store

LONGEST_WAIT = 120.0
# How often a call is made, by the status that it gets. A busy provider is worth a longer wait than a failing one.
_TRIES = {429: 9, 503: 9, 529: 9, 500: 3, 502: 3}
# Only this request is at fault. Any other refusal would meet the next one too.
_BAD_REQUEST = (400, 413, 422)
_LOOPBACK = "127.0.0.1"
_ERROR_LENGTH = 300
_PATIENCE = 3600.0


class Refused(WinnowError):
    """One request got no answer. Others may."""


class FellBack(WinnowError):
    """The answer is not the policy's, so it says nothing about the policy."""


class Stopped(WinnowError):
    """The run is ending, and makes no further call."""


class Answer(msgspec.Struct, frozen=True):
    text: str
    calls: list[Call]
    output_tokens: int | None
    record: Record
    """The gateway's own account of the request."""

    def __str__(self) -> str:
        calls = [f"[calls {call.name} with {call.arguments}]" for call in self.calls]
        return "\n".join([self.text, *calls]).strip()


class Listening(Protocol):
    @property
    def port(self) -> int: ...


# Given a config file, a folder for its output and its environment, runs a gateway.
Start = Callable[[Path, Path, Mapping[str, str]], AbstractContextManager[Listening]]


@dataclass(frozen=True)
class Setup:
    """A gateway's configuration and data, in a folder that is deleted afterwards."""

    folder: Path
    config: Config

    def policy(self, name: str) -> Policy:
        return self.config.policy(_own_name(name))


def _own_name(policy: str) -> str:
    return f"{policy}-patient"


@contextmanager
def private_setup(routes: Mapping[str, Route], policies: Sequence[Policy]) -> Iterator[Setup]:
    """No route is in shadow here, and no policy has a deadline, which many unseen histories at once would pass."""
    with TemporaryDirectory(prefix="winnow-verify-") as name:
        folder = Path(name)
        files = []
        for policy in policies:
            fields = policy.model_dump(mode="json", exclude={"name", "extends"}, exclude_none=True)
            files.append(f"{_own_name(policy.name)}.yaml")
            (folder / files[-1]).write_text(yaml.safe_dump({**fields, "deadline": _PATIENCE}), encoding="utf-8")
        wanted = set(Route.model_fields) - {"policy", "shadow", "exclude"}
        models = {
            name: route.model_dump(mode="json", include=wanted, exclude_none=True) for name, route in routes.items()
        }
        config = {"models": models, "policies": files, "store": {"redis_url": None}, "audit": {"console": False}}
        (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
        yield Setup(folder, load_config(folder / "config.yaml"))


@contextmanager
def connect(setup: Setup, start: Start) -> Iterator["Client"]:
    cache = setup.folder / "cache"
    cache.mkdir(mode=0o700, exist_ok=True)
    # The gateway would otherwise build it again.
    load_lexicon(home() / "cache")
    for lexicon in (home() / "cache").glob("lexicon-*.npz"):
        shutil.copy(lexicon, cache)
    environment = {**os.environ, "WINNOW_HOME": str(setup.folder)}
    with (
        closing(open_store(setup.config.store, setup.folder)) as store,
        start(setup.config.path, setup.folder, environment) as gateway,
    ):
        yield Client(setup, gateway.port, store)


@dataclass(frozen=True)
class Client:
    """Its methods block, and may be called from many threads."""

    setup: Setup
    port: int
    store: BufferedStore
    """The gateway's own."""
    writing: threading.Lock = field(default_factory=threading.Lock)
    stopping: threading.Event = field(default_factory=threading.Event)

    def hold(self, earlier: Pruned, seconds_ago: float) -> None:
        """Leaves the gateway as if it had forwarded this plan then, so that the next turn continues from it."""
        options = replace(earlier.options, time=time.time() - seconds_ago)
        ledger = earlier.ledger
        if ledger.previous:
            # Saving a plan deletes its conversation's older ones, which another sample may be about to continue.
            ledger = replace(ledger, previous=replace(ledger.previous, ancestors=()))
        with self.writing:
            Engine(self.store, self.setup.folder / "cache").settle(
                replace(earlier, options=options, ledger=ledger), None
            )
            self.store.flush().result()
            if self.store.failing:
                raise WinnowError(f"the gateway's cache in {self.setup.folder} cannot be written")

    def answer(self, request: SavedRequest, policy: str | None = None, budget: int | None = None) -> Answer:
        """With no `policy` the request goes whole. Waits and tries again while the provider is busy."""
        headers = {"content-type": "application/json", "anthropic-version": "2023-06-01"}
        headers["x-winnow-policy"] = _own_name(policy) if policy else "off"
        if budget:
            headers["x-winnow-budget"] = str(budget)
        wait = 0.0
        for attempt in count(1):
            if self.stopping.wait(wait):
                raise Stopped("the run was stopped")
            response, body = self._post(request, headers)
            if attempt >= _TRIES.get(response.status, 1):
                break
            wait = _wait(response, attempt)
        if response.status == 200:
            return self._read(request, response, body)
        error = Refused if response.status in _BAD_REQUEST else WinnowError
        raise error(f"{request.model} answered {response.status}: {_cause(body)}")

    def _post(self, request: SavedRequest, headers: Mapping[str, str]) -> tuple[HTTPResponse, bytes]:
        try:
            with closing(HTTPConnection(_LOOPBACK, self.port)) as connection:
                connection.request("POST", f"/v1{request.wire.path}", request.body(), headers)
                response = connection.getresponse()
                return response, response.read()
        except (OSError, HTTPException) as error:
            raise WinnowError(f"the call to {request.model} broke off: {error}") from None

    def _read(self, request: SavedRequest, response: HTTPResponse, body: bytes) -> Answer:
        record = find(log_files([self.setup.folder / FOLDER]), response.headers["x-winnow-request-id"])
        if record is None:
            raise WinnowError(f"the gateway could not write its audit log in {self.setup.folder}")
        if record.fallback:
            raise FellBack(f"the gateway could not plan as the policy says (fallback: {record.fallback})")
        try:
            reply = jsonio.loads(body)
            messages = replace(request, reply=list(map(jsonio.dumps, _said(request, reply)))).parse_reply()
        except (ValueError, LookupError, TypeError, WinnowError):
            raise Refused(f"the reply of {request.model} is not one that its API gives: {_cause(body)}") from None
        text = "\n".join(message.content for message in messages).strip()
        calls = [call for message in messages for call in message.calls]
        return Answer(text, calls, logged_usage(reply.get("usage"))[1], record)


def _said(request: SavedRequest, reply: Json) -> list[Json]:
    """The reply, as the messages that a client would add to its history."""
    if request.wire is RESPONSES:
        return list(reply["output"])
    if request.wire is CHAT:
        return [reply["choices"][0]["message"]]
    return [{"role": "assistant", "content": reply["content"]}]


def _wait(response: HTTPResponse, attempt: int) -> float:
    """As long as the provider says. Otherwise it doubles, and varies so that threads do not return together."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            return min(LONGEST_WAIT, max(0.0, float(response.headers.get(header, "")) * unit))
    return min(LONGEST_WAIT, 2.0**attempt * random.uniform(0.25, 0.5))


def _cause(body: bytes) -> str:
    text = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        text = str(jsonio.loads(body)["error"]["message"])
    return printable(shortened(text, _ERROR_LENGTH))
