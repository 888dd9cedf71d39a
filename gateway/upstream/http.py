"""Any server that speaks the client's own API."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import aiohttp
from yarl import URL

from gateway.config.routes import Target
from gateway.errors import ConfigError, UpstreamError, UpstreamTimeout
from gateway.upstream.base import Headers, Outbound

CONNECT_TIMEOUT = 10.0

_HOP = {
    "connection",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "content-length",
    "content-encoding",
}
_NOT_SENT = _HOP | {"host", "accept-encoding", "cookie", "expect", "origin", "referer", "proxy-authorization"}
_NOT_RELAYED = {name.encode() for name in _HOP | {"date", "server", "set-cookie", "alt-svc", "proxy-authenticate"}}
_KEYS = ("authorization", "x-api-key", "api-key")


@contextmanager
def _translated(host: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise UpstreamTimeout(
            f"The upstream {host} did not answer in time. Its route's `timeout` sets how long."
        ) from None
    except aiohttp.ClientConnectorError:
        raise UpstreamError(f"Cannot connect to the upstream {host}. Check its route's `base_url`.") from None
    except aiohttp.ClientError as error:
        raise UpstreamError(f"The upstream {host} broke off or garbled its reply ({type(error).__name__}).") from None


class HttpReply:
    def __init__(self, response: aiohttp.ClientResponse, host: str) -> None:
        self._response, self._host = response, host
        self.status = response.status
        self.headers: Headers = [(n.lower(), v) for n, v in response.raw_headers if n.lower() not in _NOT_RELAYED]
        self.streamed = response.headers.get("content-type", "").startswith("text/event-stream")

    async def chunks(self) -> AsyncIterator[bytes]:
        with _translated(self._host):
            while chunk := await self._response.content.readany():
                yield chunk

    async def read(self) -> bytes:
        with _translated(self._host):
            return await self._response.read()

    def close(self) -> None:
        self._response.release()


class HttpUpstream:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )

    async def send(self, target: Target, call: Outbound) -> HttpReply:
        headers = {n: v for n, v in call.headers.items() if n not in _NOT_SENT and not n.startswith("x-winnow-")}
        if target.api_key_env:
            if not (key := os.environ.get(target.api_key_env)):
                raise ConfigError(f"The route for {target.name!r} needs the variable {target.api_key_env} to be set.")
            headers = {n: v for n, v in headers.items() if n not in _KEYS} | {"authorization": f"Bearer {key}"}
        url = URL(f"{target.base_url}{call.path}", encoded=True)
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=target.timeout)
        with _translated(url.authority):
            response = await self._session.request(
                call.method, url, data=call.body or None, headers=headers, timeout=timeout, allow_redirects=False
            )
        return HttpReply(response, url.authority)

    async def close(self) -> None:
        await self._session.close()
