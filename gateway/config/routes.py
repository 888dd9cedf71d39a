"""A route: where a model's requests go and under which policy, and what its address says about who is behind it."""

import re
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from gateway.config.files import AnyCase, Seconds, Section, Tokens
from gateway.errors import ConfigError

DEMO = "demo"
# No model costs less for a million input tokens, and none costs more for one.
_LEAST_PRICE = 0.001
# litellm signs in to these with what it finds on the machine: a cloud role, a profile, a stored login.
_AMBIENT = ("bedrock", "sagemaker", "aws_", "vertex_ai", "anthropic_google", "github_copilot", "chatgpt", "oci", "sap")

_ANTHROPIC = "https://api.anthropic.com"
_CHATGPT = "chatgpt.com"
_OLLAMA = "http://127.0.0.1:11434"
_OLLAMA_PROVIDERS = ("ollama", "ollama_chat")
# litellm's names for servers that their users run themselves.
_SELF_HOSTED = (None, "openai", "hosted_vllm", "lm_studio", "llamafile", *_OLLAMA_PROVIDERS)
# Under the names that litellm's price map has for them.
_PROVIDERS = {
    "api.openai.com": "openai",
    _CHATGPT: "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
    "api.mistral.ai": "mistral",
    "api.deepseek.com": "deepseek",
    "api.x.ai": "xai",
    "api.groq.com": "groq",
    "openrouter.ai": "openrouter",
    "api.together.xyz": "together_ai",
    "api.fireworks.ai": "fireworks_ai",
    "api.cerebras.ai": "cerebras",
    "api.deepinfra.com": "deepinfra",
    "ollama.com": "ollama_cloud",
}


def _base_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL such as http://127.0.0.1:8000/v1")
    if parts.username or parts.query:
        raise ValueError("a URL cannot carry credentials or a query; use `api_key_env` for a key")
    return parts.geturl().rstrip("/")


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("expected the name of an environment variable, such as OPENAI_API_KEY, not the key itself")
    return name


def _per_million(price: float) -> float:
    if 0 < price < _LEAST_PRICE:
        raise ValueError(f"this looks like a price per token; give dollars per million tokens, here {price * 1e6:g}")
    return price


class Price(Section):
    """Dollars per million tokens. Without `cache_read` the model has no prompt cache."""

    input: Annotated[float, AfterValidator(_per_million)] = Field(ge=0)
    output: float | None = Field(None, ge=0)
    cache_read: float | None = Field(None, ge=0)
    cache_write: float | None = Field(None, ge=0)


class Route(Section):
    base_url: Annotated[str, AfterValidator(_base_url)] | None = None
    provider: Annotated[str, AnyCase] | None = None
    exclude: str | None = None
    """A glob of names that the route's own glob is not to match."""
    upstream_model: str | None = None
    api_key_env: Annotated[str, AfterValidator(_variable)] | None = None
    policy: str = "auto"
    context_window: Tokens | None = None
    budget: Tokens | None = None
    price: Price | None = None
    cache_ttl: Seconds | None = None
    timeout: Seconds = 600.0
    shadow: bool = False
    _key: str = PrivateAttr("")
    """What `api_key_env` held when the route was loaded. A reload therefore never pairs a key with another's host."""

    @model_validator(mode="after")
    def _is_complete(self) -> "Route":
        if self.provider == "azure" and not self.base_url:
            raise ValueError("`provider: azure` needs a `base_url`, such as https://RESOURCE.openai.azure.com")
        if (self.upstream_model or "").count("*") > 1:
            raise ValueError("`upstream_model` may hold one *, which stands for what the route's own * matched")
        return self

    @property
    def holds_key(self) -> bool:
        """Whoever reaches the gateway can spend on this route without a key of their own."""
        return bool(self.api_key_env) or (self.provider or "").startswith(_AMBIENT)

    def held_key(self) -> str | None:
        if not self.api_key_env:
            return None
        key = self._key
        if not (key and key.isascii() and key.isprintable()):
            raise ConfigError(f"This model's route needs the variable {self.api_key_env} to hold a key, on one line.")
        return key

    def with_key_from(self, environment: Mapping[str, str]) -> "Route":
        route = self.model_copy()
        route._key = environment.get(self.api_key_env, "").strip() if self.api_key_env else ""
        return route

    def for_model(self, name: str, model: str) -> "Target":
        target = Target.model_construct(**dict(self), name=name, model=model)
        target._key = self._key
        return target

    def over(self, defaults: "Route") -> "Route":
        """This route with its gaps filled. One that names its own host inherits no host, and no key meant for one."""
        own = {key: getattr(self, key) for key in self.model_fields_set}
        destination = (self.base_url, self.provider)
        default = (defaults.base_url, defaults.provider)
        if any(destination) and any(default) and destination != default:
            own = {"base_url": None, "provider": None, "api_key_env": None, **own}
        return defaults.model_copy(update=own)


class Target(Route):
    """A route as it applies to one model."""

    name: str
    """What the client asked for."""
    model: str
    """What the upstream is asked for."""


def matcher(pattern: str) -> re.Pattern[str]:
    """`*` matches any run of characters. Model names hold brackets and dots, so nothing else is special."""
    return re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)


def resolve(routes: Mapping[str, Route], name: str) -> Target | None:
    """An exact name comes before the first matching glob."""
    for pattern in [name] if name in routes else routes:
        route = routes[pattern]
        found = matcher(pattern).fullmatch(name)
        if found and not (route.exclude and matcher(route.exclude).fullmatch(name)):
            matched = found[1] if found.groups() else name
            model = route.upstream_model.replace("*", matched) if route.upstream_model else name
            return route.for_model(name, model)
    return None


def provider_of(route: Route) -> str | None:
    return route.provider or _hosted_by(route)


def _hosted_by(route: Route) -> str | None:
    host = urlsplit(route.base_url or "").hostname or ""
    return "azure" if host.endswith(".openai.azure.com") else _PROVIDERS.get(host)


def is_subscription(route: Route) -> bool:
    """Such a service offers OpenAI's models through a private API, which may refuse the public one's fields."""
    return route.provider in ("chatgpt", "github_copilot") or urlsplit(route.base_url or "").hostname == _CHATGPT


def root(url: str) -> str:
    return url.removesuffix("/v1")


def anthropic_root(route: Route) -> str:
    """Left to itself litellm would obey ANTHROPIC_BASE_URL, which users set to Winnow's own address."""
    return root(route.base_url or _ANTHROPIC)


def direct_url(route: Route, api: str) -> str | None:
    """The base URL of an upstream that speaks `api` itself. None if the call needs translating."""
    if route.provider is None:
        return route.base_url
    if route.provider in _OLLAMA_PROVIDERS:
        return f"{root(route.base_url or _OLLAMA)}/v1"
    if route.provider == "anthropic" and api.startswith("/messages"):
        return f"{anthropic_root(route)}/v1"
    return None


def is_translated(route: Route) -> bool:
    return route.provider not in (None, DEMO, *_OLLAMA_PROVIDERS)


def local_url(route: Route) -> str | None:
    """The base URL of a server that may know its own models best."""
    if route.provider not in _SELF_HOSTED or _hosted_by(route):
        return None
    return direct_url(route, "") or route.base_url


def looks_like_ollama(target: Target) -> bool:
    """Whether a local Ollama runs the model, as far as can be said without asking."""
    url = local_url(target)
    if url is None or is_cloud_name(target.model):
        return False
    named = target.provider in _OLLAMA_PROVIDERS or target.name.startswith("ollama/")
    return named or urlsplit(url).port == urlsplit(_OLLAMA).port


def is_cloud_name(model: str) -> bool:
    """Ollama passes a model with such a tag on to its own servers, as it does gpt-oss:120b-cloud."""
    _, colon, tag = model.lower().rpartition(":")
    return bool(colon) and (tag == "cloud" or tag.endswith("-cloud"))
