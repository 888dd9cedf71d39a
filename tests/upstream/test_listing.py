"""GET /v1/models."""

import asyncio
from contextlib import contextmanager

import anthropic
import openai
import pytest
from aiohttp import web

from gateway.proxy.listing import list_models
from gateway.proxy.transports.http import HttpUpstream
from harness.servers import free_port, running_gateway, serving


@contextmanager
def lister(*names):
    """Gives a `base_url`, and the keys that came with each request for the list."""
    keys = []

    async def models(request):
        keys.append(request.headers.get("authorization") or request.headers.get("x-api-key"))
        return web.json_response({"data": [{"id": name} for name in names]})

    app = web.Application()
    app.router.add_get("/v1/models", models)
    with serving(app) as url:
        yield f"{url}/v1", keys


def listed(config, key=None):
    async def run():
        http = HttpUpstream()
        try:
            return list(await list_models(http, config.routes, key))
        finally:
            await http.close()

    return asyncio.run(run())


def test_both_sdks_list_and_retrieve_real_names(home):
    with lister("big-1", "big-oss", "tiny") as (first, _), lister("llama:8b", "org/qwen") as (second, _):
        routes = {
            "demo": {"provider": "demo"},
            "big-*": {"base_url": first, "exclude": "big-oss*"},
            "local/*": {"base_url": second, "upstream_model": "*"},
            "down/*": {"base_url": f"http://127.0.0.1:{free_port()}/v1", "upstream_model": "*"},
        }
        with running_gateway(home, {"models": routes}) as gateway:
            client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="k")
            expected = ["demo", "big-1", "local/llama:8b", "local/org/qwen"]
            assert [model.id for model in client.models.list()] == expected
            others = anthropic.Anthropic(base_url=gateway.url, api_key="k").models.list()
            assert [model.display_name for model in others] == expected
            assert client.models.retrieve("local/org/qwen").id == "local/org/qwen"
            with pytest.raises(openai.NotFoundError):
                client.models.retrieve("tiny")


def test_a_name_that_an_earlier_route_takes_is_not_listed_for_a_later_one(configure):
    with lister("a-1") as (first, _), lister("a-2", "b-1") as (second, _):
        assert listed(configure({"a-*": {"base_url": first}, "*": {"base_url": second}})) == ["a-1", "b-1"]


def test_the_callers_key_goes_to_the_only_host_but_not_to_one_of_several(configure):
    with lister("a-1") as (first, first_keys), lister("b-1") as (second, second_keys):
        listed(configure({"a-*": {"base_url": first}, "demo": {"provider": "demo"}}), "mine")
        listed(configure({"a-*": {"base_url": first}, "b-*": {"base_url": second}}), "mine")
    assert (first_keys, second_keys) == (["Bearer mine", None], [None])


def test_a_key_that_names_its_issuer_goes_there_alone(configure):
    with lister("claude-x") as (first, first_keys), lister("b-1") as (second, second_keys):
        config = configure({"claude-*": {"provider": "anthropic", "base_url": first}, "b-*": {"base_url": second}})
        assert listed(config, "sk-ant-1") == ["claude-x", "b-1"]
    assert (first_keys, second_keys) == (["sk-ant-1"], [None])


def test_a_held_key_lists_its_own_upstream(configure, monkeypatch):
    monkeypatch.setenv("HELD", "held")
    with lister("a-1") as (url, keys):
        listed(configure({"a-*": {"base_url": url, "api_key_env": "HELD"}}), "mine")
    assert keys == ["Bearer held"]


def test_a_hosted_provider_without_a_key_is_listed_from_the_map(configure):
    with lister("unused") as (url, keys):
        names = listed(configure({"claude-*": {"provider": "anthropic", "base_url": url}}))
    assert "claude-opus-5" in names
    assert not keys
