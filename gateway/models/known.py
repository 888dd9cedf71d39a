"""What can be said of a model without asking its upstream: from its route, its family and the price map."""

import re
from dataclasses import dataclass, replace

from gateway.config.files import suggest
from gateway.config.routes import DEMO, Price, Target
from gateway.config.settings import Config
from gateway.errors import ConfigError
from gateway.models import prices
from gateway.models.hosts import looks_like_ollama, provider_of
from gateway.models.model import LOCAL_CACHE, Model, PromptCache

# A model's tokens for each of o200k's, until its upstream has reported some. Claude's are known to be 15 to 20% more,
# and Ollama serves many models with a small vocabulary.
_FOREIGN_SCALE = 1.15
_DENSE_SCALE = 1.25
_OPENAI = re.compile(r"(^|[/:])(gpt-(?!3|4$|4-)|chatgpt-|o\d)")
# The map gives most models' whole window as their input limit. These caps of OpenAI's, and Gemini's, leave output out.
_INPUT_CAPS = (272_000, 922_000)
_PER_MILLION = 1e6
OLLAMA_WINDOW = 4096

_CLAUDE_CACHE = PromptCache(read=0.1, write=1.25, opt_in=True)


@dataclass(frozen=True, slots=True)
class Served:
    """What a self-hosted server says of a model."""

    window: int
    truncates: bool = False


def check_providers(config: Config) -> None:
    """Raises ConfigError for a `provider` that litellm does not have."""
    named = {name: route.provider for name, route in config.routes.items() if route.provider}
    known = {DEMO, *prices.providers()} if named else set()
    for name, provider in named.items():
        if provider not in known:
            problem = f"unknown provider '{provider}'; {suggest(provider, known)}"
            raise ConfigError(f"{config.path}: models.{name}.provider: {problem}")


def known_model(target: Target, served: Served | None = None) -> Model:
    """`served` is what a self-hosted server said. No network; the first call may block to read the price map."""
    if served is None and looks_like_ollama(target):
        served = Served(target.context_window or OLLAMA_WINDOW, truncates=True)
    provider, window = provider_of(target), target.context_window
    needs_map = not (served or provider == DEMO or (window and target.price))
    listed = (prices.listing(provider, target.model) if needs_map else None) or prices.Listing()
    price = target.price or _price(listed)
    model = Model(
        window, price=price.input if price else None, cache=_cache(target, price, listed), scale=_scale(target, served)
    )
    if served:
        # A route cannot make Ollama's window larger: it would only cut the prompt.
        window = min(window, served.window) if window and served.truncates else window or served.window
        return replace(model, window=window, truncates=served.truncates)
    if window or not (limit := int(listed.max_input_tokens or 0)):
        return model
    return (
        replace(model, max_input=limit)
        if limit in _INPUT_CAPS or provider == "gemini"
        else replace(model, window=limit)
    )


def _is_claude(target: Target) -> bool:
    return "claude" in target.model.lower() or target.provider == "anthropic"


def _scale(target: Target, served: Served | None) -> float:
    if target.provider == DEMO or _OPENAI.search(target.model):
        return 1.0
    return _DENSE_SCALE if _is_claude(target) or (served and served.truncates) else _FOREIGN_SCALE


def _price(listed: prices.Listing) -> Price | None:
    if listed.input_cost_per_token is None:
        return None
    costs = (listed.input_cost_per_token, listed.cache_read_input_token_cost, listed.cache_creation_input_token_cost)
    plain, read, write = (None if cost is None else round(cost * _PER_MILLION, 6) for cost in costs)
    return Price.model_construct(input=plain, cache_read=read, cache_write=write)


def _cache(target: Target, price: Price | None, listed: prices.Listing) -> PromptCache | None:
    if not (price and price.input):
        cache = _CLAUDE_CACHE if _is_claude(target) else LOCAL_CACHE
    elif price.cache_read is None:
        return None
    else:
        write = (price.cache_write or price.input) / price.input
        cache = replace(_terms(target, write), read=price.cache_read / price.input, write=write)
    minimum = int(listed.prompt_cache_min_tokens or cache.minimum)
    return replace(cache, minimum=minimum, ttl=target.cache_ttl or cache.ttl)


def _terms(target: Target, write: float) -> PromptCache:
    """How long a family's cache lasts, from what size, and whether it must be asked for."""
    name = target.model.lower()
    if _is_claude(target) or (target.provider == "bedrock" and "nova" in name):
        return _CLAUDE_CACHE
    if _OPENAI.search(name) and write > 1:
        return PromptCache(0, ttl=1800.0)  # From GPT-5.6 on, which are those that charge for a write.
    if "gemini" in name:
        return PromptCache(0, minimum=2048 if "gemini-2" in name else 4096)
    if provider_of(target) == "deepseek":
        return PromptCache(0, ttl=3600.0, minimum=64)
    return PromptCache(0)
