"""Providers with an API of their own, reached through litellm. Replies and errors have the client's API's shape.

litellm takes a request's fields and its own settings (`api_base`, `mock_response`, `fallbacks` and hundreds more) in
one namespace. So only the fields named here reach it, and a value that would steer it is refused.
"""

import asyncio
import logging
import os
import re
import threading
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import aiohttp

from gateway import jsonio
from gateway.apis import CHAT
from gateway.apis.fields import decoded, encode_event, event_data, expect, reply_data
from gateway.config.routes import Target, anthropic_root
from gateway.errors import ConfigError, ContextOverflow, InvalidRequest, UpstreamError, UpstreamTimeout, WinnowError
from gateway.proxy.transports.base import (
    DONE,
    EVENTS,
    JSON,
    Headers,
    Outbound,
    Reply,
    WholeReply,
    callers_key,
    without_key,
)
from gateway.proxy.transports.http import causes, unreachable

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

_RELAYED = re.compile(r"retry-after(-ms)?|x-should-retry|(x-)?request-id|x-amzn-requestid|(x|anthropic)-ratelimit-.*")
_PREFIXES = re.compile(r"^((litellm\.)?\w+(Error|Exception|Timeout)\w*( \w+Error)?(:| -) )+")
_SUFFIXES = re.compile(r"\nTraceback|\. Handle with `litellm")
_CODES = {401: "invalid_api_key", 403: "permission_denied", 404: "not_found", 429: "rate_limit_exceeded"}
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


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
    key = target.held_key() if target.holds_key else callers_key(call.headers)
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


class ErrorEvent(Exception):
    """A refusal that litellm has already turned into an event of the Messages API."""

    def __init__(self, error: Mapping[str, str]) -> None:
        self.message = error.get("message", "")
        self.status_code = _STATUSES.get(error.get("type", ""), 500)


def relayed(headers: Mapping[str, object] | None) -> Headers:
    """Those of the provider's headers that a client's SDK acts on."""
    named = {name.lower().removeprefix("llm_provider-"): str(value) for name, value in (headers or {}).items()}
    return [(name.encode(), value.encode()) for name, value in named.items() if _RELAYED.fullmatch(name)]


def headers_of(raised: Exception) -> Headers:
    response = getattr(raised, "response", None)
    return relayed(getattr(raised, "litellm_response_headers", None) or getattr(response, "headers", None))


def _headers_with(result: object) -> Headers:
    """litellm's stream of a response has them only under the private name."""
    params = getattr(result, "hidden_params", None) or getattr(result, "_hidden_params", {})
    return relayed(params.get("additional_headers"))


def failure(raised: Exception, target: Target, key: str | None) -> WinnowError:
    """An UpstreamError if the provider gave no answer, else its refusal with its status."""
    host = urlsplit(target.base_url or "").netloc or str(target.provider)
    reason = unreachable(host, raised)
    if reason:
        return reason
    chain = list(causes(raised))
    status = getattr(raised, "status_code", None)
    kinds = {type(cause).__name__ for cause in chain}
    if "Timeout" in kinds or any(isinstance(cause, TimeoutError) for cause in chain):
        return UpstreamTimeout(f"{target.provider} did not answer in time. Its route's `timeout` sets how long.")
    if any(isinstance(cause, aiohttp.ClientError) for cause in chain) or not isinstance(status, int) or status < 400:
        return UpstreamError(f"The call to {target.provider} failed or broke off ({type(chain[-1]).__name__}).")
    words = _words(str(getattr(raised, "message", raised)))
    message = without_key(words.encode(errors="replace"), key).decode()
    if "ContextWindowExceededError" in kinds:
        return ContextOverflow(message)
    error = WinnowError(message)
    error.status = status
    error.code = _CODES.get(status, InvalidRequest.code if status < 500 else UpstreamError.code)
    return error


def _words(message: str) -> str:
    """litellm puts the provider's whole JSON body between notes of its own."""
    text = _PREFIXES.sub("", _SUFFIXES.split(message)[0])
    body = text[text.find("{") : text.rfind("}") + 1]
    match reply_data(body.encode(errors="replace")):
        case {"error": {"message": str(words)}} | {"message": str(words)}:
            return words
    return text


# Without these litellm loads .env, and fetches its price map and its list of beta headers, as it is imported.
_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
# litellm leaves out what a provider does not support. Without one of these the answer would be to another question.
_ESSENTIAL = {"tools": [], "response_format": {"type": "text"}, "n": 1, "logprobs": False, "audio": None}


@cache
def load() -> Future[Any]:
    """Starts importing litellm, which takes seconds, in a thread that does not hold up an exit."""
    loaded: Future[Any] = Future()
    loaded.set_running_or_notify_cancel()  # So that one impatient client cannot cancel it for all.

    def run() -> None:
        try:
            os.environ.update(_ENVIRONMENT)
            import litellm

            litellm.drop_params = True
            litellm.suppress_debug_info = True
            litellm.disable_hf_tokenizer_download = True
            logging.getLogger("LiteLLM").disabled = True  # It quotes requests.
            loaded.set_result(litellm)
        except Exception as error:
            loaded.set_exception(ConfigError(f"litellm cannot be imported ({error}). Reinstall winnow-gateway."))

    threading.Thread(target=run, name="litellm", daemon=True).start()
    return loaded


async def send(target: Target, call: Outbound) -> Reply:
    function, fields = arguments(target, call)
    own = settings(target, call)
    litellm = load().result() if load().done() else await asyncio.wrap_future(load())
    _check(litellm, target, function, fields)
    for name in fields.keys() & {"response_id", "previous_response_id"}:
        fields[name] = _providers_id(fields[name], name)
    try:
        result = await getattr(litellm, function)(**fields, **own)
        headers = _headers_with(result)
        if not hasattr(result, "__aiter__"):
            return WholeReply(jsonio.dumps(_plain(result)), headers=[JSON, *headers])
        stream = _Stream(result, [EVENTS, *headers], target, own["api_key"], DONE if call.wire is CHAT else b"")
        await stream.open()
        return stream
    except Exception as raised:
        error = failure(raised, target, own["api_key"])
        if isinstance(error, UpstreamError):
            raise error from None
        return WholeReply(call.wire.error(error), error.status, [JSON, *headers_of(raised)])


async def close() -> None:
    if load.cache_info().currsize and load().done() and not load().exception():
        await load().result().close_litellm_async_clients()


def _check(litellm: Any, target: Target, function: str, fields: Mapping[str, Any]) -> None:
    provider = target.provider or ""
    wanted = [name for name, default in _ESSENTIAL.items() if fields.get(name, default) != default]
    if wanted and function == "acompletion":
        supported = litellm.get_supported_openai_params(target.model, provider) or wanted
        for name in wanted:
            if name not in supported:
                raise InvalidRequest(f"The model {target.name!r} does not support '{name}'.", name)
    stored = fields.keys() & {"response_id", "previous_response_id", "conversation"}
    if stored and not _stores_responses(provider, target.model):
        raise InvalidRequest(f"{provider} stores no responses. Send the whole conversation in 'input'.", min(stored))


def _stores_responses(provider: str, model: str) -> bool:
    """litellm has no documented way to ask this. For any other provider it would leave out the history in silence."""
    from litellm.utils import ProviderConfigManager

    return ProviderConfigManager.get_provider_responses_api_config(provider, model) is not None


def _providers_id(response_id: object, param: str) -> str:
    """litellm wraps an id together with a provider's name, and would take the client's word for that provider.

    It has no documented way to unwrap one.
    """
    from litellm.responses.utils import ResponsesAPIRequestUtils

    wrapped = None
    bare = unquote(str(response_id))
    while bare != wrapped:
        wrapped = bare
        bare = ResponsesAPIRequestUtils.decode_responses_api_response_id(wrapped)["response_id"]
    if not re.fullmatch(r"[\w-]+", bare, re.ASCII):
        raise InvalidRequest(f"Invalid '{param}': this is not the id of a response.", param)
    return bare


class _Stream:
    status = 200
    streamed = True

    def __init__(self, source: Any, headers: Headers, target: Target, key: str | None, end: bytes) -> None:
        self.headers = headers
        self._source = source
        self._target = target
        self._key = key
        self._end = end
        self._items = aiter(source)
        self._first = b""
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """For some providers litellm makes the call only when it is read, and a refusal must keep its status."""
        try:
            self._first = _event(await anext(self._items))
            if event_data(self._first).get("type") == "message_start":  # Which litellm may have made up.
                second = _event(await anext(self._items))
                self._first += second
                error = event_data(second).get("error")
                if error:
                    raise ErrorEvent(error)
        except BaseException:
            self.close()
            raise

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self._first
        try:
            async for item in self._items:
                yield _event(item)
        except Exception as raised:
            error = failure(raised, self._target, self._key)
            raise (error if isinstance(error, UpstreamError) else UpstreamError(str(error))) from None
        yield self._end

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])

    def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())

    async def _close(self) -> None:
        with suppress(Exception):
            await self._source.aclose()


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json", warnings=False) if hasattr(value, "model_dump") else value


def _event(item: Any) -> bytes:
    if isinstance(item, bytes):
        return item
    if isinstance(item, str):
        return item.encode()
    data = item.model_dump(mode="json", exclude_none=True, warnings=False) if hasattr(item, "model_dump") else item
    if data.get("object") == "chat.completion.chunk":
        # OpenAI's usage chunk has no choices, and each other chunk a `finish_reason`, if only null.
        choices = [{"finish_reason": None, **choice} for choice in data["choices"]]
        empty = "usage" in data and not any(choice["delta"] or choice["finish_reason"] for choice in choices)
        data["choices"] = [] if empty else choices
    return encode_event(data)
