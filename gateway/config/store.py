"""The `store` section of config.yaml."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from gateway.config.files import Section, Size
from gateway.errors import ConfigError

REDIS_VARIABLE = "WINNOW_REDIS_URL"
_REDIS_URL = re.compile(r"rediss?://([^/?#]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/\d*)?(\?.*)?|unix://.*/.+")


def _redis_url(url: str) -> str:
    """Valkey's own tools write its URLs with `valkey://`."""
    scheme, separator, rest = url.strip().partition("://")
    url = scheme.lower().replace("valkey", "redis") + separator + rest
    if not _REDIS_URL.fullmatch(url):
        raise ValueError("expected a URL such as redis://127.0.0.1:6379/0, with any password percent-encoded")
    return url


def _from_environment() -> str | None:
    url = os.environ.get(REDIS_VARIABLE)
    try:
        return _redis_url(url) if url else None
    except ValueError as error:
        raise ConfigError(f"{REDIS_VARIABLE}: {error}") from None


class StoreSettings(Section):
    max_size: Size = 2**30
    redis_url: Annotated[str, AfterValidator(_redis_url)] | None = Field(default_factory=_from_environment, repr=False)
