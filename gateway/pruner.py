"""The library: a request in, what to forward and a report out. The proxy, `prune` and `replay` are its callers."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack, cast, overload

from pydantic import BaseModel

from gateway import jsonio
from gateway.apis.base import Json, Progress, Request, Wire
from gateway.apis.fields import count_at, event_data
from gateway.apis.stitchers import stitcher_for
from gateway.config.files import SHIPPED, parse_tokens
from gateway.config.policy import Policy, load_policy
from gateway.config.routes import Route, Target, resolve
from gateway.config.settings import home, load_config, read_routes
from gateway.conversation import Ask, clean, digest
from gateway.engine import Engine, Options, Pruned
from gateway.models.known import known_model
from gateway.models.model import Bill, Model
from gateway.policies.auto import MOST_ASKS
from gateway.sdk import Result, as_sent, parse_body, result_of, usage_of
from gateway.search.components import RemoteModels
from gateway.search.tokens import count
from gateway.state.store import Store, open_store

__all__ = ["Options", "Pruned", "Pruner", "Result", "prune"]

Reply = TypeVar("Reply")

_MOST_MODELS = 1024


@dataclass(frozen=True, slots=True)
class Discarded:
    """A call that ended in an ask."""

    ask: Ask
    tokens: int
    """Of its output."""
    cost: float
    """Dollars for that output, or 0 where the price is unknown."""


class AskLoop:
    """The calls of one request. `begin` each, pass its reply through `stitcher`, and `discard` it if it asked."""

    def __init__(self, wire: Wire) -> None:
        self.stitcher = stitcher_for(wire)
        self.discarded: list[Discarded] = []
        self._tag = ""

    def begin(self, pruned: Pruned) -> None:
        plan = pruned.plan
        invited = bool(plan.tag) and not plan.withdrawn
        # Once a request has had an invitation, its tag is removed from every later call's reply too.
        self._tag = plan.tag or self._tag
        self.stitcher.begin(self._tag, may_ask=invited and len(self.discarded) < MOST_ASKS)

    def discard(self, pruned: Pruned, ask: Ask, progress: Progress) -> None:
        model = pruned.options.model
        reported = progress.usage.reported if progress.usage else {}
        tokens = count_at(reported, "completion_tokens") or count_at(reported, "output_tokens") or 0
        if not (tokens and progress.ended):
            # A call that is cancelled has reported no output, or only its first token.
            tokens = max(tokens, round(count(clean(self.stitcher.output)) * model.scale))
        self.discarded.append(Discarded(ask, tokens, tokens * (model.output_price or 0) / 1e6))


class CallOptions(TypedDict, total=False):
    """What may be set for one request."""

    api: Literal["chat", "responses", "messages"] | None
    """By default it is told from the body."""
    policy: str | Path | None
    budget: int | str | None
    """The most prompt tokens to forward. The least of this, the Pruner's and the route's holds."""
    user: str
    """Nothing that is held for one user serves another."""
    headers: Mapping[str, str] | None
    """Those that the caller will send."""


class Pruner(Engine):
    """Prunes requests, and holds each conversation's plan so that the provider's prompt cache stays warm.

    One instance serves any number of conversations, threads and event loops. `prune` and `report` take what an SDK
    has. The inherited `plan` and `settle` are for callers that parse requests themselves.
    """

    def __init__(
        self,
        store: Store | None = None,
        folder: Path | None = None,
        remote: RemoteModels | None = None,
        *,
        policy: str | Path | None = None,
        budget: int | str | None = None,
        window: int | str | None = None,
        config: str | Path | None = None,
    ) -> None:
        """`policy` is a built-in policy's name or a file. `window` replaces what is known of every model's window.

        `config` is a gateway's config.yaml, whose routes, policies and store then apply. The first three arguments
        are for the gateway's own use.
        """
        settings = load_config(Path(config)) if config else None
        self._own_store = open_store(settings.store, home()) if settings else None
        super().__init__(store or self._own_store, folder or home() / "cache", remote)
        self._routes = settings.routes if settings else None
        self._policies = dict(settings.policies) if settings else {}
        self._default_policy = self._policy(policy) if policy else None
        self._budget = parse_tokens(budget, "budget")
        self._window = parse_tokens(window, "window")
        self._described = lru_cache(_MOST_MODELS)(self._describe)

    @overload
    def prune(self, body: bytes, **call: Unpack[CallOptions]) -> Result[bytes]: ...

    @overload
    def prune(self, body: Mapping[str, Any], **call: Unpack[CallOptions]) -> Result[Json]: ...

    def prune(self, body: bytes | Mapping[str, Any], **call: Unpack[CallOptions]) -> Result[Any]:
        """`body` is a request of any of the three APIs. Raises InvalidRequest, which may be a ContextOverflow."""
        wire, request = parse_body(body, call.get("api"))
        pruned = self.plan(request, self._options(request, call))
        # The caller may never report, and the next turn must find this plan all the same.
        self.settle(pruned, None)
        return result_of(body, wire, pruned, call.get("headers"))

    @overload
    async def aprune(self, body: bytes, **call: Unpack[CallOptions]) -> Result[bytes]: ...

    @overload
    async def aprune(self, body: Mapping[str, Any], **call: Unpack[CallOptions]) -> Result[Json]: ...

    async def aprune(self, body: bytes | Mapping[str, Any], **call: Unpack[CallOptions]) -> Result[Any]:
        """`prune` on a thread, so that the event loop stays free."""
        return await asyncio.to_thread(lambda: self.prune(body, **call))

    def report(self, result: Result[Any], reply: object) -> Bill:
        """Takes the provider's reply, or only its usage, as an SDK's object, a dict or bytes. It does not block.

        The usage shows whether the prompt cache really hits, which the next plan takes into account.
        """
        return self.settle(result.pruned, usage_of(result.wire, reply))

    def complete(
        self, body: Mapping[str, Any], send: Callable[[Result[Json]], Reply], **call: Unpack[CallOptions]
    ) -> Reply:
        """Prunes a request, has `send` make the call, and calls again if the model asks for what it lacks.

        `send` returns the reply as an SDK's object, a dict or bytes. The last one is returned, without any tag.
        """
        calls = _Calls(self, body, call)
        while True:
            reply = calls.take_reply(send(calls.plan()))
            if not calls.settle():
                return reply

    async def acomplete(
        self, body: Mapping[str, Any], send: Callable[[Result[Json]], Awaitable[Reply]], **call: Unpack[CallOptions]
    ) -> Reply:
        """`complete` for an async `send`."""
        calls = await asyncio.to_thread(_Calls, self, body, call)
        while True:
            reply = calls.take_reply(await send(await asyncio.to_thread(calls.plan)))
            if not calls.settle():
                return reply

    def stream(
        self, body: Mapping[str, Any], send: Callable[[Result[Json]], Iterable[Any]], **call: Unpack[CallOptions]
    ) -> Iterator[Json]:
        """`complete` for a `send` that returns a stream of events. It gives one reply's events, as dicts."""
        calls = _Calls(self, body, call)
        asked = True
        while asked:
            events = send(calls.plan())
            try:
                for event in events:
                    yield from calls.take_event(event)
                    if calls.stitcher.ask:
                        break
                yield from calls.take_end()
            finally:
                asked = calls.settle()
                close = getattr(events, "close", None)
                if close:
                    close()

    async def astream(
        self,
        body: Mapping[str, Any],
        send: Callable[[Result[Json]], Awaitable[AsyncIterable[Any]]],
        **call: Unpack[CallOptions],
    ) -> AsyncIterator[Json]:
        """`stream` for an async `send`."""
        calls = await asyncio.to_thread(_Calls, self, body, call)
        asked = True
        while asked:
            events = await send(await asyncio.to_thread(calls.plan))
            try:
                async for event in events:
                    for shown in calls.take_event(event):
                        yield shown
                    if calls.stitcher.ask:
                        break
                for shown in calls.take_end():
                    yield shown
            finally:
                asked = calls.settle()
                close = getattr(events, "aclose", None) or getattr(events, "close", None)
                if close:
                    await close()

    def close(self) -> None:
        """Writes out and closes the store that `config` named. Without one there is nothing to close."""
        if self._own_store:
            self._own_store.close()

    def _options(self, request: Request, call: CallOptions) -> Options:
        unknown = call.keys() - CallOptions.__annotations__.keys()
        if unknown:
            raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
        target, model = self._described(request.model)
        reference = call.get("policy")
        chosen = self._policy(reference) if reference else self._default_policy
        policy = chosen or self._policy(target.policy)
        budgets = [parse_tokens(call.get("budget"), "budget"), self._budget, target.budget]
        budget = min(filter(None, budgets), default=None)
        scope = digest(call.get("user", "").encode(errors="replace"), target.name.encode(errors="replace"))
        # Only the gateway sees a later request that goes on from a stored response, and can refuse it.
        return Options(policy, model, budget, scope, time.time(), prunes_stored=False)

    def _policy(self, reference: str | Path) -> Policy:
        name = str(reference)
        if name not in self._policies:
            self._policies[name] = load_policy(name, Path())
        return self._policies[name]

    def _describe(self, name: str) -> tuple[Target, Model]:
        target = resolve(self._routes or {}, name) or resolve(_shipped_routes(), name) or _unrouted(name)
        if self._window:
            target = target.model_copy(update={"context_window": self._window})
        return target, known_model(target)


class _Calls:
    """The calls for one request of a caller who lets the model ask: `plan` each, take its reply, and `settle` it."""

    def __init__(self, pruner: Pruner, body: Mapping[str, Any], call: CallOptions) -> None:
        self._pruner = pruner
        self._body = body
        self._headers = call.get("headers")
        self._wire, request = parse_body(body, call.get("api"))
        self._pruned = pruner.plan(request, replace(pruner._options(request, call), answers_asks=True))
        self._progress = Progress()
        self._loop = AskLoop(self._wire)
        self.stitcher = self._loop.stitcher

    def plan(self) -> Result[Json]:
        if self._loop.discarded:
            self._pruned = self._pruner.plan_again(self._pruned, self._loop.discarded[-1].ask, self._progress.usage)
        self._progress = Progress()
        self._loop.begin(self._pruned)
        return result_of(self._body, self._wire, self._pruned, self._headers)

    def take_reply(self, reply: Reply) -> Reply:
        self._progress = Progress(usage=usage_of(self._wire, reply), ended=True)
        data = reply if isinstance(reply, bytes) else jsonio.dumps(reply, as_sent)
        cleaned = self.stitcher.whole(data)
        if cleaned is data or self.stitcher.ask:
            return reply
        if isinstance(reply, BaseModel):
            return reply.model_validate(jsonio.loads(cleaned))
        return cast(Reply, cleaned if isinstance(reply, bytes) else jsonio.loads(cleaned))

    def take_event(self, event: object) -> list[Json]:
        source = b"data: %b\n\n" % jsonio.dumps(event, as_sent)
        self._wire.follow(source, self._progress)
        return list(map(event_data, self.stitcher.feed(source)))

    def take_end(self) -> list[Json]:
        return list(map(event_data, self.stitcher.finish()))

    def settle(self) -> bool:
        """True if the model asked, so that a further call is due."""
        self._pruner.settle(self._pruned, self._progress.usage)
        ask = self.stitcher.ask
        if ask:
            self._loop.discard(self._pruned, ask, self._progress)
        return ask is not None


def prune(
    messages: Sequence[Any],
    *,
    model: str,
    policy: str | Path | None = None,
    budget: int | str | None = None,
    tools: Sequence[Any] | None = None,
) -> Result[Json]:
    """Prunes a list of chat completions or Anthropic messages. `tools` are only counted.

    All calls share one Pruner, so a conversation's plan is held from turn to turn.
    """
    body = {"model": model, "messages": messages}
    if tools:
        body["tools"] = tools
    result = _shared_pruner().prune(body, policy=policy, budget=budget)
    if "thinking" not in result.body:
        return result
    # The caller sends only the messages, so it cannot ask Claude to overlook thinking that a cut has invalidated.
    request = replace(result.pruned.request, remedy="strip")
    return result_of(body, result.wire, replace(result.pruned, request=request), None)


@cache
def _shared_pruner() -> Pruner:
    return Pruner()


@cache
def _shipped_routes() -> Mapping[str, Route]:
    return read_routes(SHIPPED / "config.yaml")


def _unrouted(name: str) -> Target:
    """A name may be in litellm's form, such as anthropic/claude-sonnet-4-5."""
    provider, _, model = name.partition("/")
    if not model:
        return Target.model_construct(name=name, model=name)
    return Target.model_construct(name=name, model=model, provider=provider)
