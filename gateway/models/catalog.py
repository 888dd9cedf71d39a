"""Each model's window and prices, and what its upstream has taught about them."""

import asyncio
import logging
import math
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from gateway.config.routes import DEMO, Target, local_url
from gateway.errors import UpstreamError, UpstreamTimeout
from gateway.models.known import Served, known_model
from gateway.models.model import WINDOW_MARGIN, Model, Usage

# llama.cpp first gave its overflow as a 500. A 429 that speaks of too many tokens is a rate limit.
_STATUSES = (400, 413, 422, 500)
# A server's own words come first. What follows "input" in a validation error is the client's text.
_READ_BYTES = 1500
_ECHO = re.compile(r"""['"]input\\?['"]:""")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_SMALLEST_LIMIT = 256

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


def _any_of(*patterns: str, then: str = "") -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(patterns)}){then}")


# Every server words it anew, but each names the prompt's size or the context's, and says that it is too much.
_SIZE = _any_of(
    r"context[ _](?:length|window|size|limit)",
    r"(?:input|prompt|model|sequence) length",
    r"(?:inputs?|prompt)[`']? tokens?\b",
    r"(?:input|prompt|conversation|messages?) (?:is |are )?too long",
    r"(?:length of|tokens in) the (?:input|prompt|messages)",
    r"(?<!output )(?<!completion )token limit",
)
_EXCESS = _any_of(
    "exceed",
    "overflow",
    "maximum",
    "reduce",
    r"too (?:long|large|many)",
    r"(?:longer|larger|greater) than",
    r"(?:must|should) be (?:<|less|at most|\[)",
    r"(?:is|of) only \d",
)
# These limit tokens too, but not those of one prompt.
_ALLOWANCE = _any_of(r"rate.?limit", r"per (?:min|hour|day)", "quota", "throttl", "please wait", "credits", "daily")

_FIGURE = r"(\d{1,9})"
_WINDOW = _any_of(
    r"context (?:length|window|size) (?:is only |of only |is |of |\()",
    "maximum model length of ",
    "too large for model with ",
    r'"n_ctx\\?": ?',
    r"\+ \d+ > ",
    r"max_new_tokens[`']? must (?:be <= |not exceed )",
    "while limit is ",
    then=_FIGURE,
)
_MAX_INPUT = _any_of(
    r"(?:configured|the) limit of ",
    "tokens > ",
    r"tokens allowed \(?",
    "maximum prompt length is ",
    "token limit: ",
    "prompt cannot exceed ",
    r"input length should be \[1, ",
    then=_FIGURE,
)
_PROMPT = _any_of(
    "resulted in ",
    "prompt is too long: ",
    r"token count (?:\(|of )",
    r'"n_prompt_tokens\\?": ?',
    "exceed context limit: ",
    r"(?:prompt|request) (?:contains|has) ",
    r"\((?=\d+ in the messages)",
    r"you passed (?=\d+ input tokens)",
    r"the input \(",
    "given: ",
    "current length is ",
    then=_FIGURE,
)


@dataclass(frozen=True, slots=True)
class Overflow:
    """In the model's own tokens. None for a figure that the error does not give."""

    window: int | None = None
    max_input: int | None = None
    prompt: int | None = None


def read_overflow(status: int, reply: bytes) -> Overflow | None:
    """`reply` is the body of an error. None if that is not an overflow."""
    if status not in _STATUSES:
        return None
    text = reply[:_READ_BYTES].decode(errors="replace").lower()
    text = _ECHO.split(text)[0].replace(r"\u003e", ">").replace(r"\u003c", "<")
    text = _THOUSANDS_COMMA.sub("", text)
    if not (_SIZE.search(text) and _EXCESS.search(text)) or _ALLOWANCE.search(text):
        return None
    return Overflow(_figure(_WINDOW, text), _figure(_MAX_INPUT, text), _figure(_PROMPT, text))


def _figure(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    figure = int(match[1]) if match else 0
    return figure if figure >= _SMALLEST_LIMIT else None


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
        url = local_url(target)
        if url:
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
