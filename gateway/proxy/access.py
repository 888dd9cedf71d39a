"""Who may use the gateway. Every request passes these rules before it reaches a route."""

import base64
import ipaddress
import re

from gateway.config.keys import ADMIN_VARIABLE, CLIENTS_VARIABLE
from gateway.config.settings import Config
from gateway.conversation import digest
from gateway.errors import ConfigError, Forbidden, Unauthorised
from gateway.proxy.transports.base import KEY_HEADERS as UPSTREAM_KEY_HEADERS

# It leaves the other headers free for the caller's own upstream key.
GATEWAY_KEY_HEADER = "x-winnow-key"
KEY_HEADERS = (GATEWAY_KEY_HEADER, *UPSTREAM_KEY_HEADERS)
ANONYMOUS = "anonymous"

# A page can point a name of its own at 127.0.0.1, and then read the answers. It cannot do that with these.
_LOCAL_HOST = re.compile(r"(?i)(127(\.\d+){3}|0\.0\.0\.0|\[::1?\]|([\w-]+\.)*localhost|host\.docker\.internal)(:\d+)?")
_PROXY_MARKS = (
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
    "cf-connecting-ip",
)
# Desktop applications and editors send origins too, under schemes of their own.
_WEB_ORIGINS = ("http:", "https:", "null")


class Access:
    def __init__(self, config: Config, address: str) -> None:
        """`address` is the one that the gateway listens on."""
        self.address = address
        self._clients = config.client_keys
        self._admin = config.admin_key
        self._holds_keys = config.holds_keys
        self._loopback = ipaddress.ip_address(address).is_loopback
        if self._holds_keys and not self._loopback and not self._clients:
            raise ConfigError(
                f"{config.path} has routes that use the gateway's own upstream keys, which anyone who can reach "
                f"{address} could spend. Set {CLIENTS_VARIABLE}=NAME=KEY,... for clients, or use --host 127.0.0.1."
            )

    def client(self, headers: dict[str, str]) -> str:
        """The caller's name in the audit. The gateway's own keys are taken out of `headers`."""
        name = self._take_gateway_keys(headers)
        if name:
            return name
        if self._clients:
            raise Unauthorised("This gateway needs one of its own keys, as the API key or in the header x-winnow-key.")
        if _from_web_page(headers):
            raise Forbidden(f"A web page cannot use this gateway without a gateway key. Set {CLIENTS_VARIABLE}.")
        if self._holds_keys and not _from_this_machine(headers):
            raise Forbidden(
                "This gateway holds keys, so it answers only as localhost, and not through a reverse proxy. "
                f"Or set {CLIENTS_VARIABLE}."
            )
        own = next(filter(None, _presented(headers).values()), None)
        return f"key-{digest(own.encode()).hex()[:12]}" if own else ANONYMOUS

    def check_admin(self, headers: dict[str, str]) -> None:
        """A key that is set is needed on loopback too, where a reverse proxy may be speaking for anyone."""
        if self._admin:
            if not any(self._admin.holder(key) for key in _presented(headers).values()):
                raise Unauthorised("This page needs the admin key, as a bearer token or as the password of any user.")
            return
        own_origin = f"http://{headers.get('host', '')}"
        if not (self._loopback and _from_this_machine(headers) and headers.get("origin", own_origin) == own_origin):
            raise Forbidden(f"Anywhere but on loopback this page needs an admin key. Set {ADMIN_VARIABLE} and restart.")

    def _take_gateway_keys(self, headers: dict[str, str]) -> str | None:
        """The holder of the first client key among them."""
        name = None
        for header, key in _presented(headers).items():
            holder = self._clients.holder(key) if self._clients else None
            is_admin = self._admin and self._admin.holder(key)
            if holder or is_admin or header == GATEWAY_KEY_HEADER:
                del headers[header]
            name = name or holder
        return name


def scope_of(client: str, model: str) -> bytes:
    """What is stored for one client and model is never used for another."""
    return digest(client.encode(), model.encode(errors="replace"))


def _presented(headers: dict[str, str]) -> dict[str, str]:
    """Each key in the request, by its header."""
    return {header: _key(headers[header]) for header in KEY_HEADERS if header in headers}


def _from_this_machine(headers: dict[str, str]) -> bool:
    """A reverse proxy connects from this machine too, but speaks for anyone."""
    forwarded = any(mark in headers for mark in _PROXY_MARKS)
    return not forwarded and _LOCAL_HOST.fullmatch(headers.get("host", "")) is not None


def _key(value: str) -> str:
    scheme, _, rest = value.partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(rest).decode("latin-1").partition(":")[2]
        except ValueError:
            return value
    return rest.strip() if scheme.lower() == "bearer" else value


def _from_web_page(headers: dict[str, str]) -> bool:
    if "origin" in headers:
        return headers["origin"].lower().startswith(_WEB_ORIGINS)
    # Images, scripts and links carry no origin.
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-mode") != "cors"
