"""From a client's body to litellm's keyword arguments.

litellm takes a request's fields and its own settings (`api_base`, `mock_response`, `fallbacks` and hundreds more) in
one namespace. So only the fields named here reach it, and a value that would steer it is refused.
"""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qs, urlsplit

from gateway import jsonio
from gateway.apis.fields import decoded, expect
from gateway.config.routes import Target
from gateway.errors import InvalidRequest, WinnowError
from gateway.models.hosts import anthropic_root
from gateway.proxy.transports.base import Outbound, callers_key, held_key

_COMMON = "stream temperature top_p tools tool_choice service_tier"
_OPENAI = (
    f"{_COMMON} parallel_tool_calls prompt_cache_key prompt_cache_retention safety_identifier store top_logprobs user"
)
_FIELDS = {
    "/chat/completions": f"""{_OPENAI} messages audio frequency_penalty function_call functions logit_bias logprobs
        max_completion_tokens max_tokens modalities n prediction presence_penalty reasoning_effort response_format seed
        stop stream_options verbosity web_search_options thinking top_k cache_control""",
    "/responses": f"""{_OPENAI} input instructions background conversation include max_output_tokens max_tool_calls
        previous_response_id prompt reasoning text truncation thinking""",
    "/messages": f"""{_COMMON} messages system max_tokens cache_control context_management output_config stop_sequences
        thinking top_k""",
    "/embeddings": "input dimensions encoding_format user",
}
# These providers take OpenAI's own bodies, with fields that litellm would leave out unless they come as `extra_body`.
_OPENAI_HOSTS = ("openai", "azure", "azure_ai")
_EXTRA_FIELDS = {
    "/chat/completions": ("prompt_cache_options",),
    "/responses": ("prompt_cache_options", "context_management"),
}
_HEADERS = ("anthropic-beta", "anthropic-workspace-id")
_FUNCTIONS = {
    "/chat/completions": "acompletion",
    "/responses": "aresponses",
    "/messages": "anthropic_messages",
    "/embeddings": "aembedding",
}
_STORED = re.compile(r"(GET|DELETE|POST) /responses/([\w=+%-]+)(/cancel|/input_items)?")
_STORED_FUNCTIONS = {
    ("GET", None): "aget_responses",
    ("GET", "/input_items"): "alist_input_items",
    ("DELETE", None): "adelete_responses",
    ("POST", "/cancel"): "acancel_responses",
}
# A model's name becomes part of a URL, and some providers take a URL for a name.
_MODEL = re.compile(r"(?!.*(\.\.|//))[\w.:/@+-]+", re.ASCII)
# Given no key, litellm would look for one in the gateway's environment.
_NO_KEY = "none"
# litellm reads a value that starts like this as the place to fetch a secret from.
_REFERENCES = ("os.environ/", "oidc/")


class MissingKey(WinnowError):
    status = 401
    code = "invalid_api_key"


def settings(target: Target, call: Outbound) -> dict[str, Any]:
    """Where the call goes and with whose key. Only the route decides that."""
    headers = {name: call.headers[name] for name in _HEADERS if name in call.headers}
    return {
        "custom_llm_provider": target.provider,
        "api_base": _api_base(target),
        "api_key": _api_key(target, call),
        "extra_headers": headers or None,
        "timeout": target.timeout,
        "max_retries": 0,
    }


def arguments(target: Target, call: Outbound) -> tuple[str, dict[str, Any]]:
    """The name of litellm's function for the call, and what the client has to say to it."""
    stored = _STORED.fullmatch(f"{call.method} {call.api}")
    if stored:
        method, response_id, action = stored.groups()
        if (method, action) in _STORED_FUNCTIONS:
            options = _stored_options(action, call.path)
            return _STORED_FUNCTIONS[method, action], {"response_id": response_id, **options}
    if call.api not in _FUNCTIONS or call.method != "POST":
        raise InvalidRequest(f"A `provider` route does not serve this path. Give {target.name!r} a `base_url` route.")
    if not _MODEL.fullmatch(target.model):
        raise InvalidRequest("Invalid 'model': a provider's model has no such characters in its name.", "model")

    body = expect(decoded(jsonio.loads, call.body, None), dict, "body")
    fields = _given(body, _FIELDS[call.api].split())
    if any(_runs_in_litellm(tool, target) for tool in expect(fields.get("tools", []), list, "tools")):
        raise InvalidRequest(f"Invalid 'tools': {target.provider} does not run one of these built-in tools.", "tools")
    extra = _given(body, _EXTRA_FIELDS.get(call.api, ()))
    if extra and target.provider in _OPENAI_HOSTS:
        fields["extra_body"] = extra
    return _FUNCTIONS[call.api], {**fields, "model": f"{target.provider}/{target.model}"}


def _api_base(target: Target) -> str | None:
    if target.provider == "anthropic":
        return anthropic_root(target)
    if target.provider == "openai":
        return target.base_url or "https://api.openai.com/v1"
    return target.base_url


def _api_key(target: Target, call: Outbound) -> str | None:
    key = held_key(target) if target.holds_key else callers_key(call.headers)
    is_missing = not (key or target.holds_key or target.base_url)
    if is_missing or (key or "").lower().startswith(_REFERENCES):
        raise MissingKey(f"Send your {target.provider} key as the API key, or give the route an `api_key_env`.")
    return key if target.holds_key else key or _NO_KEY


def _given(body: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: body[name] for name in names if body.get(name) is not None}


def _stored_options(action: str | None, path: str) -> dict[str, Any]:
    """From the query of a call about a stored response: a page of its input, or where to resume its stream."""
    query = {name: values[0] for name, values in parse_qs(urlsplit(path).query).items()}
    if action == "/input_items":
        return _given(query, ("after", "order", "limit"))
    if query.get("stream") != "true":
        return {}
    after = query.get("starting_after", "")
    return {"stream": True, "starting_after": int(after) if re.fullmatch(r"[0-9]{1,9}", after) else None}


def _runs_in_litellm(tool: object, target: Target) -> bool:
    """litellm stands in for some tools itself, with a model or host that the tool names and keys that it finds."""
    described = expect(tool, dict, "tools")
    kind = str(described.get("type"))
    if kind.startswith("advisor"):
        return target.provider != "anthropic"
    if kind == "file_search":
        return target.provider not in ("openai", "azure")
    return "litellm_proxy" in str(described.get("server_url"))
