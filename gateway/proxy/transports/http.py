"""Any server that speaks the client's own API."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from gateway import jsonio
from gateway.apis import MESSAGES
from gateway.apis.fields import reply_data
from gateway.config.routes import Route
from gateway.errors import InvalidRequest, UpstreamError, UpstreamTimeout
from gateway.proxy.transports.base import Headers, Outbound, Reply, WholeReply
from gateway.proxy.transports.keys import KEY_HEADERS, held_key, without_key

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
_CALLERS_ACCOUNT = {*KEY_HEADERS, "openai-organization", "openai-project"}
_OWN_HEADERS = {"user-agent": "winnow-probe", "content-type": "application/json"}
_LOOPBACK = ("localhost", "127.", "::1")


@contextmanager
def _translated(host: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise UpstreamTimeout(
            f"The upstream {host} did not answer in time. Its route's `timeout` sets how long."
        ) from None
    except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError):
        raise UpstreamError(f"The proxy gave no way to {host}. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY.") from None
    except aiohttp.ClientConnectorError:
        raise UpstreamError(f"Cannot connect to the upstream {host}. Check its route's `base_url`.") from None
    except aiohttp.ClientError as error:
        raise UpstreamError(f"The upstream {host} broke off or garbled its reply ({type(error).__name__}).") from None
    except ValueError:
        raise InvalidRequest("A header of this request holds characters that cannot be sent on.") from None


@lru_cache(256)
def _proxy(base_url: str) -> str | None:
    """Looked up once: aiohttp's `trust_env` does it in a thread for every request, and sends keys from .netrc too."""
    url = URL(base_url)
    if (url.host or "").startswith(_LOOPBACK) or proxy_bypass(url.authority):
        return None
    proxy = getproxies().get(url.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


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
        """aiohttp keeps the connection only if the whole body has come."""
        self._response.release()


class HttpUpstream:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )

    async def send(self, route: Route, base_url: str, call: Outbound) -> Reply:
        headers = {n: v for n, v in call.headers.items() if n not in _NOT_SENT and not n.startswith("x-winnow-")}
        if key := held_key(route):
            anthropic = call.wire is MESSAGES or (call.method == "GET" and "anthropic-version" in headers)
            signed = {"x-api-key": key} if anthropic else {"authorization": f"Bearer {key}"}
            headers = {n: v for n, v in headers.items() if n not in _CALLERS_ACCOUNT} | signed
        url = URL(f"{base_url}{call.path}", encoded=True)
        with _translated(url.authority):
            response = await self._session.request(
                call.method,
                url,
                data=call.body or None,
                headers=headers,
                proxy=_proxy(base_url),
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=route.timeout),
                allow_redirects=False,
            )
        reply = HttpReply(response, url.authority)
        if key and reply.status >= 400:
            return WholeReply(without_key(await reply.read(), key), reply.status, reply.headers)
        return reply

    async def ask(
        self, route: Route, base_url: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """Winnow's own question. The answer is empty unless it is a 200 with a JSON object."""
        method, data = ("GET", b"") if body is None else ("POST", jsonio.dumps(body))
        reply = await self.send(route, base_url, Outbound(path, {**_OWN_HEADERS, **(headers or {})}, data, method))
        answer = await reply.read()
        return reply_data(answer) if reply.status == 200 else {}

    async def close(self) -> None:
        await self._session.close()
