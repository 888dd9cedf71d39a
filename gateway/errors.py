"""Every error that Winnow reports. Messages name the cause and the fix, and never hold message text or keys."""

import traceback


class WinnowError(Exception):
    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(WinnowError):
    code = "invalid_configuration"


class StoreError(WinnowError):
    code = "cache_unavailable"


class InvalidRequest(WinnowError):
    status = 400
    code = "invalid_request"


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"


class PrunedResponse(InvalidRequest):
    code = "previous_response_not_found"


class UnknownModel(InvalidRequest):
    status = 404
    code = "model_not_found"


class Unauthorised(InvalidRequest):
    status = 401
    code = "invalid_api_key"


class Forbidden(InvalidRequest):
    status = 403
    code = "forbidden"


class NotFound(InvalidRequest):
    status = 404


class UnknownMethod(InvalidRequest):
    status = 405
    code = "method_not_allowed"


class SlowRequest(InvalidRequest):
    status = 408
    code = "request_timeout"


class TooLarge(InvalidRequest):
    status = 413
    code = "request_too_large"


class UnknownEncoding(InvalidRequest):
    status = 415
    code = "unsupported_encoding"


class UpgradeRefused(InvalidRequest):
    status = 426
    code = "websocket_not_supported"


class UpstreamError(WinnowError):
    status = 502
    code = "upstream_error"


class UpstreamTimeout(UpstreamError):
    status = 504
    code = "upstream_timeout"


def described(error: BaseException) -> str:
    """For the log. Of an error that is not ours only the kind and the place, since its words may quote a request."""
    if isinstance(error, WinnowError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    return " < ".join([type(error).__name__, *(f"{frame.name}:{frame.lineno}" for frame in reversed(frames))])
