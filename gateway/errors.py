"""Every error that Winnow reports. Messages name the cause and the fix, and never hold message text or keys."""


class WinnowError(Exception):
    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(WinnowError):
    code = "invalid_configuration"


class InvalidRequest(WinnowError):
    status = 400
    code = "invalid_request"


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"


class UnknownModel(InvalidRequest):
    status = 404
    code = "model_not_found"


class UpstreamError(WinnowError):
    status = 502
    code = "upstream_error"


class UpstreamTimeout(UpstreamError):
    status = 504
    code = "upstream_timeout"
