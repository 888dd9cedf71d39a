"""Any server that speaks the client's own API."""

import socket
import ssl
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
from gateway.proxy.transports.base import KEY_HEADERS, Headers, Outbound, Reply, WholeReply, without_key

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


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it, outermost first."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def unreachable(host: str, error: BaseException) -> UpstreamError | None:
    """Why no connection was made, from the innermost cause that says. None if none does."""
    reasons = [_explained(host, cause) for cause in causes(error)]
    return next(filter(None, reversed(reasons)), None)


def _explained(host: str, error: BaseException) -> UpstreamError | None:
    opening = f"Cannot connect to the upstream {host}"
    match error:
        case aiohttp.ConnectionTimeoutError():
            return UpstreamTimeout(f"{opening}: the attempt timed out. A firewall or a missing HTTPS_PROXY does that.")
        case aiohttp.ClientConnectorDNSError() | socket.gaierror():
            return UpstreamError(f"{opening}: its name does not resolve. Check its route's `base_url`, and your DNS.")
        case ssl.SSLCertVerificationError(verify_message=reason):
            return UpstreamError(
                f"{opening}: its certificate is not trusted ({reason.rstrip('.')}). To trust a private authority or a "
                "self-signed certificate, add it to a PEM file of authorities and name that file in SSL_CERT_FILE."
            )
        case ssl.SSLError():
            return UpstreamError(f"{opening}: the TLS handshake failed. If it speaks plain HTTP, use http://.")
        case ConnectionRefusedError():
            return UpstreamError(f"{opening}: it refused the connection. Is it running, on the port in `base_url`?")
    return None


@contextmanager
def _translated(host: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError):
        raise UpstreamError(f"The proxy gave no way to {host}. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY.") from None
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        other = UpstreamError(f"Cannot connect to the upstream {host}: {error.strerror}. Check its route's `base_url`.")
        raise unreachable(host, error) or other from None
    except TimeoutError:
        raise UpstreamTimeout(
            f"The upstream {host} did not answer in time. Its route's `timeout` sets how long."
        ) from None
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


def _headers(call: Outbound, key: str | None) -> dict[str, str]:
    """Those of the client's that are sent on. A `key` that the gateway holds replaces the caller's account."""
    withheld = _NOT_SENT | _CALLERS_ACCOUNT if key else _NOT_SENT
    headers = {
        name: value for name, value in call.headers.items() if name not in withheld and not name.startswith("x-winnow-")
    }
    if not key:
        return headers
    anthropic = call.wire is MESSAGES or (call.method == "GET" and "anthropic-version" in headers)
    return headers | ({"x-api-key": key} if anthropic else {"authorization": f"Bearer {key}"})


class HttpReply:
    def __init__(self, response: aiohttp.ClientResponse, host: str) -> None:
        self._response = response
        self._host = host
        self.status = response.status
        headers = ((name.lower(), value) for name, value in response.raw_headers)
        self.headers: Headers = [(name, value) for name, value in headers if name not in _NOT_RELAYED]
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
        key = route.held_key()
        url = URL(f"{base_url}{call.path}", encoded=True)
        with _translated(url.authority):
            response = await self._session.request(
                call.method,
                url,
                data=call.body or None,
                headers=_headers(call, key),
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
        headers = {**_OWN_HEADERS, **(headers or {})}
        call = Outbound(path, headers, b"", "GET") if body is None else Outbound(path, headers, jsonio.dumps(body))
        reply = await self.send(route, base_url, call)
        answer = await reply.read()
        return reply_data(answer) if reply.status == 200 else {}

    async def close(self) -> None:
        await self._session.close()
