"""What is known about the model behind a route, and what it reports having read."""

import math
from dataclasses import dataclass, replace

# Reserved for the answer when the request names no output limit: an eighth of the window, up to this.
DEFAULT_OUTPUT = 4096
# Providers frame messages and schemas in ways that a count from outside cannot see.
WINDOW_MARGIN = 0.98
HOUR = 3600.0

# OpenAI takes either name, and reports the second.
_TIER_ALIASES = {"fast": "priority"}


@dataclass(frozen=True, slots=True)
class PromptCache:
    """A provider's prefix cache. Its prices are multiples of the input price, and its lifetimes idle seconds."""

    read: float
    write: float = 1.0
    ttl: float = 300.0
    """A prefix lasts at least this long."""
    max_ttl: float | None = None
    """It may last this long. None if `ttl` is exact."""
    minimum: int = 1024
    opt_in: bool = False
    """Only what a request marks is cached, as with Claude."""
    at_breakpoints: bool = False
    """A hit ends where an earlier request ended or was marked, as from GPT-5.6 on."""
    takes_marks: bool = True
    """False where a breakpoint of Winnow's might be refused."""
    long_write: float | None = None
    """The price of a write whose mark asks for `long_ttl`."""
    long_ttl: float = HOUR

    def for_request(self, asked: float | None, client_marks: bool) -> "PromptCache":
        """With the lifetime that a request has `asked` for, and the price of writing for that long."""
        route_asks = self.opt_in and self.ttl >= self.long_ttl
        long = asked == self.long_ttl if client_marks else route_asks
        cache = replace(self, write=self.long_write) if long and self.long_write else self
        if not asked:
            return cache
        if self.max_ttl is None:
            return replace(cache, ttl=asked)
        return replace(cache, max_ttl=max(self.max_ttl, asked))


# Assumed where no price is known. A pause is not taken for a miss until the reported usage shows it to be one.
UNPRICED_CACHE = PromptCache(read=0.05, ttl=HOUR, max_ttl=math.inf, minimum=0)
# A self-hosted server's cost is time. It keeps a prompt until it needs the room, and does not compute it again.
LOCAL_CACHE = replace(UNPRICED_CACHE, read=0.01)


@dataclass(frozen=True, slots=True)
class Rate:
    """Multiples of the base prices, for a prompt of more than `above` tokens on a service tier."""

    service_tier: str = ""
    above: int = 0
    input: float = 1.0
    """Applies to cache writes too."""
    read: float = 1.0
    output: float = 1.0


BASE_RATE = Rate()


@dataclass(frozen=True, slots=True)
class Model:
    window: int | None = None
    """Prompt and answer together."""
    max_input: int | None = None
    price: float | None = None
    """Dollars per million input tokens."""
    cache: PromptCache | None = UNPRICED_CACHE
    scale: float = 1.0
    """The model's tokens for each one that Winnow counts."""
    truncates: bool = False
    """The server cuts a long prompt without saying so; clients made for it expect never to be refused."""
    output_price: float | None = None
    """Dollars per million output tokens."""
    rates: tuple[Rate, ...] = ()
    """In order of `above`, within each service tier."""
    reserves_output: bool = True
    """The provider refuses a prompt that leaves less of the window than the requested output."""
    suspected_input: int | None = None
    """A guess at `max_input`, from a refusal that gave no figure."""
    refused: bool = False
    """The upstream has just refused this request as too long."""
    loaded_at: float = 0.0
    """When a self-hosted server last had to load the model, which empties its cache. Seconds since the epoch."""

    def room(self, requested_output: int | None) -> int | None:
        """The prompt tokens, as Winnow counts them, that are safe to send. Pruning aims at this."""
        limits = [limit for limit in (self.max_input, self.suspected_input) if limit]
        if self.window:
            limits.append(self.window - self._answer_room(self.window, requested_output))
        if not limits:
            return None
        return max(0, int(min(limits) * WINDOW_MARGIN / self.scale))

    def capacity(self, requested_output: int | None) -> int | None:
        """The prompt tokens past which Winnow refuses a request or shortens its newest messages.

        It has no margin where the upstream would report an overflow itself: a prompt that may fit is sent.
        """
        if self.truncates or self.refused:
            return self.room(requested_output)
        limits = [self.max_input] if self.max_input else []
        if self.window:
            reserved = requested_output if requested_output and self.reserves_output else 0
            limits.append(max(0, self.window - reserved))
        return min(limits, default=None)

    def _answer_room(self, window: int, requested: int | None) -> int:
        if not requested:
            return min(window // 8, DEFAULT_OUTPUT)
        if self.truncates:
            return min(requested, window // 2)  # Clients of such a server often allow more than its whole window.
        return requested if self.reserves_output else min(requested, window // 8)

    def rate(self, prompt: float, service_tier: str = "") -> Rate:
        """For a prompt of that many of the model's own tokens. A tier with no listed price has the standard one."""
        service_tier = _TIER_ALIASES.get(service_tier, service_tier)
        found = BASE_RATE
        for tier in ("", service_tier):
            for rate in self.rates:
                if rate.service_tier == tier and prompt > rate.above:
                    found = rate
        return found

    def for_request(self, asked_ttl: float | None, client_marks: bool) -> "Model":
        if not self.cache:
            return self
        cache = self.cache.for_request(asked_ttl, client_marks)
        return self if cache is self.cache else replace(self, cache=cache)


@dataclass(frozen=True, slots=True)
class Usage:
    """A provider's count. `prompt` includes the cached tokens; None stands for a figure that was not reported."""

    prompt: int
    cached: int | None
    written: int | None
    reported: dict[str, object]
    written_long: int | None = None
    """The part of `written` that is kept for the cache's longer lifetime."""
    service_tier: str | None = None


@dataclass(frozen=True, slots=True)
class Bill:
    """Dollars for a request's input, and for the same request without Winnow. None where the price is unknown."""

    cost: float | None = None
    cost_without: float | None = None
    measured: bool = False
    """`cost` rests on the provider's own counts, of cached tokens too."""
