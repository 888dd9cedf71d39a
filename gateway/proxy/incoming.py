"""A client's request as it arrives: its head, and its body within the limits."""

import asyncio
import gzip
import io
import secrets
import time
import zlib
from dataclasses import dataclass, field

import zstandard
from starlette.types import Receive, Scope

from gateway.apis import limits
from gateway.conversation import digest
from gateway.errors import InvalidRequest, SlowRequest, UnknownEncoding
from gateway.proxy.access import KEY_HEADERS

PREFIX = "/v1"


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
    limits.check_size(declared)
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT):
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientLeft
                chunks.append(message["body"])
                size += len(message["body"])
                limits.check_size(size)
                if not message["more_body"]:
                    return b"".join(chunks)
    except TimeoutError:
        raise SlowRequest(f"The request's body did not arrive within {limits.BODY_TIMEOUT:g} seconds.") from None


def decompress(body: bytes, encoding: str) -> bytes:
    """Stops at the limit: a small body can hold gigabytes."""
    most = limits.MAX_BODY + 1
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
    limits.check_size(len(plain))
    return plain
