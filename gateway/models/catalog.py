"""Each model's window and prices, and what its upstream has taught about them."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from gateway.config.routes import DEMO, Target
from gateway.errors import UpstreamError, UpstreamTimeout
from gateway.models.hosts import local_url, looks_like_ollama
from gateway.models.known import Served, known_model
from gateway.models.model import WINDOW_MARGIN, Model, Usage
from gateway.models.overflow import Overflow, read_overflow

logger = logging.getLogger("winnow")

# Clients choose the names that a glob matches.
_MOST_MODELS = 1024
# A self-hosted server may be restarted with another window, and a provider may raise a limit.
_ASK_EVERY = 60.0
_LIMIT_LASTS = 3600.0

_RECENT_RATIOS = 8
# In a shorter prompt the provider's fixed framing outweighs its tokenizer.
_SHORTEST_SAMPLE = 500
# A count below this range was cut or leaves the tools out; one above it includes a search's results or the like.
_PLAUSIBLE = (0.9, 6.0)
# A count this close to a truncating server's window is the window's size, not the prompt's.
_FULL = 0.97

# A retry sends at most this share of the refused prompt: a little less if the error explains itself, else much less.
_EXPLAINED_STEP = 0.9
_BLIND_STEP = 0.6


@dataclass(slots=True)
class _Entry:
    served: Served | None = None
    base: Model = field(default_factory=Model)
    model: Model = field(default_factory=Model)
    """`base` with all that has been learned."""
    expires: float = 0.0
    asking: asyncio.Task[None] | None = None
    warned: bool = False
    ratios: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_RATIOS))
    accepted: int = 0
    """The longest prompt that the upstream has taken."""
    limits: Overflow = field(default_factory=Overflow)
    limits_until: float = 0.0

    def update(self) -> None:
        """The upper quartile follows a dense tokenizer at once, and lets one odd request pass."""
        base, scale = self.base, sorted(self.ratios)[len(self.ratios) * 3 // 4]
        window, max_input = _least(base.window, self.limits.window), _least(base.max_input, self.limits.max_input)
        self.model = replace(base, window=window, max_input=max_input, scale=max(scale, 1.0))

    def limit(self, window: int | None, max_input: int | None) -> None:
        self.limits = Overflow(window or self.limits.window, max_input or self.limits.max_input)
        self.limits_until = time.monotonic() + _LIMIT_LASTS
        self.expires = min(self.expires, self.limits_until)
        self.update()


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


class Catalog:
    def __init__(self, probe: Callable[[Target, str], Awaitable[Served | None]]) -> None:
        """`probe` asks the self-hosted server at a URL about a model."""
        self._probe = probe
        self._entries: dict[str, _Entry] = {}

    async def describe(self, target: Target) -> Model:
        if (entry := self._entries.get(target.name)) is None:
            if len(self._entries) >= _MOST_MODELS:
                del self._entries[next(iter(self._entries))]
            entry = self._entries[target.name] = _Entry()
        if time.monotonic() >= entry.expires:
            if entry.asking is None or entry.asking.done():
                entry.asking = asyncio.create_task(self._refresh(target, entry))
            # Any other server says so if its window has shrunk, so its last answer serves meanwhile.
            if not entry.expires or entry.base.truncates:
                await asyncio.shield(entry.asking)
        return entry.model

    async def _refresh(self, target: Target, entry: _Entry) -> None:
        expires = math.inf
        if (url := local_url(target)) and (not target.context_window or looks_like_ollama(target)):
            try:
                entry.served = await self._probe(target, url) or entry.served
                expires = time.monotonic() + (_ASK_EVERY if entry.served else _LIMIT_LASTS)
            except UpstreamError as error:
                expires = time.monotonic() + _ASK_EVERY if isinstance(error, UpstreamTimeout) else 0.0
        base = await asyncio.to_thread(known_model, target, entry.served)
        if base != entry.base or time.monotonic() >= entry.limits_until:
            entry.limits, entry.limits_until = Overflow(), math.inf
        if not entry.ratios:
            entry.ratios.append(base.scale)
        entry.base, entry.expires = base, min(expires, entry.limits_until)
        entry.update()
        if expires and not (base.window or base.max_input or entry.warned or target.provider == DEMO):
            entry.warned = True
            logger.warning(
                "No context window is known for %r, so Winnow cannot keep prompts within it until the upstream "
                "reports an overflow. Set `context_window` on its route.",
                target.name[:200],
            )

    def observe(self, target: Target, counted: int, usage: Usage) -> None:
        """The upstream reported `usage` for a prompt that Winnow counted as `counted` tokens."""
        if counted < _SHORTEST_SAMPLE or not (entry := self._entries.get(target.name)) or not entry.ratios:
            return
        window = entry.model.window or math.inf
        if entry.model.truncates and max(usage.prompt, counted * entry.model.scale) >= window * _FULL:
            return
        if _PLAUSIBLE[0] <= usage.prompt / counted <= _PLAUSIBLE[1]:
            entry.accepted = max(entry.accepted, usage.prompt)
            entry.ratios.append(usage.prompt / counted)
            entry.update()

    def overflowed(
        self, target: Target, counted: int, output: int | None, status: int, reply: bytes, text_only: bool = True
    ) -> Model | None:
        """If this error is a context overflow, the terms to try again on. `describe` remembers what holds for all.

        The size of an image or a file is a guess, so unless the prompt was `text_only` its count teaches nothing.
        """
        overflow, entry = read_overflow(status, reply), self._entries.get(target.name)
        if not (overflow and entry and entry.ratios):
            return None
        explained, ratio = overflow.window or overflow.max_input, (overflow.prompt or 0) / counted
        if text_only and entry.model.scale < ratio <= _PLAUSIBLE[1]:
            entry.ratios.extend([ratio] * (_RECENT_RATIOS // 2))
            entry.update()
        if explained:
            entry.limit(overflow.window, overflow.max_input)
        model = replace(entry.model, scale=max(entry.model.scale, ratio))
        if explained and (model.room(output) or 0) < counted * WINDOW_MARGIN:
            return _within(model, counted * _EXPLAINED_STEP)
        size = counted * model.scale
        if text_only and not (explained or model.truncates) and size > entry.accepted:
            entry.limit(None, max(int(size * _BLIND_STEP), entry.accepted, 1))
        return _within(model, counted * _BLIND_STEP)


def _within(model: Model, counted: float) -> Model:
    return replace(model, max_input=_least(model.max_input, math.ceil(counted * model.scale)), refused=True)
