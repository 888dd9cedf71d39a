"""One gateway before strict upstreams, and the official SDKs changed only in their base URL."""

from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from harness.servers import running_gateway
from harness.standins.anthropic import claude_upstream
from harness.standins.responses import responses_upstream
from harness.upstreams import chat_upstream

KEY, HELD = "the-callers-key", "the-gateways-key"


def openai_client(gateway, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="session")
def api_servers(new_home):
    with ExitStack() as stack:
        servers = {
            "claude": claude_upstream(),
            "no_beta": claude_upstream(takes_drop_block=False),
            "gpt": responses_upstream(),
            "elsewhere": responses_upstream(),
            "plain": chat_upstream(),
        }
        ups = {name: stack.enter_context(server) for name, server in servers.items()}
        price = {"input": 10, "cache_read": 1, "cache_write": 12.5}
        models = {
            "claude-*": {"base_url": ups["claude"].url, "price": price},
            "no-beta": {"base_url": ups["no_beta"].url, "upstream_model": "claude-fable-5-1", "price": price},
            "translated": {
                "provider": "anthropic",
                "base_url": ups["claude"].url,
                "upstream_model": "claude-fable-5-1",
            },
            "azure": {"provider": "azure", "base_url": ups["plain"].url[:-3], "upstream_model": "gpt-5.6"},
            "translated-openai": {"provider": "openai", "base_url": ups["gpt"].url, "upstream_model": "gpt-5.6"},
            "gpt-*": {"base_url": ups["gpt"].url},
            "held": {"base_url": ups["gpt"].url, "api_key_env": "HELD"},
            "elsewhere": {"base_url": ups["elsewhere"].url},
            "plain": {"base_url": ups["plain"].url},
            "alias": {"base_url": ups["plain"].url, "upstream_model": "the-real-name"},
        }
        config, env = {"defaults": {"context_window": "200k", "price": {"input": 2}}, "models": models}, {"HELD": HELD}
        gateway = stack.enter_context(running_gateway(new_home(), config, env=env))
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        yield SimpleNamespace(
            **ups,
            ups=ups.values(),
            gateway=gateway,
            config=config,
            env=env,
            http=stack.enter_context(httpx.Client(base_url=f"{gateway.url}/v1", trust_env=False, timeout=120)),
            openai=stack.enter_context(openai_client(gateway)),
            anthropic=stack.enter_context(
                anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0, http_client=direct)
            ),
        )


@pytest.fixture
def world(api_servers):
    for upstream in api_servers.ups:
        upstream.reset()
    for model in (api_servers.claude.claude, api_servers.no_beta.claude, api_servers.gpt.responder):
        model.replies.clear()
        model.refusals.clear()
    return api_servers
