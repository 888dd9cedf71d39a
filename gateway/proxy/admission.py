"""Admitting a request: who may use the gateway, and the request's head and body within the limits."""

import asyncio
import base64
import gzip
import io
import ipaddress
import re
import secrets
import time
import zlib
from dataclasses import dataclass, field

import zstandard
from starlette.types import Receive, Scope

from gateway.apis.fields import MAX_BODY, check_size
from gateway.config.settings import ADMIN_VARIABLE, CLIENTS_VARIABLE, Config
from gateway.conversation import digest
from gateway.errors import ConfigError, Forbidden, InvalidRequest, SlowRequest, Unauthorised, UnknownEncoding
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

PREFIX = "/v1"
# Seconds for a body to arrive.
BODY_TIMEOUT = 300.0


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


class ClientLeft(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Incoming:
    method: str
    path: str
    """Below /v1, still percent-encoded."""
    query: str
    """With its question mark, or empty."""
    headers: dict[str, str]
    """By lower-case name. `Access.client` takes the gateway's own keys out."""
    secret: bytes = field(repr=False)
    """A digest of the caller's keys. It salts what the audit log derives from message text."""
    request_id: str = field(default_factory=lambda: secrets.token_hex(12))
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, scope: Scope) -> "Incoming":
        headers = read_headers(scope)
        path = scope["raw_path"].decode("latin-1").removeprefix(PREFIX)
        query = scope["query_string"].decode("latin-1")
        secret = digest(*[headers[name].encode() for name in KEY_HEADERS if name in headers])
        return cls(scope["method"], path, f"?{query}" if query else "", headers, secret)


def read_headers(scope: Scope) -> dict[str, str]:
    """A repeated header is a list. Of a repeated key only the last counts, so that none goes on unchecked."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name = raw_name.decode("latin-1")
        value = raw_value.decode("latin-1")
        if name in headers and name not in KEY_HEADERS:
            value = f"{headers[name]},{value}"
        headers[name] = value
    return headers


async def receive_body(receive: Receive, declared: int) -> bytes:
    check_size(declared)
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientLeft
                chunks.append(message["body"])
                size += len(message["body"])
                check_size(size)
                if not message["more_body"]:
                    return b"".join(chunks)
    except TimeoutError:
        raise SlowRequest(f"The request's body did not arrive within {BODY_TIMEOUT:g} seconds.") from None


def decompress(body: bytes, encoding: str) -> bytes:
    """Stops at the limit: a small body can hold gigabytes."""
    most = MAX_BODY + 1
    try:
        match encoding.lower():
            case "identity":
                return body
            case "gzip" | "x-gzip":
                plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(most)
            case "deflate":
                plain = zlib.decompressobj().decompress(body, most)
            case "zstd":
                plain = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(most)
            case _:
                raise UnknownEncoding("Winnow reads bodies that are plain, or compressed with gzip, deflate or zstd.")
    except (zlib.error, zstandard.ZstdError, OSError, EOFError):
        raise InvalidRequest("The body is not compressed as its Content-Encoding says.") from None
    check_size(len(plain))
    return plain
