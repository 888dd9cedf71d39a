"""The shipped routes, and what is known of a model without asking anyone."""

import pytest

from gateway.config.files import SHIPPED
from gateway.config.routes import provider_of
from gateway.config.settings import load_config
from gateway.errors import ConfigError, UnknownModel
from gateway.models import prices
from gateway.models.known import check_providers, known_model
from gateway.models.model import LOCAL_CACHE

LOCAL = "http://127.0.0.1:1/v1"


@pytest.fixture(scope="module")
def shipped():
    return load_config(SHIPPED / "config.yaml")


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_the_shipped_config_routes_every_model_of_openai_and_anthropic(shipped, provider):
    names = {name for name in prices.names(provider) if "/" not in name} - {"container"}
    assert len(names) > 20
    assert {provider_of(shipped.target(name)) for name in names} == {provider}


@pytest.mark.parametrize(
    ("name", "provider", "model"),
    [
        ("gemini-2.5-flash", "gemini", "gemini-2.5-flash"),
        ("grok-4.7", "xai", "grok-4.7"),
        ("mistral/mistral-large-latest", "mistral", "mistral-large-latest"),
        ("deepseek/deepseek-v4-pro", "deepseek", "deepseek-v4-pro"),
        ("openrouter/anthropic/claude-opus-5", "openrouter", "anthropic/claude-opus-5"),
        ("ft:gpt-4o-2024-08-06:acme::abc", "openai", "ft:gpt-4o-2024-08-06:acme::abc"),
    ],
)
def test_the_well_known_families_have_a_route_a_window_and_a_price(shipped, name, provider, model):
    target = shipped.target(name)
    assert (provider_of(target), target.model) == (provider, model)
    assert known_model(target).room(None) > 50_000
    assert known_model(target).price > 0


@pytest.mark.parametrize("name", ["gpt-oss-120b", "gpt-oss:20b", "llama3.2", "deepseek-r1", "mistral-nemo"])
def test_the_shipped_config_guesses_no_host_for_open_weights(shipped, name):
    with pytest.raises(UnknownModel):
        shipped.target(name)


def test_the_shipped_config_is_valid_and_holds_no_key(shipped):
    check_providers(shipped)
    assert not any(route.holds_key for route in shipped.routes.values())


def test_a_route_holds_a_key_by_a_variable_or_by_ambient_credentials(configure):
    config = configure({"a": {"base_url": LOCAL, "api_key_env": "K"}, "b": {"provider": "Bedrock"}})
    assert all(route.holds_key for route in config.routes.values())


def test_a_misspelt_provider_is_reported_with_its_key_and_a_suggestion(configure):
    with pytest.raises(ConfigError, match=r"config.yaml: models.m.provider: .*did you mean 'anthropic'"):
        check_providers(configure({"m": {"provider": "antropic"}}))


def test_azure_needs_its_address(configure):
    with pytest.raises(ConfigError, match="needs a `base_url`"):
        configure({"m": {"provider": "azure"}})


def test_an_input_cap_is_not_reduced_by_the_output_but_a_window_is(shipped):
    capped, whole = known_model(shipped.target("gpt-5")), known_model(shipped.target("gpt-4o"))
    assert capped.room(100_000) == capped.room(1)
    assert whole.room(10_000) <= 128_000 - 10_000


def test_each_family_has_its_own_cache_terms(shipped):
    caches = {name: known_model(shipped.target(name)).cache for name in ("claude-haiku-4-5", "gpt-5.6", "gpt-4o")}
    terms = [(round(c.read, 3), round(c.write, 3), c.ttl, c.minimum, c.opt_in) for c in caches.values()]
    assert terms == [(0.1, 1.25, 300, 4096, True), (0.1, 1.25, 1800, 1024, False), (0.5, 1, 300, 1024, False)]
    assert known_model(shipped.target("gpt-4")).cache is None
    assert known_model(shipped.target("claude-not-yet-in-the-map")).cache.opt_in


def test_a_foreign_tokenizer_starts_with_a_margin(shipped):
    assert known_model(shipped.target("gpt-4o")).scale == 1
    assert known_model(shipped.target("claude-opus-5")).scale >= 1.2


def test_the_route_comes_before_the_map(configure):
    route = {"base_url": LOCAL, "context_window": "8k", "price": {"input": 2, "cache_read": 1}, "cache_ttl": "1h"}
    model = known_model(configure({"gpt-5": route}).target("gpt-5"))
    assert (model.window, model.max_input, model.price, model.cache.read, model.cache.ttl) == (8000, None, 2, 0.5, 3600)


@pytest.mark.parametrize("name", ["ollama/llama3.1", "ollama/gpt-4o"])
def test_the_map_is_never_used_for_ollama(shipped, name):
    model = known_model(shipped.target(name))
    assert (model.window, model.truncates, model.price, model.cache) == (4096, True, None, LOCAL_CACHE)


def test_ollamas_cloud_models_are_not_held_to_its_default_window(shipped):
    model = known_model(shipped.target("ollama/gpt-oss:120b-cloud"))
    assert (model.window, model.truncates) == (None, False)
