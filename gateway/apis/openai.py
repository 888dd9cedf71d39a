"""What OpenAI's two APIs have in common."""

from typing import Any

from gateway.apis.base import Json
from gateway.apis.fields import counted
from gateway.conversation import Role
from gateway.errors import WinnowError
from gateway.models.model import Usage

ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def error_details(error: WinnowError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def read_usage(usage: Any, total: str) -> Usage | None:
    """`total` names the prompt's count. DeepSeek and litellm have fields of their own for the cache."""
    if not (prompt := counted(usage, total)):
        return None
    cached = counted(usage, f"{total}_details", "cached_tokens")
    written = counted(usage, f"{total}_details", "cache_write_tokens")
    cached = counted(usage, "prompt_cache_hit_tokens") if cached is None else cached
    return Usage(prompt, cached, counted(usage, "cache_creation_input_tokens") if written is None else written, usage)
