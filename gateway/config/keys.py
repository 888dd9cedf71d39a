"""The keys that clients and operators present to the gateway. They are secrets, so they come from the environment."""

import hashlib
import hmac
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gateway.errors import ConfigError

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
