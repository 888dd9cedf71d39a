"""The dashboard in Chromium, behind the admin key."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from gateway.conversation import Plan
from tests.audit.parts import PRICE, ask, facts, get, refused, write_log
from tests.conftest import need_program
from tests.conversations import FACT, chat
from tests.servers import running_gateway

ADMIN_KEY = "an-admin-key-that-is-long-enough"
MARKUP = "<img src=x onerror=document.title='run'></script>"
DAY = 86_400


@pytest.fixture(scope="module")
def browser():
    program = need_program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def server(new_home, upstream):
    route = {"base_url": upstream.url, "price": PRICE, "context_window": 200_000, "budget": 2000, "policy": "dycp"}
    config = {"models": {"*": route}, "audit": {"store_text": True}}
    with running_gateway(new_home(), config, env={"WINNOW_ADMIN_KEY": ADMIN_KEY}) as gateway:
        yield gateway


@pytest.fixture
def gateway(server):
    shutil.rmtree(server.home / "audit", ignore_errors=True)
    return server


@pytest.fixture
def visit(browser, gateway):
    """Opens the page. A script error, a breach of its policy or a call to any other address fails the test."""
    problems, pages = [], []

    def visit(width=1280, **options):
        credentials = {"username": "anyone", "password": ADMIN_KEY}
        page = browser.new_page(viewport={"width": width, "height": 800}, http_credentials=credentials, **options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda call: call.url.startswith(f"{gateway.url}/dashboard") or problems.append(call.url))
        page.goto(f"{gateway.url}/dashboard")
        return page

    yield visit
    for page in pages:
        page.close()
    assert problems == []


def figure(page, label):
    return page.locator("#figures > div", has_text=label).locator(".value")


def test_the_page_and_its_data_need_the_admin_key(gateway):
    paths = "/dashboard", "/dashboard/data", "/dashboard/requests/0"
    assert [get(gateway, path).status_code for path in paths] == [401, 401, 401]
    assert [get(gateway, path, auth=("", ADMIN_KEY)).status_code for path in paths] == [200, 200, 404]


def test_an_empty_page_says_how_to_start_and_fills_by_itself(gateway, visit):
    page = visit()
    expect(page.get_by_text(f'base_url="{gateway.url}/v1"')).to_be_visible()
    ask(gateway, chat(120))
    expect(figure(page, "Requests")).to_have_text("1")
    expect(page.locator("#empty")).to_be_hidden()


def test_figures_charts_and_tables_follow_the_log_and_the_period(gateway, visit):
    unpriced = facts(cost=None, cost_without=None, model="local", age=2 * DAY)
    shadowed = facts(2000, 200, measured=False, model="trial", shadow=True, age=3 * DAY)
    folder = write_log(gateway.home, facts(), refused(429), unpriced, shadowed, facts(age=60 * DAY))
    (folder / "torn.jsonl").write_text('{"v":1,"ti')
    page = visit()
    expect(page.locator("#figures .value")).to_have_text(["30%", "~$0.60", "90%", "4", "–", "100 ms"])
    expect(page.locator("#gaps")).to_contain_text("1 unreadable line")
    expect(page.locator("#savings rect.saved")).to_have_count(2)
    expect(page.locator("#latency circle.median")).to_have_count(3)
    expect(page.locator("#models tr", has_text="local")).to_contain_text("unknown")
    expect(page.locator("#models tr", has_text="trial")).to_contain_text("would be 90%")
    expect(page.locator("#recent tr")).to_have_count(4)
    page.get_by_label("Cost", exact=True).check()
    expect(page.locator("#savings rect.saved")).to_have_count(1)
    for period, requests in (("All", "5"), ("24 hours", "2")):
        page.get_by_label(period, exact=True).check()
        expect(figure(page, "Requests")).to_have_text(requests)


def test_the_keyboard_alone_opens_a_request_and_walks_its_map(gateway, visit):
    older = ask(gateway, chat(120)).headers["x-winnow-request-id"]
    ask(gateway, chat(60))
    page = visit()
    expect(page.locator("#map")).to_have_attribute("aria-valuemax", "121")
    # The period, the unit, the map, the models, and the two requests.
    for key in [*["Tab"] * 6, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#request-id")).to_have_text(older)
    expect(page.locator("#map")).to_be_focused()
    expect(page.locator("#map .relevance")).to_be_visible()
    expect(page.locator("#readout")).to_contain_text(re.compile(rf"Message 61 kept \(user, score \d.*{FACT}"))
    for key, words in (("Home", "0 kept"), ("ArrowRight", "1 dropped"), ("ArrowUp", "kept"), ("End", "241 kept")):
        page.keyboard.press(key)
        expect(page.locator("#map")).to_have_attribute("aria-valuetext", re.compile(words))
    page.reload()
    expect(page.locator("#request-id")).to_have_text(older)


def test_clients_text_stays_text(gateway, visit):
    write_log(gateway.home, facts(model=MARKUP, policy=MARKUP, plan=Plan((2,), 400, MARKUP)))
    page = visit()
    for place in ("#models", "#recent", "#request-facts", "#map-legend"):
        expect(page.locator(place)).to_contain_text("1 kept" if place == "#map-legend" else MARKUP)
    assert (page.title(), page.locator("img").count()) == ("Winnow", 0)


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(246, 245, 241)"), ("dark", "rgb(16, 20, 19)")])
def test_the_page_fits_a_phone_in_light_and_dark(gateway, visit, scheme, background):
    ask(gateway, chat(120), "a-model-with-a-very-long-name" * 6)
    page = visit(340, color_scheme=scheme)
    expect(page.locator("#readout")).to_contain_text("Message")
    expect(page.locator("body")).to_have_css("background-color", background)
    assert page.evaluate("document.documentElement.scrollWidth") == 340
