"""GET /v1/models."""

import asyncio
from collections.abc import Mapping
from urllib.parse import unquote

from gateway import jsonio
from gateway.apis import MESSAGES
from gateway.apis.fields import objects_in
from gateway.config.routes import DEMO, Route, direct_url, local_url, matcher, provider_of, resolve
from gateway.config.settings import Config
from gateway.errors import WinnowError
from gateway.models import prices
from gateway.proxy.admission import Incoming
from gateway.proxy.transports.base import callers_key
from gateway.proxy.transports.http import HttpUpstream

PATH = "/models"
LIST_TIMEOUT = 5.0

_KEY_PREFIXES = {
    "openai": ("sk-proj-", "sk-svcacct-"),
    "anthropic": ("sk-ant-",),
    "openrouter": ("sk-or-",),
    "gemini": ("AIza",),
    "groq": ("gsk_",),
    "xai": ("xai-",),
}
# Where providers that are otherwise reached through litellm keep a list in OpenAI's shape.
_LISTS = {
    "openai": "https://api.openai.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "mistral": "https://api.mistral.ai/v1",
}
_PUBLIC = ("openrouter",)

Routes = Mapping[str, Route]


async def list_models(http: HttpUpstream, routes: Routes, key: str | None) -> dict[str, Route]:
    """Exact names, and globs expanded. An upstream that is down leaves out its own models and no others."""
    sources = {_source(route): route for pattern, route in routes.items() if "*" in pattern}
    asked = [_served(http, route, _key_for(route, routes, key)) for route in sources.values()]
    served = dict(zip(sources, await asyncio.gather(*asked), strict=True))
    models = {}
    for pattern, route in routes.items():
        names = _expand(pattern, route, served[_source(route)]) if "*" in pattern else [pattern]
        for name in names:
            # An earlier route may lead this name elsewhere.
            target = resolve(routes, name)
            if target and _source(target) == _source(route):
                models[name] = route
    return models


def _source(route: Route) -> tuple[str | None, ...]:
    return route.provider, route.base_url, route.api_key_env


def _key_for(route: Route, routes: Routes, key: str | None) -> str | None:
    """The caller has named no model, so its key goes only where it can be meant for: its issuer, or the only host."""
    if route.holds_key or not key:
        return None
    for issuer, prefixes in _KEY_PREFIXES.items():
        if key.startswith(prefixes):
            return key if provider_of(route) == issuer else None
    others = [other for other in routes.values() if other.provider != DEMO]
    return key if all(_source(other) == _source(route) for other in others) else None


async def _served(http: HttpUpstream, route: Route, key: str | None) -> list[str]:
    """The upstream's own list, else the price map's."""
    provider = provider_of(route)
    is_local = local_url(route) is not None
    may_ask = key or route.api_key_env or is_local or provider in _PUBLIC
    names = await _ask(http, route, key) if may_ask else []
    if names or is_local or not provider:
        return names
    return await asyncio.to_thread(prices.names, provider)


async def _ask(http: HttpUpstream, route: Route, key: str | None) -> list[str]:
    """Empty if the upstream has no list, or does not give it in time."""
    provider = provider_of(route)
    url = direct_url(route, MESSAGES.path) or local_url(route)
    if not (url or route.base_url):
        url = _LISTS.get(provider or "")
    if not url:
        return []
    if provider == "anthropic":
        path = f"{PATH}?limit=1000"
        headers = {"anthropic-version": "2023-06-01", "x-api-key": key or ""}
    else:
        path = PATH
        headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        async with asyncio.timeout(LIST_TIMEOUT):
            answer = await http.ask(route, url, path, headers=headers)
    except (WinnowError, TimeoutError):
        return []
    names = [entry["id"] for entry in objects_in(answer.get("data")) if isinstance(entry.get("id"), str)]
    return [name.removeprefix("models/") for name in names] if provider == "gemini" else names


def _expand(pattern: str, route: Route, served: list[str]) -> list[str]:
    """The names that `pattern` would turn into those served."""
    if route.upstream_model is None:
        return list(filter(matcher(pattern).fullmatch, served))
    if "*" not in route.upstream_model or pattern.count("*") > 1:
        return []
    matches = map(matcher(route.upstream_model).fullmatch, served)
    return [pattern.replace("*", found[1]) for found in matches if found]


def is_listing(incoming: Incoming) -> bool:
    # Codex, which says its version here, reads only its own provider's kind of list.
    if "client_version=" in incoming.query:
        return False
    return incoming.method == "GET" and (incoming.path == PATH or incoming.path.startswith(f"{PATH}/"))


async def listing(http: HttpUpstream, config: Config, incoming: Incoming) -> bytes:
    """Every model, or the one that the path names."""
    name = unquote(incoming.path).removeprefix(PATH).removeprefix("/")
    if name:
        return jsonio.dumps(_model(name, config.target(name)))
    routes = await list_models(http, config.routes, callers_key(incoming.headers))
    return jsonio.dumps({"object": "list", "data": [_model(*item) for item in routes.items()], "has_more": False})


def _model(name: str, route: Route) -> dict[str, object]:
    """OpenAI's fields, then Anthropic's: both APIs list their models at this path."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": provider_of(route) or "upstream"}
    return {**openai, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
