"""Keys and proxies on the way to an upstream, and what a gateway loads in order to reach one."""

import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from gateway.config.files import SHIPPED
from harness.conversations import user
from harness.servers import running_gateway
from harness.upstreams import ANSWER, chat_upstream, failing

HELD = "the-gateways-own-key"


@pytest.fixture(scope="module")
def servers(new_home):
    with chat_upstream() as upstream, chat_upstream() as proxy:
        routes = {
            "held": {"base_url": upstream.url, "api_key_env": "HELD"},
            "broken": {"base_url": upstream.url, "api_key_env": "BROKEN"},
            "own": {"base_url": upstream.url},
            "far": {"base_url": "http://models.invalid/v1"},
            "far-tls": {"base_url": "https://models.invalid/v1"},
        }
        address = proxy.url.removeprefix("http://").removesuffix("/v1")
        env = {"HELD": f"{HELD}\r\n", "BROKEN": "two\nlines", "no_proxy": "example.invalid"}
        env |= {"http_proxy": f"http://ann:secret@{address}", "https_proxy": address}
        with running_gateway(new_home(), {"models": routes}, env=env) as gateway:
            yield gateway, upstream, proxy


def post(gateway, model, path="chat/completions", **headers):
    body = {"model": model, "messages": [user("Hello")], "max_tokens": 9}
    return httpx.post(f"{gateway.url}/v1/{path}", json=body, headers=headers, timeout=60)


@pytest.mark.parametrize(
    ("path", "expected"), [("chat/completions", {"authorization": f"Bearer {HELD}"}), ("messages", {"x-api-key": HELD})]
)
def test_a_held_key_replaces_the_callers_in_the_header_that_the_api_expects(servers, path, expected):
    gateway, upstream, _ = servers
    mine = dict.fromkeys(("authorization", "x-api-key", "api-key", "openai-organization"), "mine")
    post(gateway, "held", path, **mine)
    assert {name: upstream.last.headers[name] for name in mine if name in upstream.last.headers} == expected


def test_an_error_that_echoes_a_held_key_does_not_show_it(servers):
    gateway, upstream, _ = servers
    upstream.script(failing(401, f"Incorrect API key: {HELD}", headers={"x-request-id": "r1"}))
    response = post(gateway, "held")
    assert (response.status_code, response.headers["x-request-id"]) == (401, "r1")
    assert response.json()["error"]["message"] == "Incorrect API key: [key]"


def test_a_key_that_is_no_key_is_reported_by_its_variable_alone(servers):
    message = post(servers[0], "broken").json()["error"]["message"]
    assert "BROKEN" in message
    assert "lines" not in message


def test_the_environments_proxy_is_used_for_all_but_loopback(servers):
    gateway, _, proxy = servers
    post(gateway, "own")
    assert not proxy.requests
    assert ANSWER in post(gateway, "far").text
    assert (proxy.last.headers["host"], proxy.last.headers["proxy-authorization"]) == (
        "models.invalid",
        "Basic YW5uOnNlY3JldA==",
    )
    assert "HTTPS_PROXY" in post(gateway, "far-tls").json()["error"]["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
def test_the_shipped_config_does_not_load_litellm_until_a_route_needs_it(home):
    with running_gateway(home, yaml.safe_load((SHIPPED / "config.yaml").read_text())) as gateway:
        assert post(gateway, "demo").is_success
        libraries = {Path(region.path).parent.name for region in psutil.Process(gateway.process.pid).memory_maps()}
    assert "msgspec" in libraries
    assert not libraries & {"jiter", "fastuuid"}, "litellm imports these"


def test_loading_litellm_reads_no_dotenv_and_opens_no_connection(tmp_path):
    (tmp_path / ".env").write_text("FROM_DOTENV=1\n")
    script = """
import os, sys
reached = []
def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo"):
        reached.append(args)
        raise OSError
sys.addaudithook(refuse)
from gateway.proxy.transports.translated import load
load().result()
print(reached, "FROM_DOTENV" in os.environ, "fastuuid" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "[] False True\n"
