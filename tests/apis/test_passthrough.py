"""The rest of /v1: one base URL serves a whole application."""

import http.client
import random
from email.parser import BytesParser
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web

from gateway.config.settings import load_config
from gateway.proxy.passthrough import unnamed_target
from harness.conversations import user
from harness.upstreams import chunk, event, failing, streaming
from tests.apis.conftest import KEY

SOUND = random.Random(0).randbytes(300_000) + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\ngpt-5\r\n'


def replying(**response):
    async def handle(request):
        return web.Response(**response) if "body" in response else web.json_response(**response)

    return handle


def form_of(received):
    form = BytesParser().parsebytes(
        b"Content-Type: %b\r\n\r\n%b" % (received.headers["content-type"].encode(), received.body)
    )
    return {
        part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
        for part in form.get_payload()
    }


@pytest.mark.parametrize(("model", "upstream_model"), [("plain", "plain"), ("alias", "the-real-name")])
def test_embeddings_go_to_their_models_route_with_the_callers_key(world, model, upstream_model):
    world.plain.script(replying(data={"data": [{"embedding": [0.5], "index": 0}]}, headers={"x-request-id": "r1"}))
    raw = world.openai.embeddings.with_raw_response.create(model=model, input="Hi", encoding_format="float")
    assert (raw.parse().data[0].embedding, raw.headers["x-request-id"]) == ([0.5], "r1")
    assert (world.plain.last.path, world.plain.last.headers["authorization"]) == ("/v1/embeddings", f"Bearer {KEY}")
    assert world.plain.last.json == {"model": upstream_model, "input": "Hi", "encoding_format": "float"}
    line = world.gateway.audit_of(raw)
    assert (line["api"], line["model"], line["status"], line["tokens_saved"]) == ("passthrough", model, 200, 0)


def test_a_body_and_a_query_pass_byte_for_byte_and_so_does_a_stream(world):
    sent, events = b'{ "prompt":"\\ud83d",\n"model":"plain"}', [event({"text": "a"}), b": wait\n\n", b"data: torn"]
    world.plain.script(streaming(*events))
    assert world.http.post("/completions?a=%2F&b", content=sent).content == b"".join(events)
    assert (world.plain.last.path, world.plain.last.body) == ("/v1/completions?a=%2F&b", sent)


@pytest.mark.parametrize(("model", "upstream_model"), [("plain", b"plain"), ("alias", b"the-real-name")])
def test_a_form_is_routed_by_its_model_field_and_its_file_arrives_whole(world, model, upstream_model):
    world.plain.script(replying(data={"text": "Heard."}))
    assert world.openai.audio.transcriptions.create(model=model, file=("model", SOUND)).text == "Heard."
    assert form_of(world.plain.last) == {"model": upstream_model, "file": SOUND}


def test_a_forms_model_may_follow_its_file_but_not_come_twice(world):
    files = [("file", ("a.wav", SOUND)), ("model", (None, "alias", "text/plain"))]
    world.plain.script(replying(data={}))
    assert world.http.post("/audio/translations", files=files).is_success
    assert form_of(world.plain.last)["model"] == b"the-real-name"
    assert world.http.post("/audio/translations", files=[*files, files[1]]).json()["error"]["param"] == "model"


def test_a_binary_reply_comes_back_whole(world):
    world.plain.script(replying(body=SOUND, content_type="audio/mpeg"))
    speech = world.openai.audio.speech.create(model="plain", voice="alloy", input="Hi")
    assert (speech.content, speech.response.headers["content-type"]) == (SOUND, "audio/mpeg")


def test_an_error_comes_back_as_the_upstream_sent_it(world):
    world.plain.script(failing(429, "Slow down.", headers={"retry-after": "7"}))
    with pytest.raises(openai.RateLimitError, match="Slow down") as raised:
        world.openai.moderations.create(model="plain", input="Hi")
    assert raised.value.response.headers["retry-after"] == "7"


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"json": {"model": "nowhere"}}, 404, "no route"),
        ({"json": {"input": "Hi"}}, 404, "x-winnow-model"),
        ({"files": {"file": SOUND}}, 404, "x-winnow-model"),
        ({"json": {"model": 3}}, 400, "'model'"),
        ({"content": b'{"model": "plain"'}, 400, "request body"),
        ({"json": {}, "headers": {"x-winnow-model": "held"}}, 404, "its own keys"),
    ],
)
def test_a_call_that_cannot_be_routed_says_why_and_goes_nowhere(world, request_, status, words):
    response = world.http.post("/embeddings", **request_)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert not any(upstream.requests for upstream in world.ups)


def test_a_call_that_names_no_model_goes_where_its_header_says(world):
    world.plain.script(replying(data={"data": []}))
    assert world.openai.files.list(extra_headers={"x-winnow-model": "plain"}).data == []
    assert (world.plain.last.method, world.plain.last.path) == ("GET", "/v1/files")


def test_a_call_that_names_no_model_goes_to_the_only_upstream_there_is(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "defaults: {base_url: 'http://127.0.0.1:9/v1'}\nmodels: {a*: {}, b: {}}"
    )
    assert unnamed_target(load_config(path), SimpleNamespace(headers={}), "").base_url == "http://127.0.0.1:9/v1"


def test_naming_a_model_does_not_lend_its_held_key_to_other_methods(world):
    assert world.http.request("DELETE", "/files/file-1", json={"model": "held"}).status_code == 404
    assert world.gpt.requests == []


@pytest.mark.parametrize("path", ["/v1/../api/delete", "/v1/a/%2E%2E/%2e%2e/api/delete", "/v1/..%2Fapi", "/v1/..;/api"])
def test_a_path_cannot_leave_the_routes_base_url(world, path):
    connection = http.client.HTTPConnection(world.gateway.url.removeprefix("http://"), timeout=60)
    connection.request("POST", path, b'{"model": "plain"}')
    assert connection.getresponse().status == 400
    connection.close()
    assert world.plain.requests == []


def test_a_chat_stream_that_closes_cleanly_after_its_finish_reason_is_complete(world):
    world.plain.script(streaming(chunk({"content": "Hi"}), chunk({}, "stop")))
    raw = world.openai.chat.completions.with_raw_response.create(model="plain", messages=[user("Hi")], stream=True)
    assert [each.choices[0].finish_reason for each in raw.parse()] == [None, "stop"]
    assert world.gateway.audit_of(raw)["status"] == 200
