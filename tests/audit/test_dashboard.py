"""The dashboard in Chromium, behind the admin key."""

import os
import re
import shutil
import subprocess
import sys
from datetime import datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from gateway.conversation import Call, Conversation, Message, Plan
from harness.conversations import FACT, chat, user
from harness.records import PRICE, ask, facts, get, refused, run_json, write_log
from harness.servers import free_port, running_gateway
from harness.standins.anthropic import claude_upstream, tokens_of
from harness.upstreams import answering, failing
from tests.conftest import need_program

ADMIN_KEY = "an-admin-key-that-is-long-enough"
MARKUP = "<img src=x onerror=document.title='run'></script>"
LONG_NAME = "a-model-with-a-very-long-name" * 6
DAY = 86_400


@pytest.fixture(scope="module")
def browser():
    program = need_program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def anthropic():
    with claude_upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def server(new_home, upstream, anthropic):
    route = {"base_url": upstream.url, "price": PRICE, "context_window": 200_000, "budget": 2000, "policy": "dycp"}
    models = {
        "demo": {"provider": "demo"},
        "claude": {"base_url": anthropic.url, "price": PRICE, "context_window": 200_000, "policy": "off"},
        "down": {**route, "base_url": f"http://127.0.0.1:{free_port()}/v1"},
        "trial": {**route, "shadow": True},
        "summarised": {**route, "policy": "acm"},
        "*": route,
    }
    config = {"models": models, "audit": {"store_text": "full"}}
    with running_gateway(new_home(), config, env={"WINNOW_ADMIN_KEY": ADMIN_KEY}) as gateway:
        yield gateway


@pytest.fixture
def gateway(server):
    shutil.rmtree(server.home / "audit", ignore_errors=True)
    return server


@pytest.fixture
def visit(browser, gateway):
    """Opens the page. A script error, a breach of its policy or a call to any other address fails the test."""
    problems = []
    pages = []

    def check_console(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    def visit(view="", width=1280, url=gateway.url, **options):
        def check_address(call):
            if not re.match(rf"http://(.*@)?127.0.0.1:{httpx.URL(url).port}/dashboard", call.url):
                problems.append(call.url)

        credentials = None if "@" in url else {"username": "anyone", "password": ADMIN_KEY}
        size = {"width": width, "height": 800}
        page = browser.new_page(viewport=size, http_credentials=credentials, locale="en-US", **options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("pageerror", problems.append)
        page.on("console", check_console)
        page.on("request", check_address)
        page.goto(f"{url}/dashboard{view}")
        return page

    yield visit
    for page in pages:
        page.close()
    assert problems == []


def card(page, label):
    return page.locator(".figures > div", has=page.get_by_role("term").filter(has_text=label))


def figure(page, label):
    return card(page, label).locator(".value")


def listed(page):
    return page.locator("#requests tbody code")


def sent(gateway, messages, model="m"):
    """The id of a request whose record has been written."""
    return gateway.audit_of(ask(gateway, messages, model))["request_id"]


def search(page, words):
    page.get_by_label("Search requests").fill(words)
    page.keyboard.press("Enter")


def test_the_page_and_its_data_need_the_admin_key(gateway):
    paths = "/dashboard", "/dashboard/data", "/dashboard/requests", "/dashboard/requests/0"
    assert [get(gateway, path).status_code for path in paths] == [401, 401, 401, 401]
    assert [get(gateway, path, auth=("", ADMIN_KEY)).status_code for path in paths] == [200, 200, 200, 404]


def test_an_empty_page_has_a_snippet_that_runs_without_a_key_and_then_fills_by_itself(gateway, visit):
    page = visit()
    expect(page.get_by_text(f'base_url="{gateway.url}/v1"')).to_be_visible()
    snippet = page.locator("#snippet").inner_text()
    subprocess.run([sys.executable, "-c", snippet], env={"PATH": os.environ["PATH"]}, check=True)
    expect(figure(page, "Requests")).to_have_text("1")
    expect(page.locator("#empty")).to_be_hidden()


def test_figures_charts_and_tables_follow_the_log_and_the_period(gateway, visit):
    unpriced = facts(cost=None, cost_without=None, model="local", age=2 * DAY)
    folder = write_log(gateway.home, facts(), refused(429), unpriced, facts(age=60 * DAY))
    (folder / "torn.jsonl").write_text('{"v":1,"ti')
    page = visit()
    expect(page.locator("#figures .value")).to_have_text(["~$0.60", "60%", "3", "–", "100 ms"])
    expect(page.locator("#gaps")).to_contain_text("1 unreadable line")
    expect(page.locator("#savings rect.saved")).to_have_count(1)
    expect(page.locator("#latency circle.median")).to_have_count(2)
    expect(page.locator("#groups tr", has_text="local")).to_contain_text("unknown")
    expect(listed(page)).to_have_count(3)
    page.get_by_label("Tokens", exact=True).check()
    expect(page.locator("#savings rect.saved")).to_have_count(2)
    for period, requests in (("All", "4"), ("24 hours", "2")):
        page.get_by_label(period, exact=True).check()
        expect(figure(page, "Requests")).to_have_text(requests)


def test_cache_hits_and_money_are_the_providers_counts_and_agree_with_the_report(gateway, anthropic, upstream, visit):
    headers = {"x-api-key": "a-key", "anthropic-version": "2023-06-01"}
    body = {"model": "claude", "max_tokens": 9, "messages": chat(40)[1:], "cache_control": {"type": "ephemeral"}}
    for _ in range(4):
        gateway.audit_of(httpx.post(f"{gateway.url}/v1/messages", json=body, headers=headers, trust_env=False))
    assert [usage["cache_read_input_tokens"] > 0 for usage in anthropic.claude.usages] == [False, True, True, True]
    read = sum(usage["cache_read_input_tokens"] for usage in anthropic.claude.usages)
    prompts = 4 * tokens_of(body)
    upstream.script(answering(usage={"prompt_tokens_details": {"cached_tokens": 100}}))
    sent(gateway, chat(120))
    page = visit()
    expect(figure(page, "Cache hits")).to_have_text(f"{(read + 100) / (prompts + upstream.last.tokens):.0%}")
    expect(figure(page, "Money saved")).to_have_text(f"~${run_json('report', gateway.home)['cost_saved']:#.2g}")


def test_savings_are_grouped_and_filtered_by_each_name_and_the_view_is_in_the_address(gateway, visit):
    others = facts(cost=0.9, policy="acm", client="ci", session="s2"), facts(client="ci", session="s3", model="n")
    write_log(gateway.home, facts(session="s1"), facts(session="s1"), *others)
    page = visit()
    names = page.locator("#groups tbody .name")
    for by, expected in (("Policy", ["dycp", "acm"]), ("Session", ["s1", "s2", "s3"]), ("Client", ["app", "ci"])):
        page.get_by_label(by, exact=True).check()
        expect(names).to_have_text(expected)
    page.locator("#groups").get_by_text("ci").click()
    page.get_by_label("Policy", exact=True).check()
    expect(page).to_have_url(f"{gateway.url}/dashboard?by=policy&client=ci")
    page.reload()
    expect(page.locator("#groups [data-label=Saved]")).to_have_text(["~$0.10 (10%)", "~$0.60 (60%)"])
    expect(figure(page, "Money saved")).to_have_text("~$0.70")
    expect(listed(page)).to_have_count(2)
    page.locator("#filters a").click()
    expect(figure(page, "Requests")).to_have_text("4")
    page.go_back()
    expect(figure(page, "Requests")).to_have_text("2")


def test_a_search_finds_old_requests_and_pages_stay_put_under_new_ones(gateway, visit):
    old = facts(age=60 * DAY, client="Ada's app", session="morning")
    recent = [facts(age=number + 1) for number in range(60)]
    write_log(gateway.home, old, *recent)
    page = visit()
    page.get_by_text("Older →").click()
    expect(listed(page)).to_have_text([each.request_id for each in recent[25:50]])
    sent(gateway, [user("Hi")])
    page.get_by_text("Older →").click()
    expect(listed(page)).to_have_text([each.request_id for each in recent[50:]])
    for words in (old.request_id[:10].upper(), "ada's", "MORN"):
        search(page, words)
        expect(page.locator("#list-title")).to_contain_text(words)
        expect(listed(page)).to_have_text([old.request_id])
    search(page, "%")
    expect(page.locator("#pages")).to_have_text("None found")
    search(page, f" {old.request_id} ")
    expect(page.locator("#request-facts")).to_contain_text("Ada's app")
    expect(page.locator("#request-facts")).to_contain_text(f"{datetime.now() - timedelta(60):%b %-d, %Y}")
    expect(page.locator("#no-text")).to_contain_text(f"winnow explain {old.request_id} --request FILE")
    search(page, "0" * 24)
    expect(page.locator("#request-notices")).to_contain_text("no such request")


def test_a_request_lists_its_messages_with_their_fates_and_whole_texts_and_notes(gateway, upstream, visit):
    messages = chat(120)
    messages[3] = user("The kiln is cold. " * 200 + "So ends the story.")
    page = visit(f"?hours=1#{sent(gateway, messages, 'summarised')}")
    page.get_by_label("Search messages").fill("so ENDS")
    expect(page.locator("#messages li")).to_have_count(1)
    expect(page.locator("#messages li")).to_contain_text(re.compile("Message 3 (dropped|summarised).*nothing"))
    expect(page.locator("#messages pre")).to_have_text(messages[3]["content"])
    page.get_by_label("Search messages").fill("")
    page.get_by_label("Fate").select_option("kept")
    expect(page.locator("#messages li")).to_have_count(len(upstream.last.messages))
    page.get_by_label("Fate").select_option("Those not sent whole")
    page.get_by_text("Show more").click()
    expect(page.locator("#messages li")).to_have_count(len(messages) - len(upstream.last.messages))
    page.get_by_text("Note before message").click()
    note = page.locator("#note-list pre").inner_text()
    assert len(note) > 500
    assert note in upstream.last.text


def test_each_count_of_failures_leads_to_its_requests_and_says_whose_it_was(gateway, upstream, visit):
    upstream.script(failing(429), failing(429))
    limited = [sent(gateway, [user("Hi")]) for _ in range(2)]
    unreachable = sent(gateway, [user("Hi")], "down")
    invalid = sent(gateway, "no list")
    page = visit()
    expect(page.locator("#outage")).to_contain_text("Every request in this period failed. The provider's rate limit")
    expect(card(page, "Money saved")).to_contain_text("Nothing was billed")
    expect(page.locator("#failure-list b")).to_have_text(["Provider, 429", "Client, 400", "Provider, 502"])
    write_log(gateway.home, *(facts() for _ in range(30)), facts(fallback="deadline"))
    page.get_by_role("button", name="Refresh").click()
    expect(page.locator("#outage")).to_be_hidden()
    page.get_by_text("4 errors").click()
    expect(listed(page)).to_have_text([invalid, unreachable, *limited[::-1]])
    page.locator("#failure-list").get_by_text("2 requests").click()
    expect(listed(page)).to_have_text(limited[::-1])
    page.get_by_text("1 fallback").click()
    expect(page.locator("#requests td.outcome")).to_have_text(["OK, fallback: deadline"])
    search(page, unreachable)
    expect(page.locator("#request-notices")).to_contain_text("Provider: The provider could not be reached")
    expect(page.locator("#request-notices")).to_contain_text("No model read this request")


def test_an_outage_shows_even_after_a_month_of_success(gateway, visit):
    write_log(
        gateway.home, *(facts(age=DAY) for _ in range(30)), refused(429, age=9), *(refused(401) for _ in range(5))
    )
    expect(visit().locator("#outage")).to_contain_text("The last 6 requests failed. The provider refused the API key.")


def test_each_sign_of_harm_leads_to_its_requests(gateway, visit):
    asking = facts(asks=2, asked="0-1,search", discarded_cost=0.1, session="good")
    reading = facts(rereads=3, session="good", cost=1.1)
    losing = [facts(cost=1.5, session="bad", age=1), facts(cost=0.9, session="bad", age=2)]
    write_log(gateway.home, asking, reading, *losing)
    page = visit()
    expect(page.locator("#harm .value")).to_have_text(["25%", "3", "1"])
    expect(card(page, "lost money")).to_contain_text("1 conversation of 2, by ~$0.40 in all")
    for label, records in (("lost money", losing), ("read again", [reading]), ("asked for more", [asking])):
        card(page, label).get_by_role("link").click()
        expect(listed(page)).to_have_text([each.request_id for each in records])
    expect(page.locator("#groups tbody .name")).to_have_text(["bad", "good"])
    listed(page).click()
    expect(page.locator("#request-notices")).to_contain_text("The model asked 2 times, for #0-1, a search.")


def test_a_shadow_trial_that_would_lose_money_shows_as_a_loss_and_never_mixes_with_live(gateway, visit):
    write_log(gateway.home, facts(cost=1.36, measured=False, shadow=True, session="s"))
    page = visit()
    expect(page.locator("#mode-notice")).to_contain_text("Pruning would raise the bill by 36%")
    expect(figure(page, "Money it would lose")).to_have_text("~$0.36")
    expect(figure(page, "would lose money")).to_have_text("1")
    expect(page.locator("#savings rect")).to_have_class(["solid sent", "solid lost"])
    write_log(gateway.home, facts())
    page.reload()
    expect(card(page, "Money saved")).to_contain_text("60% of the ~$1.00 without Winnow")
    expect(page.locator("#mode-notice")).to_contain_text("Pruning would raise the bill by 36%")
    page.get_by_text("See the trial").click()
    expect(page.locator("#groups [data-label='Would save']")).to_have_text("~$0.36 lost (36%)")
    search(page, sent(gateway, chat(120), "trial"))
    expect(page.locator("#map-legend li")).to_have_text([re.compile("would be kept"), re.compile("would be dropped")])
    expect(page.locator("#readout")).to_contain_text("The model would get")


def test_charts_span_the_period_with_dates_so_old_traffic_looks_old(gateway, visit):
    write_log(gateway.home, facts(age=3 * DAY))
    page = visit("?hours=168")
    expect(page.locator("#savings .time").first).to_contain_text(re.compile(r"[A-Z][a-z]{2} \d"))
    chart = page.locator("#savings").bounding_box()
    bar = page.locator("#savings rect.saved").bounding_box()
    assert 0.5 < (bar["x"] - chart["x"]) / chart["width"] < 0.7
    expect(page.locator("#as-of")).to_contain_text(f"newest request {datetime.now() - timedelta(3):%b %-d}")
    page.get_by_label("1 hour").check()
    page.get_by_text("Look at the whole log").click()
    expect(figure(page, "Requests")).to_have_text("1")


def test_a_slow_refresh_is_announced_and_the_next_comes_soon_and_a_failed_one_is_told(gateway, visit):
    write_log(gateway.home, facts())
    page = visit()
    expect(page.locator("#as-of")).to_contain_text("Figures from")
    page.clock.install()
    held = []
    page.route("**/dashboard/data*", lambda route: held.append(route))
    with page.expect_request("**/dashboard/data*"):
        page.locator("#refresh").click()
    expect(page.locator("#refresh")).to_have_text("Refreshing…")
    page.clock.run_for(60_000)
    held[-1].abort()
    expect(page.locator("#load-failure")).to_contain_text(re.compile("could not be loaded.* Those below are from"))
    page.unroute("**/dashboard/data*")
    write_log(gateway.home, facts())
    page.clock.run_for(20_000)
    expect(figure(page, "Requests")).to_have_text("2")
    expect(page.locator("#load-failure")).to_be_hidden()


def test_old_files_come_with_a_warning_when_the_audit_goes_only_to_standard_output(home, visit):
    write_log(home, facts())
    with running_gateway(home, {"models": {"demo": {"provider": "demo"}}, "audit": {"output": "stdout"}}) as gateway:
        page = visit(url=gateway.url)
        expect(figure(page, "Requests")).to_have_text("1")
        expect(page.locator("#elsewhere")).to_be_visible()


def test_rows_and_controls_work_with_the_key_in_the_address(gateway, visit):
    write_log(gateway.home, request := facts())
    page = visit(url=gateway.url.replace("//", f"//anyone:{ADMIN_KEY}@"))
    page.get_by_label("Client", exact=True).check()
    expect(page.locator("#groups tbody .name")).to_have_text(["app"])
    listed(page).click()
    expect(page.locator("#request-id")).to_have_text(request.request_id)
    expect(page.locator("#messages li")).to_have_count(3)


def test_the_keyboard_alone_opens_a_request_and_walks_its_map(gateway, visit):
    older = sent(gateway, chat(120))
    sent(gateway, chat(60))
    page = visit()
    expect(listed(page)).to_have_count(2)
    page.locator("#requests a").first.focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#request-id")).to_have_text(older)
    expect(page.locator("#map .relevance")).to_be_visible()
    # The client, the session, the model and the policy come first.
    for _ in range(5):
        page.keyboard.press("Tab")
    expect(page.locator("#map")).to_be_focused()
    expect(page.locator("#readout")).to_contain_text(re.compile(rf"Message 61 kept \(user, score \d.*{FACT}"))
    for key, words in (("Home", "0 kept"), ("ArrowRight", "1 dropped"), ("ArrowUp", "kept"), ("End", "241 kept")):
        page.keyboard.press(key)
        expect(page.locator("#map")).to_have_attribute("aria-valuetext", re.compile(words))
    page.reload()
    expect(page.locator("#request-id")).to_have_text(older)


def test_clients_text_stays_text(gateway, visit):
    names = dict.fromkeys(("model", "policy", "client", "session"), MARKUP)
    write_log(gateway.home, facts(plan=Plan((2,), 400, MARKUP), **names))
    page = visit()
    page.locator("#groups a").first.click()
    for place in ("#filters", "#groups", "#requests"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    listed(page).click()
    expect(page.locator("#request-facts")).to_contain_text(MARKUP)
    search(page, sent(gateway, [user(MARKUP)]))
    expect(page.locator("#messages")).to_contain_text(MARKUP)
    assert (page.title(), page.locator("img").count()) == ("Winnow", 0)


@pytest.mark.parametrize(
    ("width", "scheme", "background"),
    [(340, "light", "rgb(246, 245, 241)"), (340, "dark", "rgb(16, 20, 19)"), (1100, "light", "rgb(246, 245, 241)")],
)
def test_long_names_push_nothing_out_and_a_finger_can_use_the_map(gateway, visit, width, scheme, background):
    write_log(gateway.home, refused(429, model=LONG_NAME, client=LONG_NAME, age=5))
    sent(gateway, chat(120), LONG_NAME)
    page = visit(f"?model={LONG_NAME}", width, color_scheme=scheme, has_touch=True)
    errors = page.locator("#groups [data-label=Errors]")
    errors.scroll_into_view_if_needed()
    expect(errors).to_be_in_viewport(ratio=1)
    expect(page.locator("body")).to_have_css("background-color", background)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    listed(page).first.tap()
    page.locator("#map").tap(position={"x": 0.5, "y": 30})
    page.get_by_label("Later message").tap()
    expect(page.locator("#readout")).to_contain_text("Message 1 dropped")
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_stub_is_shown_as_forwarded_beside_the_opening_of_its_result(gateway, visit):
    result = Message.of("tool", "\n".join(f"line {number}" for number in range(400)))
    messages = [Message.of("user", "Read it."), Message.of("assistant", "", calls=[Call("read", "{}")]), result]
    plan = Plan((0, 1, 2), 60, "cut: it pays", stubs={2: 40})
    request = facts(conversation=Conversation(messages, [10, 10, 1200]), plan=plan, store_text=True)
    write_log(gateway.home, request)
    page = visit(f"#{request.request_id}")
    page.get_by_label("Search messages").fill("#2")
    expect(page.locator("#messages li")).to_contain_text(re.compile("2 stubbed.*The model got a stub.*only this", re.S))
    expect(page.locator("#messages pre")).to_have_text([result.text[:500], re.compile(r"\[#2 .*line 399", re.S)])
