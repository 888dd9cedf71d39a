"""What the gateway learns of a model's window and tokens, as its client and its upstream see it."""

import asyncio
import itertools

import httpx
import pytest
from aiohttp import web

from gateway.models.catalog import Catalog
from gateway.proxy.transports.dispatch import Upstreams
from harness.conversations import assistant, chat, user
from harness.servers import free_port, running_gateway, serving
from harness.upstreams import answering, chat_upstream, failing

WINDOW = 4000
STATED = f"This model's maximum context length is {WINDOW} tokens."
BLIND = "Your input exceeds the context window of this model."
numbers = itertools.count()


def self_hosted():
    """vLLM under /vllm and llama.cpp's router under /llama."""

    async def models(request):
        listed = [{"id": "other", "max_model_len": 99_000}, {"id": "gpt-4o", "max_model_len": 3000}]
        return web.json_response({"data": listed})

    async def props(request):
        return web.json_response({"default_generation_settings": {"n_ctx": 2000 * ("model" in request.query)}})

    async def complete(request):
        return web.json_response({"choices": []})

    app = web.Application()
    app.add_routes([web.get("/vllm/v1/models", models), web.get("/llama/props", props)])
    app.router.add_post("/{server}/v1/chat/completions", complete)
    return app


@pytest.fixture(scope="module")
def servers(new_home):
    with chat_upstream() as upstream, serving(self_hosted()) as local:
        routes = {
            "unknown-*": {"base_url": upstream.url},
            "small-*": {"base_url": upstream.url, "context_window": WINDOW},
            "large-*": {"base_url": upstream.url, "context_window": 100_000},
            "claude-*": {"base_url": upstream.url, "context_window": WINDOW},
            "gpt-4": {"base_url": upstream.url},
            "vllm": {"base_url": f"{local}/vllm/v1", "upstream_model": "gpt-4o"},
            "llama": {"base_url": f"{local}/llama/v1"},
            "pinned": {"base_url": f"{local}/llama/v1", "context_window": 6000},
        }
        with running_gateway(new_home(), {"defaults": {"policy": "recent"}, "models": routes}) as gateway:
            yield gateway, upstream


@pytest.fixture
def upstream(servers):
    servers[1].reset()
    servers[1].default = answering()
    return servers[1]


@pytest.fixture
def ask(servers):
    """A family's name stands for a model of it that no other test has used."""
    number = next(numbers)

    def post(model, messages, key="ann", **fields):
        body = {"model": model.replace("*", str(number)), "messages": messages, "max_tokens": 100, **fields}
        headers = {"authorization": f"Bearer {key}"}
        return httpx.post(f"{servers[0].url}/v1/chat/completions", json=body, headers=headers, timeout=60)

    return post


def model_with(density=1.0, message=STATED, reported=None):
    """It has `density` tokens for each of ours, and a window of WINDOW."""

    async def handle(request):
        size = int(request["received"].tokens * density)
        if size + 100 > WINDOW:
            return await failing(400, message.format(size=size))(request)
        return await answering(usage={"prompt_tokens": size if reported is None else int(size * reported)})(request)

    return handle


def sent(response):
    assert response.is_success, response.text
    return int(response.headers["x-winnow-tokens-out"])


@pytest.mark.parametrize(("model", "window"), [("vllm", 3000), ("llama", 2000), ("pinned", 6000), ("gpt-4", 8192)])
def test_the_window_is_the_routes_else_the_servers_else_the_maps(ask, upstream, model, window):
    assert window * 0.7 < sent(ask(model, chat(120))) < window


def test_a_server_that_starts_after_the_gateway_is_asked_once_it_is_up(configure):
    async def windows():
        config = configure({"llama": {"base_url": f"http://127.0.0.1:{port}/llama/v1"}})
        upstreams, runner = Upstreams(config), web.AppRunner(self_hosted())
        catalog, target = Catalog(upstreams.local.ask), config.target("llama")
        before = await catalog.describe(target, b"")
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        after = await catalog.describe(target, b"")
        await upstreams.close()
        await runner.cleanup()
        return before.window, after.window

    port = free_port()
    assert asyncio.run(windows()) == (None, 2000)


def test_a_missing_limit_is_reported_once(ask, servers, upstream):
    for _ in range(3):
        sent(ask("unknown-limit", chat(3)))
    assert servers[0].output().count("No context window is known for 'unknown-limit'") == 1


def test_a_denser_tokenizer_is_learned_from_usage_before_anything_overflows(ask, upstream):
    upstream.default = model_with(density=1.6)
    sent(ask("small-*", chat(10)))
    assert WINDOW * 0.85 < sent(ask("small-*", chat(80))) * 1.6 < WINDOW
    assert len(upstream.requests) == 2


def test_the_margin_goes_once_usage_shows_that_it_is_not_needed(ask, upstream):
    upstream.default = model_with()
    sizes = [sent(ask("small-*", chat(80))) for _ in range(6)]
    assert sizes[0] < WINDOW * 0.87 < WINDOW * 0.92 < sizes[-1]


@pytest.mark.parametrize("reported", [0.5, 0])
def test_a_truncated_or_missing_count_teaches_nothing(ask, upstream, reported):
    upstream.default = model_with(density=1.1, reported=reported)
    assert len({sent(ask("small-*", chat(80))) for _ in range(9)}) == 1
    assert len(upstream.requests) == 9


@pytest.mark.parametrize("model", ["unknown-*", "large-*"])
@pytest.mark.parametrize(
    ("message", "density"),
    [(STATED, 1), (STATED, 2), (STATED + " However, your messages resulted in {size} tokens.", 3), (BLIND, 1)],
)
def test_an_overflow_is_retried_with_less_and_then_avoided(ask, upstream, model, message, density):
    upstream.default = model_with(density, message)
    assert sent(ask(model, chat(120))) * density > WINDOW / 2
    assert len(upstream.requests) > 1
    upstream.reset()
    sent(ask(model, chat(120, seed=1)))
    assert len(upstream.requests) == 1


def test_retries_are_bounded_and_each_sends_less(ask, upstream):
    upstream.default = failing(400, BLIND, "context_length_exceeded")
    assert ask("unknown-*", chat(120)).json()["error"]["message"] == BLIND
    sizes = [request.tokens for request in upstream.requests]
    assert len(sizes) == 4
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("status", [400, 429, 500])
def test_other_errors_are_not_retried(ask, upstream, status):
    upstream.default = failing(status)
    assert ask("small-*", chat(80)).status_code == status
    assert len(upstream.requests) == 1


def test_one_callers_oversized_file_does_not_shrink_the_window_for_all(ask, upstream):
    upstream.script(failing(400, BLIND))
    file = {"type": "file", "file": {"file_id": "file-1"}}
    sent(ask("large-*", [user([file]), assistant("Read."), *chat(40)[1:]]))
    assert upstream.requests[1].tokens < upstream.requests[0].tokens
    assert ask("large-*", chat(120)).headers["x-winnow-tokens-saved"] == "0"


@pytest.mark.parametrize(
    "handler", [failing(400, STATED), failing(400, BLIND), answering(usage={"prompt_tokens": 50_000})]
)
def test_what_one_key_teaches_stays_with_that_key(ask, upstream, handler):
    upstream.script(handler)
    sent(ask("large-*", chat(120)))
    assert ask("large-*", chat(250), key="bob").headers["x-winnow-tokens-saved"] == "0"
    assert ask("large-*", chat(250)).headers["x-winnow-tokens-saved"] != "0"


@pytest.mark.parametrize(
    ("first", "fields"),
    [([{"type": "file", "file": {"file_id": "file-1"}}], {}), ("Look it up.", {"web_search_options": {}})],
)
def test_a_count_that_includes_a_file_or_a_search_teaches_nothing(ask, upstream, first, fields):
    upstream.script(answering(usage={"prompt_tokens": 50_000}))
    sent(ask("large-*", [user(first), assistant("Done."), *chat(120)[1:]], **fields))
    assert ask("large-*", chat(250)).headers["x-winnow-tokens-saved"] == "0"


def pasted(tokens):
    return "word " * tokens


def ending_in_a_result(tokens):
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c1", "content": pasted(tokens)}
    return [user("Read it."), {"role": "assistant", "tool_calls": [call]}, result]


@pytest.mark.parametrize("messages", [[user(pasted(3800))], ending_in_a_result(3800)])
def test_neither_a_margin_nor_a_learned_ratio_refuses_or_shortens_the_newest_messages(ask, upstream, messages):
    upstream.default = model_with()
    sent(ask("small-*", messages))
    assert upstream.last.messages == messages
    upstream.script(*[model_with(density=2)] * 2)
    sent(ask("small-*", chat(10)))
    sent(ask("small-*", chat(10)))
    sent(ask("small-*", messages))
    assert upstream.last.messages == messages


def test_a_result_is_shortened_once_the_upstream_has_refused_it(ask, upstream):
    upstream.default = model_with(density=1.2)
    messages = ending_in_a_result(3800)
    assert sent(ask("small-*", messages)) < WINDOW / 1.2
    assert upstream.requests[0].messages == messages


def test_claude_takes_a_prompt_that_leaves_less_room_than_max_tokens(ask, upstream):
    assert sent(ask("claude-*", [user(pasted(3000))], max_tokens=WINDOW)) > 3000
    assert ask("claude-*", chat(20), max_tokens=WINDOW).headers["x-winnow-tokens-saved"] == "0"
    assert ask("small-*", [user(pasted(3000))], max_tokens=WINDOW).status_code == 400


class Ollama:
    """The part of Ollama's own API that says where and how a model runs."""

    def __init__(self):
        self.loaded = set()
        self.app = web.Application()
        self.app.add_routes(
            [web.get("/api/ps", self.running), web.post("/api/show", self.show), web.post("/api/generate", self.load)]
        )

    async def running(self, request):
        return web.json_response({"models": [{"name": name, "context_length": 2048} for name in self.loaded]})

    async def show(self, request):
        shown = {"model_info": {"general.architecture": "qwen3", "qwen3.context_length": 262_144}}
        if (await request.json())["model"] == "copy-of-a-cloud-model":
            shown["remote_host"] = "https://cloud.invalid"
        return web.json_response(shown)

    async def load(self, request):
        self.loaded.add((await request.json())["model"])
        return web.json_response({"done": True})


@pytest.fixture
def ollama(configure):
    """Gives the stand-in, and a function that runs a coroutine function on a gateway's upstreams and a route."""
    server = Ollama()

    async def run(work, model, **route):
        config = configure({"*": {"base_url": f"{url}/v1", **route}})
        upstreams = Upstreams(config)
        try:
            return await work(upstreams, config.target(model))
        finally:
            await upstreams.close()

    with serving(server.app) as url:
        yield server, lambda *args, **route: asyncio.run(run(*args, **route))


def describe(upstreams, target):
    return Catalog(upstreams.local.ask).describe(target, b"")


def test_an_ollama_under_any_port_and_name_is_found_though_its_route_names_a_window(ollama):
    model = ollama[1](describe, "qwen3:8b", context_window="32k")
    assert (model.window, model.truncates) == (2048, True)


@pytest.mark.parametrize("name", ["qwen3:480b-cloud", "glm-5:cloud", "copy-of-a-cloud-model"])
def test_a_cloud_model_has_its_full_window_and_is_not_loaded(ollama, name):
    server, run = ollama
    model = run(describe, name, provider="ollama")
    assert (model.window, model.truncates, server.loaded) == (262_144, False, set())


def test_ollamas_cache_is_known_to_be_empty_once_it_has_had_to_load_the_model(ollama):
    async def loads(upstreams, target):
        times = []
        for unload in (False, True, False):
            if unload:
                server.loaded.clear()
            times.append((await upstreams.local.ask(target, target.base_url)).loaded_at)
        return times

    server, run = ollama
    server.loaded.add("qwen3:8b")
    found_running, loaded, still_running = run(loads, "qwen3:8b")
    assert 0 == found_running < loaded == still_running
