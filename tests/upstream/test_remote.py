"""Embeddings and summaries through the gateway's routes."""

import numpy as np
import pytest
from aiohttp import web

from gateway.errors import ConfigError, UpstreamError
from gateway.proxy.transports.dispatch import remote_models
from gateway.search.summaries import Abstracts
from gateway.search.tokens import count
from gateway.state.memory import NoStore
from harness.upstreams import answering, chat_upstream, failing


async def embeddings(request):
    """As strict as OpenAI, and in reverse order."""
    texts = request["received"].json["input"]
    if len(texts) > 100 or not all(0 < count(text) <= 512 for text in texts):
        return await failing(400)(request)
    data = [{"index": index, "embedding": [len(text), 1]} for index, text in enumerate(texts)]
    return web.json_response({"data": data[::-1]})


@pytest.fixture
def served(configure, monkeypatch):
    monkeypatch.setenv("HELD", "held")
    with chat_upstream(embeddings) as upstream:
        route = {"base_url": upstream.url, "api_key_env": "HELD", "upstream_model": "real", "context_window": 512}
        with remote_models(configure({"model": route})) as remote:
            yield remote, upstream


def test_passages_are_embedded_in_order_with_length_one(served):
    remote, upstream = served
    vectors = remote.encoder("model", "q: ", "p: ").passages(["x" * size for size in range(150)])
    assert vectors[:, 0] / vectors[:, 1] == pytest.approx(np.arange(150) + len("p: ") - (np.arange(150) == 0))
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert (upstream.last.json["model"], upstream.last.headers["authorization"]) == ("real", "Bearer held")


@pytest.mark.parametrize("text", ["", "word " * 5000, "<|endoftext|>"])
def test_a_text_that_a_provider_would_refuse_is_made_to_fit(served, text):
    assert served[0].encoder("model", "", "").query(text).shape == (2,)


def test_a_summary_is_the_models_answer(served):
    remote, upstream = served
    upstream.script(answering(" They chose Delft. "))
    condenser = remote.condenser("model")
    assert condenser.condense("A long talk about towns.", 50) == "They chose Delft."
    assert upstream.last.messages[-1]["content"] == "A long talk about towns."
    assert condenser.capacity + upstream.last.json["max_completion_tokens"] < 512


@pytest.mark.parametrize("handler", [failing(401), answering("")])
def test_an_answer_of_no_use_is_an_error(served, handler):
    remote, upstream = served
    upstream.script(handler)
    with pytest.raises(UpstreamError):
        remote.condenser("model").condense("Text", 50)
    upstream.script(failing(200))
    with pytest.raises(UpstreamError, match="embedding"):
        remote.encoder("model", "", "").query("Text")


def test_an_unrouted_model_is_a_mistake_in_the_config(served):
    with pytest.raises(ConfigError, match="no route"):
        served[0].encoder("other", "", "")


def saying(content, finish_reason="stop", **fields):
    async def handle(request):
        choice = {"message": {"content": content, **fields}, "finish_reason": finish_reason}
        return web.json_response({"choices": [choice]})

    return handle


@pytest.mark.parametrize(
    "handler",
    [
        saying("Quota exhausted.", "error"),
        saying("They chose", "content_filter"),
        saying("They chose", "length"),
        saying("<think>Let me see"),
        saying("<think>Let me see.</think>"),
        saying("No.", refusal="I cannot help with that."),
    ],
)
def test_a_reply_that_failed_or_was_filtered_or_cut_off_is_not_kept_as_the_summary(served, handler):
    remote, upstream = served
    abstracts = Abstracts(remote.condenser("model"), NoStore())
    lines = ["user: A long talk about towns."] * 9
    upstream.script(handler, saying("<think>Towns, then.</think>\nThey chose Delft."))
    with pytest.raises(UpstreamError, match="no summary"):
        abstracts.write(b"", lines, 20)
    assert abstracts.write(b"", lines, 20) == "They chose Delft."
