"""Each model's window and prices, and what its upstream has taught about them."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from gateway.config.routes import DEMO, Target
from gateway.errors import UpstreamError, UpstreamTimeout
from gateway.models.hosts import local_url
from gateway.models.known import Served, known_model
from gateway.models.model import WINDOW_MARGIN, Model, Usage
from gateway.models.overflow import read_overflow

logger = logging.getLogger("winnow")

# Clients choose the names that a glob matches, and their own keys.
_MOST_MODELS = 1024
_MOST_LESSONS = 8192
# A self-hosted server may be restarted with another window, and a provider may raise a limit.
_ASK_EVERY = 60.0
_LIMIT_LASTS = 3600.0

_RECENT_RATIOS = 8
# In a shorter prompt the provider's fixed framing outweighs its tokenizer.
_SHORTEST_SAMPLE = 500
# A count below the first was cut or leaves the tools out. No tokenizer reaches the second.
_LEAST_RATIO = 0.9
_MOST_RATIO = 6.0
# A count this close to a truncating server's window is the window's size, not the prompt's.
_FULL = 0.97

# A retry sends at most this share of the refused prompt: a little less if the error explains itself, else much less.
_EXPLAINED_STEP = 0.9
_BLIND_STEP = 0.6


@dataclass(frozen=True, slots=True)
class Sent:
    """A call that was made, as far as the upstream's answer can teach anything about the model."""

    target: Target
    key: bytes
    """Stands for the caller's keys."""
    tokens: int
    """The prompt, as Winnow counts it."""
    output: int | None
    text_only: bool
    """It has no image or file, whose size is a guess, and no tool that the provider runs, which adds to the count."""


@dataclass(slots=True)
class _Description:
    """What holds for every client: from the route, the price map and a self-hosted server's own answers."""

    model: Model = field(default_factory=Model)
    served: Served | None = None
    expires: float = 0.0
    refreshing: asyncio.Task[None] | None = None
    warned: bool = False


@dataclass(slots=True)
class _Limits:
    """Learned from overflows, in the model's own tokens."""

    under: int | None
    """The window that the model was described with. If that changes, the server has been set up anew."""
    expires: float = 0.0
    window: int | None = None
    max_input: int | None = None
    suspected_input: int | None = None


@dataclass(slots=True)
class _Lessons:
    """What one key's calls to one model have shown. Limits differ between accounts, and texts between users."""

    ratios: deque[float]
    """Of the upstream's count to Winnow's, for the latest calls."""
    accepted: int = 0
    """The longest prompt that the upstream has taken."""
    limits: _Limits | None = None

    def limits_for(self, model: Model) -> _Limits:
        if not self.limits or self.limits.under != model.window or time.monotonic() >= self.limits.expires:
            self.limits = _Limits(model.window, time.monotonic() + _LIMIT_LASTS)
        return self.limits

    def applied_to(self, model: Model) -> Model:
        # The upper quartile follows a dense tokenizer at once, and lets one odd request pass.
        ratio = sorted(self.ratios)[len(self.ratios) * 3 // 4]
        limits = self.limits_for(model)
        return replace(
            model,
            scale=max(ratio, 1.0),
            window=_least(model.window, limits.window),
            max_input=_least(model.max_input, limits.max_input),
            suspected_input=limits.suspected_input,
            reserves_output=model.reserves_output or limits.window is not None,
        )


class Catalog:
    def __init__(self, probe: Callable[[Target, str], Awaitable[Served | None]]) -> None:
        """`probe` asks the self-hosted server at a URL about a model."""
        self._probe = probe
        self._descriptions: LRUCache[str, _Description] = LRUCache(_MOST_MODELS)
        self._lessons: LRUCache[tuple[str, bytes], _Lessons] = LRUCache(_MOST_LESSONS)

    async def describe(self, target: Target, key: bytes) -> Model:
        """The model, with what calls under that `key` have taught."""
        description = self._descriptions.get(target.name)
        if description is None:
            description = self._descriptions[target.name] = _Description()
        if time.monotonic() >= description.expires:
            if description.refreshing is None or description.refreshing.done():
                description.refreshing = asyncio.create_task(self._refresh(target, description))
            # Any other server says so if its window has shrunk, so its last answer serves meanwhile.
            if not description.expires or description.model.truncates:
                await asyncio.shield(description.refreshing)
        lessons = self._lessons.get((target.name, key))
        return lessons.applied_to(description.model) if lessons else description.model

    async def _refresh(self, target: Target, description: _Description) -> None:
        expires = math.inf
        if url := local_url(target):
            try:
                description.served = await self._probe(target, url) or description.served
                expires = time.monotonic() + (_ASK_EVERY if description.served else _LIMIT_LASTS)
            except UpstreamTimeout:
                expires = time.monotonic() + _ASK_EVERY
            except UpstreamError:
                expires = 0.0  # It is down, so the next request asks again.
        model = await asyncio.to_thread(known_model, target, description.served)
        description.model = model
        description.expires = expires
        if expires and not (model.window or model.max_input or description.warned or target.provider == DEMO):
            description.warned = True
            logger.warning(
                "No context window is known for %r, so Winnow cannot keep prompts within it until the upstream "
                "reports an overflow. Set `context_window` on its route.",
                target.name[:200],
            )

    def observe(self, sent: Sent, usage: Usage) -> None:
        """Learns from the upstream's count how dense its tokenizer is."""
        description = self._descriptions.get(sent.target.name)
        counted = sent.tokens
        if not (description and sent.text_only and counted >= _SHORTEST_SAMPLE):
            return
        lessons = self._lessons_of(sent, description)
        model = description.model
        if model.truncates and model.window:
            size = max(usage.prompt, counted * lessons.applied_to(model).scale)
            if size >= model.window * _FULL:
                return
        ratio = usage.prompt / counted
        if _LEAST_RATIO <= ratio <= _MOST_RATIO:
            lessons.accepted = max(lessons.accepted, usage.prompt)
            lessons.ratios.append(ratio)

    def overflowed(self, sent: Sent, status: int, reply: bytes) -> Model | None:
        """If this error is a context overflow, the model to plan again for. A limit that it states is remembered."""
        overflow = read_overflow(status, reply)
        description = self._descriptions.get(sent.target.name)
        if not (overflow and description):
            return None
        lessons = self._lessons_of(sent, description)
        counted = sent.tokens
        ratio = (overflow.prompt or 0) / counted
        if sent.text_only and lessons.applied_to(description.model).scale < ratio <= _MOST_RATIO:
            lessons.ratios.extend([ratio] * (_RECENT_RATIOS // 2))
        limits = lessons.limits_for(description.model)
        limits.window = overflow.window or limits.window
        limits.max_input = overflow.max_input or limits.max_input
        limits.expires = time.monotonic() + _LIMIT_LASTS

        model = lessons.applied_to(description.model)
        model = replace(model, scale=max(model.scale, ratio))
        explained = overflow.window or overflow.max_input
        if explained and (model.room(sent.output) or 0) < counted * WINDOW_MARGIN:
            return _within(model, counted * _EXPLAINED_STEP)
        size = counted * model.scale
        if sent.text_only and not (explained or model.truncates) and size > lessons.accepted:
            limits.suspected_input = max(int(size * _BLIND_STEP), lessons.accepted, 1)
        return _within(model, counted * _BLIND_STEP)

    def _lessons_of(self, sent: Sent, description: _Description) -> _Lessons:
        key = (sent.target.name, sent.key)
        if key not in self._lessons:
            self._lessons[key] = _Lessons(deque([description.model.scale], maxlen=_RECENT_RATIOS))
        return self._lessons[key]


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def _within(model: Model, counted: float) -> Model:
    return replace(model, max_input=_least(model.max_input, math.ceil(counted * model.scale)), refused=True)
