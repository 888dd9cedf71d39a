"""Receiving a request's body, within the limits."""

import asyncio
import gzip
import io
import zlib

from starlette.types import Receive

from gateway.apis import limits
from gateway.errors import InvalidRequest, SlowRequest, UnknownEncoding


class ClientLeft(Exception):
    pass


async def receive_body(receive: Receive, declared: int) -> bytes:
    limits.check_size(declared)
    chunks, size, more = [], 0, True
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientLeft
                chunks.append(message["body"])
                size, more = size + len(message["body"]), message["more_body"]
                limits.check_size(size)
    except TimeoutError:
        raise SlowRequest(f"The request's body did not arrive within {limits.BODY_TIMEOUT:g} seconds.") from None
    return b"".join(chunks)


def decompress(body: bytes, encoding: str) -> bytes:
    """Stops at the limit: a small body can hold gigabytes."""
    try:
        match encoding.lower():
            case "identity":
                return body
            case "gzip" | "x-gzip":
                plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limits.MAX_BODY + 1)
            case "deflate":
                plain = zlib.decompressobj().decompress(body, limits.MAX_BODY + 1)
            case _:
                raise UnknownEncoding(
                    "Winnow reads bodies that are plain, or whose Content-Encoding is gzip or deflate."
                )
    except (zlib.error, OSError, EOFError):
        raise InvalidRequest("The body is not compressed as its Content-Encoding says.") from None
    limits.check_size(len(plain))
    return plain
