"""One gateway and one upstream for all the tests of chat completions."""

import httpx
import openai
import pytest

from harness.servers import running_gateway
from harness.upstreams import chat_upstream

SMALL_WINDOW = 4096


@pytest.fixture(scope="session")
def chat_servers(new_home):
    home = new_home()
    (home / "frugal.yaml").write_text("extends: recent\nbudget: 1k\npin: {first: 2}\n")
    with chat_upstream() as upstream:
        config = {
            "defaults": {"base_url": upstream.url, "policy": "dycp", "context_window": "1m", "price": {"input": 2}},
            "models": {
                "large": {},
                # Named like one of OpenAI's, so that no margin is left for another tokenizer.
                "small": {"context_window": SMALL_WINDOW, "policy": "recent", "upstream_model": "gpt-small"},
                "alias": {"upstream_model": "the-real-name"},
                "capped": {"budget": 1500, "policy": "recent"},
                "own": {"policy": "frugal.yaml"},
            },
        }
        with running_gateway(home, config) as gateway:
            yield gateway, upstream


@pytest.fixture
def gateway(chat_servers):
    return chat_servers[0]


@pytest.fixture
def upstream(chat_servers):
    chat_servers[1].reset()
    return chat_servers[1]


@pytest.fixture(scope="session")
def http():
    with httpx.Client(trust_env=False, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def client(chat_servers):
    """The official SDK, changed only in its base URL."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{chat_servers[0].url}/v1", api_key="sk-own", max_retries=0, http_client=direct
    ) as sdk:
        yield sdk


@pytest.fixture
def post(gateway, upstream, http):
    """Sends a body as it is."""

    def send(body, **headers):
        own = {f"x-winnow-{name}": str(value) for name, value in headers.items()}
        url = f"{gateway.url}/v1/chat/completions"
        return http.post(url, content=body, headers={"content-type": "application/json", **own})

    return send
