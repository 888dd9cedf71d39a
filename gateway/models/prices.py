"""litellm's lists of providers, windows and prices, read as data: importing litellm takes seconds and 200 MB."""

import re
from functools import cache
from itertools import product

import msgspec

from gateway.config.files import packaged
from gateway.models.model import Rate

# OpenAI names a fine-tuned model ft:BASE:ORGANISATION:SUFFIX:ID.
_FINE_TUNED = re.compile(r"^(ft:[^:]+):.*")
# Such as input_cost_per_token_above_272k_tokens_flex. Batches do not pass through Winnow.
_OTHER_PRICE = re.compile(
    r"input_cost_per_token(?=_)"
    r"(?P<suffix>(?:_above_(?P<thousands>\d+)k_tokens)?(?:_(?P<tier>priority|flex|ultrafast|balanced))?)"
)
_UNDOCUMENTED = ("nano-gpt", "sagemaker_nova", "vertex_ai_beta")


class _Prices(msgspec.Struct, frozen=True, gc=False):
    """Dollars a token."""

    input_cost_per_token: float | None = None
    output_cost_per_token: float | None = None
    cache_read_input_token_cost: float | None = None
    cache_creation_input_token_cost: float | None = None


class _PriceStep(_Prices, frozen=True, gc=False):
    range: tuple[float, float] = (0, 0)


class Listing(_Prices, frozen=True, gc=False):
    """One model's entry, under the map's own names."""

    litellm_provider: str = ""
    max_input_tokens: float | None = None
    prompt_cache_min_tokens: float | None = None
    tiered_pricing: tuple[_PriceStep, ...] = ()
    rates: tuple[Rate, ...] = ()
    """Not in the map: `listing` works them out."""


@cache
def _entries() -> dict[str, msgspec.Raw]:
    data = packaged("litellm", "model_prices_and_context_window_backup.json").read_bytes()
    return msgspec.json.decode(data, type=dict[str, msgspec.Raw])


def _decoded(name: str) -> Listing | None:
    try:
        return msgspec.json.decode(_entries()[name], type=Listing)
    except (KeyError, msgspec.ValidationError):  # The file opens with an entry that describes its fields in words.
        return None


def listing(provider: str | None, model: str) -> Listing | None:
    """The provider's own entry, else the maker's. Blocks the first time."""
    candidates = [f"{provider}/{model}", _FINE_TUNED.sub(r"\1", model)]
    if provider in ("openrouter", "bedrock"):
        candidates.append(model.partition("/")[2])  # anthropic/claude-opus-5, converse/us.amazon.nova-pro-v1:0
    for name in candidates:
        found = _decoded(name)
        if found:
            return None if found.litellm_provider == "ollama" else _with_rates(found, _entries()[name])
    return None


def _with_rates(found: Listing, entry: msgspec.Raw) -> Listing:
    if found.tiered_pricing:
        base = found.tiered_pricing[0]
        prices = {name: getattr(base, name) for name in _Prices.__struct_fields__}
        steps = tuple(_rate("", int(step.range[0]), step, base) for step in found.tiered_pricing[1:])
        return msgspec.structs.replace(found, **prices, rates=steps)
    fields = msgspec.json.decode(entry, type=dict[str, object])
    listed = {}
    for match in filter(None, map(_OTHER_PRICE.fullmatch, fields)):
        own = {name: fields.get(name + match["suffix"]) for name in _Prices.__struct_fields__}
        tier = match["tier"] or ""
        above = int(match["thousands"] or 0) * 1000
        listed[tier, above] = _rate(tier, above, msgspec.convert(own, _Prices), found)
    # Where the map has a tier's price and a long prompt's, but none for the two together, both apply.
    tiers = [rate for rate in listed.values() if not rate.above]
    lengths = [rate for rate in listed.values() if not rate.service_tier]
    for fast, long in product(tiers, lengths):
        both = Rate(
            fast.service_tier, long.above, fast.input * long.input, fast.read * long.read, fast.output * long.output
        )
        listed.setdefault((both.service_tier, both.above), both)
    return msgspec.structs.replace(found, rates=tuple(listed[key] for key in sorted(listed)))


def _rate(tier: str, above: int, own: _Prices, base: _Prices) -> Rate:
    plain = _multiple(own.input_cost_per_token, base.input_cost_per_token) or 1.0
    read = _multiple(own.cache_read_input_token_cost, base.cache_read_input_token_cost)
    output = _multiple(own.output_cost_per_token, base.output_cost_per_token)
    return Rate(tier, above, plain, read or plain, output or plain)


def _multiple(price: float | None, base: float | None) -> float | None:
    return round(price / base, 6) if price and base else None


def providers() -> set[str]:
    """Those that litellm can call."""
    data = packaged("litellm", "provider_endpoints_support_backup.json").read_bytes()
    documented = msgspec.json.decode(data, type=dict[str, msgspec.Raw])["providers"]
    return {*msgspec.json.decode(documented, type=dict[str, msgspec.Raw]), *_UNDOCUMENTED}


@cache
def _providers_by_name() -> dict[str, str]:
    listings = {name: _decoded(name) for name in _entries()}
    return {name: found.litellm_provider for name, found in listings.items() if found}


def names(provider: str) -> list[str]:
    """What the map knows that provider to serve, under its own names. Blocks the first time."""
    own = [name for name, served_by in _providers_by_name().items() if served_by.startswith(provider)]
    # Other keys with a slash are price variants, such as 1024-x-1024/gpt-image-1.5.
    return [name.removeprefix(f"{provider}/") for name in own if "/" not in name or name.startswith(f"{provider}/")]
