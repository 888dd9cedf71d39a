"""From a client's body to litellm's keyword arguments.

litellm takes a request's fields and its own settings (`api_base`, `mock_response`, `fallbacks` and hundreds more) in
one namespace. So only the fields named here reach it, and a value that would steer it is refused.
"""

import re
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
    key = held_key(target) if target.holds_key else callers_key(call.headers)
    if not (key or target.holds_key or target.base_url) or (key or "").lower().startswith(_REFERENCES):
        raise MissingKey(f"Send your {target.provider} key as the API key, or give the route an `api_key_env`.")
    beta = {"anthropic-beta": call.headers["anthropic-beta"]} if "anthropic-beta" in call.headers else None
    base = {"anthropic": anthropic_root(target), "openai": target.base_url or "https://api.openai.com/v1"}
    return {
        "custom_llm_provider": target.provider,
        "api_base": base.get(target.provider or "", target.base_url),
        "api_key": key if target.holds_key else key or _NO_KEY,
        "extra_headers": beta,
        "timeout": target.timeout,
        "max_retries": 0,
    }


def arguments(target: Target, call: Outbound) -> tuple[str, dict[str, Any]]:
    """The name of litellm's function for the call, and what the client has to say to it."""
    stored = _STORED.fullmatch(f"{call.method} {call.api}")
    if stored and (function := _STORED_FUNCTIONS.get((stored[1], stored[3]))):
        query = parse_qs(urlsplit(call.path).query)
        after = [int(number) for number in query.get("starting_after", []) if re.fullmatch(r"[0-9]{1,9}", number)]
        resumed = {"stream": True, "starting_after": next(iter(after), None)} if query.get("stream") == ["true"] else {}
        paging: dict[str, Any] = {name: query[name][0] for name in ("after", "order", "limit") if name in query}
        return function, {"response_id": stored[2], **(paging if stored[3] == "/input_items" else resumed)}
    if call.api not in _FUNCTIONS or call.method != "POST":
        raise InvalidRequest(f"A `provider` route does not serve this path. Give {target.name!r} a `base_url` route.")
    if not _MODEL.fullmatch(target.model):
        raise InvalidRequest("Invalid 'model': a provider's model has no such characters in its name.", "model")
    body = expect(decoded(jsonio.loads, call.body, None), dict, "body")
    fields = {name: body[name] for name in _FIELDS[call.api].split() if body.get(name) is not None}
    if any(_runs_in_litellm(tool, target) for tool in expect(fields.get("tools", []), list, "tools")):
        raise InvalidRequest(f"Invalid 'tools': {target.provider} does not run one of these built-in tools.", "tools")
    return _FUNCTIONS[call.api], {**fields, "model": f"{target.provider}/{target.model}"}


def _runs_in_litellm(tool: object, target: Target) -> bool:
    """litellm stands in for some tools itself, with a model or host that the tool names and keys that it finds."""
    described = expect(tool, dict, "tools")
    kind = str(described.get("type"))
    if kind.startswith("advisor"):
        return target.provider != "anthropic"
    if kind == "file_search":
        return target.provider not in ("openai", "azure")
    return "litellm_proxy" in str(described.get("server_url"))
