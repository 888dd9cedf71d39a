"""litellm's exceptions, as errors that say what the provider said."""

import re
from collections.abc import Iterator, Mapping

import aiohttp

from gateway.config.routes import Target
from gateway.errors import ContextOverflow, InvalidRequest, UpstreamError, UpstreamTimeout, WinnowError
from gateway.upstream.base import Headers
from gateway.upstream.keys import without_key
from gateway.wire.fields import reply_data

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


class ErrorEvent(Exception):
    """A refusal that litellm has already turned into an event of the Messages API."""

    def __init__(self, error: Mapping[str, str]) -> None:
        self.message, self.status_code = error.get("message", ""), _STATUSES.get(error.get("type", ""), 500)


def relayed(headers: Mapping[str, object] | None) -> Headers:
    """Those of the provider's headers that a client's SDK acts on."""
    named = {name.lower().removeprefix("llm_provider-"): str(value) for name, value in (headers or {}).items()}
    return [(name.encode(), value.encode()) for name, value in named.items() if _RELAYED.fullmatch(name)]


def headers_of(raised: Exception) -> Headers:
    response = getattr(raised, "response", None)
    return relayed(getattr(raised, "litellm_response_headers", None) or getattr(response, "headers", None))


def failure(raised: Exception, target: Target, key: str | None) -> WinnowError:
    """An UpstreamError if the provider gave no answer, else its refusal with its status."""
    causes, status = list(_causes(raised)), getattr(raised, "status_code", None)
    kinds = {type(cause).__name__ for cause in causes}
    if "Timeout" in kinds or any(isinstance(cause, TimeoutError) for cause in causes):
        return UpstreamTimeout(f"{target.provider} did not answer in time. Its route's `timeout` sets how long.")
    if any(isinstance(cause, aiohttp.ClientError) for cause in causes) or not isinstance(status, int) or status < 400:
        return UpstreamError(f"The call to {target.provider} failed or broke off ({type(causes[-1]).__name__}).")
    message = without_key(_words(str(getattr(raised, "message", raised))).encode(errors="replace"), key).decode()
    if "ContextWindowExceededError" in kinds:
        return ContextOverflow(message)
    error = WinnowError(message)
    error.status, error.code = status, _CODES.get(status, InvalidRequest.code if status < 500 else UpstreamError.code)
    return error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _words(message: str) -> str:
    """litellm puts the provider's whole JSON body between notes of its own."""
    text = _PREFIXES.sub("", _SUFFIXES.split(message)[0])
    match reply_data(text[text.find("{") : text.rfind("}") + 1].encode(errors="replace")):
        case {"error": {"message": str(words)}} | {"message": str(words)}:
            return words
    return text
