"""Each model's window and prices, and what its upstream has taught about them."""

from gateway.config.routes import Target
from gateway.model import LOCAL_CACHE, Model, PromptCache, Usage
from gateway.upstream.dispatch import Upstreams


def known_model(target: Target) -> Model:
    """What can be said without asking the upstream."""
    price, cache = target.price, LOCAL_CACHE
    if not (price and price.input):
        return Model(target.context_window, price=price.input if price else None)
    if price.cache_read is None:
        return Model(target.context_window, price=price.input, cache=None)
    write = (price.cache_write or price.input) / price.input
    cache = PromptCache(price.cache_read / price.input, write, target.cache_ttl or 300.0)
    return Model(target.context_window, price=price.input, cache=cache)


class Catalog:
    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams

    async def describe(self, target: Target) -> Model:
        return known_model(target)

    def observe(self, target: Target, counted: int, usage: Usage) -> None:
        """The upstream reported `usage` for a prompt that Winnow counted as `counted` tokens."""

    def overflowed(self, target: Target, counted: int, output: int | None, status: int, reply: bytes) -> bool:
        """Whether this error is a context overflow. If so, `describe` gives less room from now on."""
        return False
