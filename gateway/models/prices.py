"""litellm's lists of providers, windows and prices, read as data: importing litellm takes seconds and 200 MB."""

import re
from functools import cache

import msgspec

from gateway.packaged import packaged

# OpenAI names a fine-tuned model ft:BASE:ORGANISATION:SUFFIX:ID.
_FINE_TUNED = re.compile(r"^(ft:[^:]+):.*")
_UNDOCUMENTED = ("nano-gpt", "sagemaker_nova", "vertex_ai_beta")


class Listing(msgspec.Struct, frozen=True, gc=False):
    """Prices are dollars a token."""

    litellm_provider: str = ""
    max_input_tokens: float | None = None
    input_cost_per_token: float | None = None
    cache_read_input_token_cost: float | None = None
    cache_creation_input_token_cost: float | None = None
    prompt_cache_min_tokens: float | None = None


@cache
def _listings() -> dict[str, Listing]:
    data = packaged("litellm", "model_prices_and_context_window_backup.json").read_bytes()
    listings, decoder = {}, msgspec.json.Decoder(Listing)
    for name, raw in msgspec.json.decode(data, type=dict[str, msgspec.Raw]).items():
        try:
            listings[name] = decoder.decode(raw)
        except msgspec.ValidationError:
            continue  # The file opens with an entry that describes its fields in words.
    return listings


def listing(provider: str | None, model: str) -> Listing | None:
    """The provider's own entry, else the maker's. Blocks the first time."""
    names = [f"{provider}/{model}", _FINE_TUNED.sub(r"\1", model)]
    if provider in ("openrouter", "bedrock"):
        names.append(model.partition("/")[2])  # anthropic/claude-opus-5, converse/us.amazon.nova-pro-v1:0
    found = next(filter(None, map(_listings().get, names)), None)
    return None if found and found.litellm_provider == "ollama" else found


def providers() -> set[str]:
    """Those that litellm can call."""
    data = packaged("litellm", "provider_endpoints_support_backup.json").read_bytes()
    documented = msgspec.json.decode(data, type=dict[str, msgspec.Raw])["providers"]
    return {*msgspec.json.decode(documented, type=dict[str, msgspec.Raw]), *_UNDOCUMENTED}


def names(provider: str) -> list[str]:
    """What the map knows that provider to serve, under its own names. Blocks the first time."""
    own = [name for name, entry in _listings().items() if entry.litellm_provider.startswith(provider)]
    # Other keys with a slash are price variants, such as 1024-x-1024/gpt-image-1.5.
    return [name.removeprefix(f"{provider}/") for name in own if "/" not in name or name.startswith(f"{provider}/")]
