"""config.yaml as a whole, and the gateway's own keys, which are secrets and so come from the environment."""

import hashlib
import hmac
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import parse_qsl

import platformdirs
from pydantic import AfterValidator, Field

from gateway.config.files import SHIPPED, AnyCase, Lifetime, Section, Size, read, suggest
from gateway.config.policy import Policy, built_in, load_policy
from gateway.config.routes import Route, Target, resolve
from gateway.errors import ConfigError, InvalidRequest, UnknownModel

CLIENTS_VARIABLE = "WINNOW_KEYS"
ADMIN_VARIABLE = "WINNOW_ADMIN_KEY"
# Nothing slows a guesser down, so length has to.
MIN_LENGTH = 16

_NAME = re.compile(r"[\w.@-]{1,64}")
_KEY = re.compile(rf"[!-~]{{{MIN_LENGTH},}}")


@dataclass(frozen=True)
class Keys:
    hashes: tuple[tuple[bytes, str], ...] = field(default=(), repr=False)
    """Of each key, with its holder's name."""

    def __bool__(self) -> bool:
        return bool(self.hashes)

    def holder(self, key: str) -> str | None:
        """In a time that depends neither on which key it is nor on how nearly it matches."""
        presented = _hashed(key)
        found = None
        for known, name in self.hashes:
            if hmac.compare_digest(known, presented):
                found = name
        return found


def client_keys(environment: Mapping[str, str] = os.environ) -> Keys:
    """`alice=KEY,bob=KEY`. A name may have several keys, so that one can be replaced without a pause."""
    hashes: dict[bytes, str] = {}
    entries = filter(None, map(str.strip, re.split("[,\n]", environment.get(CLIENTS_VARIABLE, ""))))
    for place, entry in enumerate(entries, 1):
        # By its place, since what looks like a name may be the key.
        where = f"{CLIENTS_VARIABLE}, entry {place}"
        name, equals, key = map(str.strip, entry.partition("="))
        if not (equals and _NAME.fullmatch(name)):
            raise ConfigError(f"{where}: expected NAME=KEY, with commas between entries")
        if hashes.setdefault(_checked(key, where), name) != name:
            raise ConfigError(f"{where}: an earlier name has the same key; give each its own")
    return Keys(tuple(hashes.items()))


def admin_key(environment: Mapping[str, str] = os.environ) -> Keys:
    key = environment.get(ADMIN_VARIABLE, "").strip()
    return Keys(((_checked(key, ADMIN_VARIABLE), "admin"),) if key else ())


def _checked(key: str, where: str) -> bytes:
    if not _KEY.fullmatch(key):
        raise ConfigError(
            f"{where}: a key needs at least {MIN_LENGTH} ASCII characters and no space; try `openssl rand -hex 24`"
        )
    return _hashed(key)


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class AuditSettings(Section):
    output: Annotated[Literal["files", "stdout", "both"], AnyCase] = "files"
    console: bool = True
    """One readable line a request, on standard error."""
    retention: Lifetime = 90 * 86_400
    max_size: Size = 2 * 10**9
    """Of all the files together. The oldest go first."""
    store_text: bool | Annotated[Literal["full"], AnyCase] = False
    """Keep Winnow's notes and the opening of each message, or with `full` all of it, in each record."""


REDIS_VARIABLE = "WINNOW_REDIS_URL"
_REDIS_URL = re.compile(r"rediss?://([^/?#]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/\d*)?(\?.*)?|unix://.*/.+")


def _redis_url(url: str) -> str:
    """Valkey's own tools write its URLs with `valkey://`."""
    scheme, separator, rest = url.strip().partition("://")
    url = scheme.lower().replace("valkey", "redis") + separator + rest
    if not _REDIS_URL.fullmatch(url):
        raise ValueError("expected a URL such as redis://127.0.0.1:6379/0, with any password percent-encoded")
    if not re.fullmatch(r"\d*\.?\d+", dict(parse_qsl(url.partition("?")[2])).get("socket_timeout", "1")):
        raise ValueError("`socket_timeout` is a number of seconds, such as 2")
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


# Names are cached and logged. The longest real ones are Bedrock's ARNs.
MAX_MODEL_NAME = 512


class _Routes(Section):
    defaults: Route = Route()
    models: dict[str, Route]


class _File(_Routes):
    policies: tuple[str, ...] = ()
    store: StoreSettings = Field(default_factory=StoreSettings)
    audit: AuditSettings = AuditSettings()


@dataclass(frozen=True)
class Config:
    path: Path
    defaults: Route
    routes: dict[str, Route]
    policies: dict[str, Policy]
    """By name: the built-in ones, and those that the file refers to."""
    in_use: frozenset[str]
    """The policies that the file refers to. Their components are loaded at start."""
    store: StoreSettings
    audit: AuditSettings
    client_keys: Keys
    admin_key: Keys

    @property
    def holds_keys(self) -> bool:
        """Whoever can use such a gateway spends its operator's money."""
        return any(route.holds_key for route in self.routes.values())

    @cached_property
    def _resolve(self) -> Callable[[str], Target | None]:
        return lru_cache(1024)(partial(resolve, self.routes))

    def target(self, model: str) -> Target:
        target = self._resolve(model) if len(model) <= MAX_MODEL_NAME else None
        if target:
            return target
        raise UnknownModel(
            f"Winnow has no route for the model {model[:MAX_MODEL_NAME]!r}. Add it under `models:` in "
            f"{self.path.name}, with a `base_url` or a `provider`. It has routes for {', '.join(self.routes)}.",
            "model",
        )

    def policy(self, name: str) -> Policy:
        """By name alone: a client can never make the gateway read a file."""
        policy = self.policies.get(name.strip().lower())
        if policy:
            return policy
        raise InvalidRequest(f"Unknown policy {name[:80]!r}; {suggest(name[:80], self.policies)}", "x-winnow-policy")


def home() -> Path:
    """Where caches and the audit log live."""
    folder = os.environ.get("WINNOW_HOME") or platformdirs.user_data_dir("winnow")
    return Path(os.path.expandvars(folder)).expanduser()


def read_routes(path: Path) -> dict[str, Route]:
    """The routes of a file and nothing else: no policy is loaded, and no variable is read."""
    file = read(path, _Routes)
    return {name: route.over(file.defaults) for name, route in file.models.items()}


def _default_path() -> Path:
    named = os.environ.get("WINNOW_CONFIG")
    if named:
        return Path(named)
    local = Path("config.yaml")
    return local if local.is_file() else SHIPPED / local


def load_config(path: Path | None = None, environment: Mapping[str, str] = os.environ) -> Config:
    """From `path`, else $WINNOW_CONFIG, else ./config.yaml, else the shipped file. Its keys are `environment`'s."""
    path = path or _default_path()
    file = read(path, _File)
    policies = {name: load_policy(name, path.parent) for name in built_in()}

    def admit(reference: str, key: str) -> str:
        try:
            policy = load_policy(reference, path.parent)
        except ConfigError as error:
            raise ConfigError(f"{path}: {key}: {error}") from None
        if policies.setdefault(policy.name, policy) != policy:
            raise ConfigError(f"{path}: {key}: another policy is already called '{policy.name}'; rename the file")
        return policy.name

    routes = {}
    for name, own in file.models.items():
        route = own.over(file.defaults).with_key_from(environment)
        if not (route.base_url or route.provider):
            raise ConfigError(f"{path}: models.{name}: say where it goes, with `base_url` or `provider`")
        key = f"models.{name}.policy" if "policy" in own.model_fields_set else "defaults.policy"
        routes[name] = route.model_copy(update={"policy": admit(route.policy, key)})
    defaults = file.defaults.model_copy(update={"policy": admit(file.defaults.policy, "defaults.policy")})
    listed = [admit(reference, "policies") for reference in file.policies]
    in_use = frozenset([*listed, *(route.policy for route in routes.values())])
    clients = client_keys(environment)
    admin = admin_key(environment)
    return Config(path, defaults, routes, policies, in_use, file.store, file.audit, clients, admin)
