"""A failed request in plain words: whose failure it was, and why."""

from http import HTTPStatus

import msgspec

# By Winnow's error code.
_ERRORS = {
    "invalid_request": "The request was not valid.",
    "context_length_exceeded": "What must be kept does not fit the model's window or the budget.",
    "model_not_found": "No route in the configuration matches the model's name.",
    "invalid_api_key": "The request lacked a key that the gateway or its route needs.",
    "forbidden": "The gateway does not answer this kind of caller without a gateway key.",
    "request_timeout": "The request's body arrived too slowly.",
    "request_too_large": "The request's body is too large.",
    "unsupported_encoding": "The request's body is compressed in a way that Winnow cannot read.",
    "method_not_allowed": "The path does not take this HTTP method.",
    "websocket_not_supported": "The client asked for a WebSocket, and must use plain HTTP.",
    "previous_response_not_found": "The request continues a pruned response, and must send the whole conversation.",
    "upstream_error": "The provider could not be reached, or its reply broke off.",
    "upstream_timeout": "The provider was silent for longer than the route's timeout.",
    "invalid_configuration": "The gateway's configuration has a mistake. Its console says which.",
    "cache_unavailable": "The gateway's cache failed.",
    "internal_error": "Winnow has a fault. Its console has the place, under the request's id.",
}
# By the status of a provider's answer, whose own words are never logged.
_REFUSALS = {
    400: "The provider refused the request as not valid.",
    401: "The provider refused the API key.",
    403: "The provider does not allow this key to make the request.",
    404: "The provider does not know the model or the path.",
    429: "The provider's rate limit or quota was reached.",
    529: "The provider is overloaded.",
}


class Failure(msgspec.Struct):
    blame: str
    """`client`, `upstream` or `winnow`."""
    cause: str


def failure(status: int, error: str | None, blame: str | None) -> Failure | None:
    if status < 400:
        return None
    if status == 499:
        return Failure("client", "The client left before the answer was complete.")
    if error:
        return Failure(blame or _blame_for(status, error), _ERRORS.get(error, error))
    names = {each.value: f" ({each.phrase})" for each in HTTPStatus}
    cause = _REFUSALS.get(status, f"The provider answered with status {status}{names.get(status, '')}.")
    return Failure(blame or "upstream", cause)


def _blame_for(status: int, error: str) -> str:
    """For a record that names nobody, as those of 0.1.0 do not."""
    if error.startswith("upstream"):
        return "upstream"
    return "winnow" if status >= 500 else "client"
