"""What a route's address says about who is behind it."""

from urllib.parse import urlsplit

from gateway.config.routes import DEMO, Route, Target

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
