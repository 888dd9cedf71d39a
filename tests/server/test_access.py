"""Who may use the gateway, and where keys and text may go."""

import json

import anthropic
import openai
import pytest
import yaml

from gateway.config.settings import load_config
from gateway.errors import ConfigError, Forbidden
from gateway.proxy.admission import Access
from harness.calls import CLIENT, HELLO, ask, code, post, saved
from harness.conversations import FACT, assistant, chat, user
from harness.servers import eventually, running_gateway
from harness.upstreams import chat_upstream, failing

ALICE, BOB, ADMIN, HELD, OWN = (f"{name}-0123456789abcdef=" for name in ("a1", "b2", "ad", "he", "ow"))
ADMIN_PAGES = ["/dashboard", "/dashboard/anything", "/metrics", "/%64ashboard", "//dashboard"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def upstream():
    with chat_upstream() as upstream:
        yield upstream


def routes(url="http://127.0.0.1:1/v1"):
    price = {"input": 1, "cache_read": 0.5}
    return {"defaults": {"base_url": url, "price": price}, "models": {"model": {"api_key_env": "HELD"}, "own": {}}}


@pytest.fixture(scope="module")
def keyed(new_home, upstream):
    env = {"HELD": HELD, "WINNOW_KEYS": f" alice={ALICE},\r\nbob = {BOB},", "WINNOW_ADMIN_KEY": ADMIN}
    with running_gateway(new_home(), routes(upstream.url), env=env) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def local(new_home, upstream):
    with running_gateway(new_home(), routes(upstream.url), env={"HELD": HELD}) as gateway:
        yield gateway


@pytest.fixture
def configured(tmp_path):
    def load(config):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return load_config(tmp_path / "config.yaml")

    return load


@pytest.mark.parametrize("headers", [bearer(BOB), {"x-api-key": BOB}, {"api-key": BOB}, {"x-winnow-key": BOB}])
def test_a_gateway_key_is_named_in_the_audit_and_never_forwarded(keyed, upstream, headers):
    assert keyed.audit_of(ask(keyed, headers=headers))["client"] == "bob"
    assert upstream.last.headers["authorization"] == f"Bearer {HELD}" and BOB not in str(upstream.last.headers)


def test_a_route_without_a_held_key_gets_the_callers_own_and_never_the_gateways(keyed, upstream):
    assert ask(keyed, model="own", headers={"x-winnow-key": ALICE, **bearer(OWN)}).is_success
    assert upstream.last.headers["authorization"] == f"Bearer {OWN}" and ALICE not in str(upstream.last.headers)
    assert ask(keyed, model="own", headers={"x-api-key": ADMIN, **bearer(ALICE)}).is_success
    assert not {"authorization", "x-api-key"} & {name.lower() for name in upstream.last.headers}


def test_repeated_headers_are_joined_but_a_repeated_key_cannot_slip_through(keyed, upstream):
    headers = [("x-winnow-key", BOB), ("x-api-key", ALICE), ("x-api-key", OWN), ("x-beta", "a"), ("x-beta", "b")]
    assert ask(keyed, model="own", headers=headers).is_success
    assert upstream.last.headers["x-beta"] == "a,b" and ALICE not in str(upstream.last.headers)


@pytest.mark.parametrize("key", ["", ALICE[:-1], ALICE + "a", ADMIN, HELD])
@pytest.mark.parametrize("call", ["POST chat/completions", "POST embeddings", "GET models", "GET responses/resp_1"])
def test_without_a_gateway_key_no_call_reaches_an_upstream(keyed, upstream, key, call):
    (method, path), before = call.split(), len(upstream.requests)
    body = {"model": "model", "messages": HELLO}
    response = CLIENT.request(method, f"{keyed.url}/v1/{path}", json=body, headers={"x-api-key": key})
    assert code(response) == (401, "invalid_api_key") and len(upstream.requests) == before
    assert keyed.audit_of(response)["status"] == 401


def test_each_sdk_understands_the_refusal(keyed):
    with pytest.raises(openai.AuthenticationError, match="one of its own keys"):
        openai.OpenAI(base_url=f"{keyed.url}/v1", api_key=OWN).chat.completions.create(model="model", messages=HELLO)
    with pytest.raises(anthropic.AuthenticationError) as raised:
        anthropic.Anthropic(base_url=keyed.url, api_key=OWN).messages.create(
            model="model", messages=HELLO, max_tokens=1
        )
    assert raised.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("page", ADMIN_PAGES)
def test_with_an_admin_key_set_every_page_asks_for_it(keyed, page):
    for headers in ({}, bearer(ALICE), {"authorization": "Basic !"}):
        response = CLIENT.get(keyed.url + page, headers=headers)
        assert response.status_code == 401 and response.headers["www-authenticate"].startswith("Basic")


def test_the_admin_key_is_a_bearer_token_or_a_password_and_health_needs_none(keyed):
    assert CLIENT.get(f"{keyed.url}/metrics", headers=bearer(ADMIN)).is_success
    assert CLIENT.get(f"{keyed.url}/dashboard", auth=("anyone", ADMIN)).is_success
    assert CLIENT.get(f"{keyed.url}/health", headers={"host": "winnow.example"}).is_success


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
        {"host": "page.example:8080"},
        {"host": "localhost.page.example"},
        {"host": "127.0.0.1.page.example"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
    ],
)
def test_a_web_page_cannot_spend_the_gateways_keys(local, upstream, headers):
    before = len(upstream.requests)
    assert code(ask(local, headers=headers)) == (403, "forbidden")
    assert code(CLIENT.get(f"{local.url}/v1/models", headers=headers)) == (403, "forbidden")
    assert len(upstream.requests) == before


@pytest.mark.parametrize("mark", ["forwarded", "x-forwarded-for", "x-forwarded-proto", "x-real-ip", "via"])
def test_without_gateway_keys_a_held_key_is_not_spent_for_a_reverse_proxy(local, keyed, upstream, mark):
    before = len(upstream.requests)
    assert code(ask(local, headers={mark: "192.0.2.1"})) == (403, "forbidden")
    assert len(upstream.requests) == before
    assert ask(keyed, headers={mark: "192.0.2.1", **bearer(BOB)}).is_success


def test_without_gateway_keys_a_pages_preflight_is_refused(local):
    headers = {"origin": "https://page.example", "access-control-request-method": "POST"}
    response = CLIENT.options(f"{local.url}/v1/chat/completions", headers=headers)
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("headers", [{}, {"host": "localhost:1"}, {"host": "[::1]"}, {"origin": "app://editor"}])
def test_programs_on_the_machine_need_no_key(local, headers):
    assert ask(local, headers=headers).is_success


def test_a_page_with_a_gateway_key_is_a_client_like_any_other(keyed):
    assert ask(keyed, headers={"origin": "https://chat.example", "host": "chat.example", **bearer(BOB)}).is_success


@pytest.mark.parametrize("page", ADMIN_PAGES)
@pytest.mark.parametrize(
    "headers", [{"host": "page.example"}, {"x-forwarded-for": "::2"}, {"origin": "http://a.example"}]
)
def test_without_an_admin_key_the_pages_are_for_this_machine_alone(local, page, headers):
    assert CLIENT.get(local.url + page).status_code != 403
    assert code(CLIENT.get(local.url + page, headers=headers)) == (403, "forbidden")


def test_beyond_loopback_the_pages_are_closed_and_callers_may_bring_their_own_keys(configured):
    access = Access(configured({**routes(), "models": {"own": {}}}), "0.0.0.0")
    assert access.client({"host": "winnow.example", **bearer(OWN)}).startswith("key-")
    with pytest.raises(Forbidden, match="WINNOW_ADMIN_KEY"):
        access.check_admin({"host": "localhost"})


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
def test_held_keys_beyond_loopback_need_gateway_keys(configured, monkeypatch, address):
    with pytest.raises(ConfigError, match="WINNOW_KEYS"):
        Access(configured(routes()), address)
    monkeypatch.setenv("WINNOW_KEYS", f"alice={ALICE}")
    assert Access(configured(routes()), address).client(bearer(ALICE)) == "alice"


@pytest.mark.parametrize("keys", [ALICE, ALICE[:-1], "alice=a1-short", f"alice={ALICE},bob={ALICE}", f"={ALICE}"])
def test_a_mistake_in_the_keys_stops_the_start_without_showing_one(configured, monkeypatch, keys):
    monkeypatch.setenv("WINNOW_KEYS", keys)
    with pytest.raises(ConfigError, match="WINNOW_KEYS, entry") as raised:
        configured(routes())
    assert "a1-" not in str(raised.value)


def test_one_clients_plan_is_not_found_by_another(keyed):
    def expected_cost(key, messages):
        return keyed.audit_of(ask(keyed, messages, headers={"x-winnow-policy": "off", **bearer(key)}))["cost"]

    first = chat(60, seed=7)
    second = [*first, assistant("On Thursdays."), user("Thank you.")]
    unseen = expected_cost(ALICE, first)
    assert expected_cost(ALICE, second) < 0.6 * unseen < unseen < expected_cost(BOB, second)


def test_no_key_or_message_text_reaches_logs_metrics_or_errors(keyed, upstream):
    headers = {"x-winnow-key": ALICE, **bearer(OWN)}
    assert saved(ask(keyed, chat(200), "own", {**headers, "x-winnow-policy": "dycp"})) > 0
    upstream.script(failing(401, f"Wrong key {HELD}."))
    errors = [
        ask(keyed, [user(FACT)], headers=headers),
        ask(keyed, [user(FACT)], headers=bearer(OWN)),
        ask(keyed, [user(FACT)], "unknown", headers),
        ask(keyed, [{"role": FACT}], headers=headers),
        ask(keyed, FACT, headers=headers),
        ask(keyed, [user(FACT)], headers={**headers, "x-winnow-budget": "1"}),
        post(keyed, json.dumps({"messages": [user(FACT)]})[:-3], f"chat/completions?key={OWN}", headers),
    ]
    assert all(error.is_error for error in errors)
    eventually(lambda: keyed.output().count(" 400 ") >= 4)
    shown = [keyed.output(), json.dumps(keyed.audit()), CLIENT.get(f"{keyed.url}/metrics", auth=("", ADMIN)).text]
    everything = "\n".join([*shown, *(error.text for error in errors)])
    assert not [secret for secret in (ALICE, BOB, ADMIN, HELD, OWN, "Okonkwo") if secret in everything]
