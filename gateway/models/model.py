"""What is known about the model behind a route, and what it reports having read."""

from dataclasses import dataclass, replace

# Reserved for the answer when the request names no output limit: an eighth of the window, up to this.
DEFAULT_OUTPUT = 4096
# Providers frame messages and schemas in ways that a count from outside cannot see.
WINDOW_MARGIN = 0.98
LONG_WRITE = 2.0


@dataclass(frozen=True, slots=True)
class PromptCache:
    """A provider's prefix cache. `read` and `write` are multiples of the input price."""

    read: float
    write: float = 1.0
    ttl: float = 300.0
    minimum: int = 1024
    opt_in: bool = False


# Assumed where no price is known, or the price is zero: local servers keep the last prompt until they need the room.
LOCAL_CACHE = PromptCache(read=0.05, ttl=3600.0, minimum=0)


@dataclass(frozen=True, slots=True)
class Model:
    window: int | None = None
    """Prompt and answer together."""
    max_input: int | None = None
    price: float | None = None
    """Dollars per million input tokens."""
    cache: PromptCache | None = LOCAL_CACHE
    scale: float = 1.0
    """The model's tokens for each one that Winnow counts."""
    truncates: bool = False
    """The server cuts a long prompt without saying so; clients made for it expect never to be refused."""

    def room(self, requested_output: int | None) -> int | None:
        """The most prompt tokens, as Winnow counts them, that the model takes."""
        limits = [self.max_input] if self.max_input else []
        if self.window:
            output = requested_output or min(self.window // 8, DEFAULT_OUTPUT)
            # Clients of such a server often allow more output than its whole window.
            limits.append(self.window - (min(output, self.window // 2) if self.truncates else output))
        return max(0, int(min(limits) * WINDOW_MARGIN / self.scale)) if limits else None

    def keeping_for(self, ttl: float | None) -> "Model":
        """With the lifetime that a request asks of the cache. An opt-in cache charges more to keep for an hour."""
        if not (self.cache and ttl):
            return self
        write = LONG_WRITE if self.cache.opt_in and ttl >= 3600 else self.cache.write
        return replace(self, cache=replace(self.cache, ttl=ttl, write=write))


@dataclass(frozen=True, slots=True)
class Usage:
    """A provider's count. `prompt` includes the cached tokens; None stands for a figure that was not reported."""

    prompt: int
    cached: int | None
    written: int | None
    reported: dict[str, object]


@dataclass(frozen=True, slots=True)
class Bill:
    """Dollars for a request's input, and for the same request without Winnow. None where the price is unknown."""

    cost: float | None = None
    cost_without: float | None = None
    measured: bool = False
    """`cost` rests on the provider's own counts, of cached tokens too."""
