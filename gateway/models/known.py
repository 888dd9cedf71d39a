"""What can be said of a model without asking its upstream: from its route, its family and the price map."""

import math
import re
from dataclasses import dataclass, replace

from gateway.config.files import suggest
from gateway.config.routes import DEMO, Price, Target, is_subscription, looks_like_ollama, provider_of
from gateway.config.settings import Config
from gateway.errors import ConfigError
from gateway.models import prices
from gateway.models.model import HOUR, LOCAL_CACHE, UNPRICED_CACHE, Model, PromptCache

# A model's tokens for each of o200k's, until its upstream has reported some. Claude's are known to be 15 to 20% more,
# and Ollama serves many models with a small vocabulary.
_FOREIGN_SCALE = 1.15
_DENSE_SCALE = 1.25
_OPENAI = re.compile(r"(^|[/:])(gpt-(?!3|4$|4-)|chatgpt-|o\d)")
# The map gives most models' whole window as their input limit. These caps of OpenAI's, and Gemini's, leave output out.
_INPUT_CAPS = (272_000, 922_000)
_PER_MILLION = 1e6
OLLAMA_WINDOW = 4096

_DAY = 24 * HOUR
_CLAUDE_CACHE = PromptCache(read=0.1, write=1.25, opt_in=True, long_write=2.0)
_NOVA_CACHE = PromptCache(read=0.25, opt_in=True)
_BREAKPOINT_CACHE = PromptCache(
    read=0.1, write=1.25, ttl=1800.0, max_ttl=_DAY, at_breakpoints=True, long_write=2.5, long_ttl=12 * HOUR
)
# GPT-5.6 and later. Azure's gpt-35-turbo is not among them.
_HITS_AT_BREAKPOINTS = re.compile(r"(^|[/:.])gpt-(5\.([6-9]|\d\d)|[6-9]\b)")
# OpenAI's models that keep a prompt for an hour at most. Its others may keep one for a day.
_BRIEF_RETENTION = re.compile(r"(^|[/:])((chat)?gpt-4o|o\d)")


@dataclass(frozen=True, slots=True)
class Served:
    """What a self-hosted server says of a model."""

    window: int | None
    truncates: bool = False
    loaded_at: float = 0.0
    relayed: bool = False
    """The server passes the call on to a hosted model."""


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
    listed = prices.Listing() if served else _listing(target)
    price = target.price or _price(listed)
    model = Model(
        window=target.context_window,
        price=price.input if price else None,
        output_price=price.output if price else None,
        rates=() if target.price else listed.rates,
        cache=_cache(target, price, listed, served),
        scale=_scale(target, served),
        reserves_output=not _is_claude(target),
    )
    if served:
        return _as_served(model, served)
    if model.window or not listed.max_input_tokens:
        return model
    limit = int(listed.max_input_tokens)
    if limit in _INPUT_CAPS or provider_of(target) == "gemini":
        return replace(model, max_input=limit)
    return replace(model, window=limit)


def _listing(target: Target) -> prices.Listing:
    provider = provider_of(target)
    if provider == DEMO or (target.context_window and target.price):
        return prices.Listing()
    return prices.listing(provider, target.model) or prices.Listing()


def _as_served(model: Model, served: Served) -> Model:
    window = model.window or served.window
    if served.truncates and served.window and window:
        window = min(window, served.window)  # A route cannot make Ollama's window larger: the prompt would be cut.
    return replace(model, window=window, truncates=served.truncates, loaded_at=served.loaded_at)


def _is_claude(target: Target) -> bool:
    return "claude" in target.model.lower() or target.provider == "anthropic"


def _scale(target: Target, served: Served | None) -> float:
    if target.provider == DEMO or _OPENAI.search(target.model):
        return 1.0
    return _DENSE_SCALE if _is_claude(target) or (served and served.truncates) else _FOREIGN_SCALE


def _price(listed: prices.Listing) -> Price | None:
    if listed.input_cost_per_token is None:
        return None
    return Price.model_construct(
        input=_per_million(listed.input_cost_per_token),
        output=_per_million(listed.output_cost_per_token),
        cache_read=_per_million(listed.cache_read_input_token_cost),
        cache_write=_per_million(listed.cache_creation_input_token_cost),
    )


def _per_million(per_token: float | None) -> float | None:
    return None if per_token is None else round(per_token * _PER_MILLION, 6)


def _cache(target: Target, price: Price | None, listed: prices.Listing, served: Served | None) -> PromptCache | None:
    family = _family_cache(target)
    if price and price.input:
        if price.cache_read is None:
            return None
        write = price.cache_write or price.input
        cache = replace(family, read=price.cache_read / price.input, write=write / price.input)
    elif served:
        cache = UNPRICED_CACHE if served.relayed else LOCAL_CACHE
    else:
        cache = family if _is_claude(target) or family.at_breakpoints else UNPRICED_CACHE
    if listed.prompt_cache_min_tokens:
        cache = replace(cache, minimum=int(listed.prompt_cache_min_tokens))
    if target.cache_ttl:
        cache = replace(cache, ttl=target.cache_ttl, max_ttl=None)
    return cache


def _family_cache(target: Target) -> PromptCache:
    """How long a family's cache lasts, from what size, and whether it must be asked for. A price replaces `read`."""
    name = target.model.lower()
    if _is_claude(target):
        return _CLAUDE_CACHE
    if target.provider == "bedrock" and "nova" in name:
        return _NOVA_CACHE
    if _HITS_AT_BREAKPOINTS.search(name):
        return replace(_BREAKPOINT_CACHE, takes_marks=not is_subscription(target))
    if _OPENAI.search(name):
        return PromptCache(read=0.1, max_ttl=HOUR if _BRIEF_RETENTION.search(name) else _DAY)
    unknown = PromptCache(read=0.1, max_ttl=math.inf)
    if "gemini" in name:
        return replace(unknown, minimum=2048 if "gemini-2" in name else 4096)
    if provider_of(target) == "deepseek":
        return replace(unknown, ttl=HOUR, minimum=64)
    return unknown
