"""An upstream that cannot be reached says why."""

import asyncio
import socket
import ssl

import httpx
import pytest
import trustme
from aiohttp import web

from gateway import jsonio
from gateway.errors import UpstreamError, UpstreamTimeout
from gateway.proxy.transports import http
from gateway.proxy.transports.base import Outbound
from gateway.proxy.transports.dispatch import Upstreams
from harness.conversations import user
from harness.servers import free_port, running_gateway, serving
from harness.upstreams import chat_upstream

DIRECT = {}
TRANSLATED = {"provider": "mistral"}
HELLO = {"model": "m", "messages": [user("Hello")]}


@pytest.fixture
def failure(configure):
    async def call(config):
        upstreams = Upstreams(config)
        try:
            sent = Outbound("/chat/completions", {"authorization": "Bearer key"}, jsonio.dumps(HELLO))
            with pytest.raises(UpstreamError) as raised:
                await upstreams.send(config.target("m"), sent)
            return raised.value
        finally:
            await upstreams.close()

    return lambda url, route=DIRECT: asyncio.run(call(configure({"m": {"base_url": url, **route}})))


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A server whose certificate comes from an authority of its own, and that authority's file."""
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    path = tmp_path_factory.mktemp("tls") / "authority.pem"
    authority.cert_pem.write_to_path(path)

    async def answer(request):
        return web.json_response({"choices": []})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    with serving(app, ssl_context=context) as url:
        yield f"{url.replace('http:', 'https:')}/v1", path


@pytest.mark.parametrize("route", [DIRECT, TRANSLATED])
def test_a_closed_port_is_a_refusal(failure, route):
    address = f"127.0.0.1:{free_port()}"
    assert f"{address}: it refused the connection" in str(failure(f"http://{address}/v1", route))


@pytest.mark.parametrize("route", [DIRECT, TRANSLATED])
def test_an_unknown_name_does_not_resolve(failure, monkeypatch, route):
    def knows_no_name(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", knows_no_name)
    assert "its name does not resolve" in str(failure(f"http://localhost:{free_port()}/v1", route))


@pytest.mark.parametrize("route", [DIRECT, TRANSLATED])
def test_an_unknown_authority_is_named_with_the_way_to_trust_it(failure, private, route):
    message = str(failure(private[0], route))
    assert "certificate is not trusted (unable to get local issuer certificate)" in message
    assert "SSL_CERT_FILE" in message


def test_that_way_works(private, home):
    url, authority = private
    routes = {"m": {"base_url": url}}
    with running_gateway(home, {"models": routes}, env={"SSL_CERT_FILE": str(authority)}) as gateway:
        assert httpx.post(f"{gateway.url}/v1/chat/completions", json=HELLO, timeout=60).json() == {"choices": []}


def test_https_to_a_plain_server_suggests_http(failure):
    with chat_upstream() as upstream:
        assert "use http://" in str(failure(upstream.url.replace("http:", "https:")))


def test_a_handshake_that_never_ends_is_a_time_out(failure, monkeypatch):
    monkeypatch.setattr(http, "CONNECT_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        error = failure(f"https://127.0.0.1:{silent.getsockname()[1]}/v1")
    assert isinstance(error, UpstreamTimeout)
    assert "the attempt timed out" in str(error)
