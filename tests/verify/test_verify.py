import json

import pytest

from harness.conversations import SYSTEM, agent_run, assistant, history, user
from harness.logs import Session, claude_code, codex
from harness.records import ask, complaint, run, run_json, saved, saved_lines
from harness.servers import running_gateway
from harness.standins.anthropic import claude_upstream
from harness.standins.responses import responses_upstream
from harness.upstreams import answering, failing

pytestmark = pytest.mark.usefixtures("routes")

LOCKERS = 30
SQUEEZED = ("--model", "m", "--policy", "recent", "--budget", "1500")


def code(locker):
    return 7000 + 13 * locker


@pytest.fixture
def chats(tmp_path):
    """In each the user gives a code, talks on, and then pastes a text and asks for the code. Only that is too long."""
    paste = " ".join(message["content"] for message in history(7))

    def conversation(n):
        opening = [SYSTEM, user(f"Locker {n} has the code {code(n)}."), assistant("Noted.")]
        return [*opening, *history(11), user(f"{paste} What opens locker {n}?")]

    return saved(tmp_path / "chats.json", list(map(conversation, range(LOCKERS))))


def verify(*args):
    return run_json("verify", *args, "--yes")


def judge_prompts(upstream):
    return [json.loads(each.messages[-1]["content"]) for each in upstream.requests if "reference" in each.text]


def test_recent_under_a_budget_is_flagged_and_a_second_run_pays_nothing(chats, upstream, tmp_path):
    found = verify(chats, *SQUEEZED, "--sample", 12)
    assert (found["verdict"], found["samples"], found["population"]["pruned"]) == ("worse", 12, LOCKERS)
    assert (found["pruned_agreement"]["value"], found["whole_agreement"]["value"]) == (0, 1)
    assert found["pruned_agreement"]["high"] < found["whole_agreement"]["low"]
    assert found["saving"]["tokens_out"] < found["saving"]["tokens_in"]
    assert found["saving"]["saved"] > 0
    assert found["calls"] == len(upstream.requests) == 12 * 4
    assert found["spent"] == pytest.approx(sum(each.tokens for each in upstream.requests) * 2 / 1e6, rel=0.1)
    worst = found["worst_cases"][0]
    assert worst["left_out"][0]["text"].endswith(worst["whole"][-5:])

    prompts = judge_prompts(upstream)
    assert {"no idea" in prompt["A"] for prompt in prompts} == {True, False}
    assert not any("prune" in each.text.lower() for each in upstream.requests)

    upstream.reset()
    text = run("verify", chats, *SQUEEZED, "--sample", 12, "--html", tmp_path / "report.html").stdout
    page = (tmp_path / "report.html").read_text()
    assert upstream.requests == []
    for shown in (text, page):
        assert "Pruned answers are worse" in shown
        assert worst["left_out"][0]["text"] in shown
    assert "&lt;b&gt;Sorry" in page
    assert "http:" not in page


def test_a_policy_that_drops_only_what_no_answer_needs_is_cleared(chats, tmp_path):
    (tmp_path / "careful.yaml").write_text("extends: recent\npin: {patterns: ['has the code']}")
    found = verify(chats, "--model", "m", "--policy", tmp_path / "careful.yaml", "--budget", 1500)
    assert (found["verdict"], found["samples"], found["worst_cases"]) == ("as good", LOCKERS, [])
    assert found["saving"]["tokens_out"] < found["saving"]["tokens_in"]


def test_off_prunes_nothing_and_costs_nothing(chats, upstream):
    assert run("verify", chats, "--model", "m", "--policy", "off").stdout.startswith("The policy off prunes nothing")
    assert upstream.requests == []


def test_nothing_is_sent_until_the_user_has_seen_the_estimate_and_agreed(chats, upstream):
    assert "nothing was sent" in complaint("verify", chats, *SQUEEZED)
    assert "--max-cost does not cover" in complaint("verify", chats, *SQUEEZED, "--yes", "--max-cost", 0.001)
    assert "needs a `price`" in complaint("verify", chats, *SQUEEZED, "--judge", "unpriced", "--max-cost", 1)
    assert upstream.requests == []
    shown = run("verify", chats, *SQUEEZED, "--sample", 3, stdin="y\n")
    assert "3 samples will take up to 12 calls, for about $" in shown.stderr
    assert shown.stdout.lstrip("y \n").startswith("Cannot tell: it takes at least 10 samples, and there are 3.")


def test_the_cost_limit_holds_though_the_provider_counts_more_than_was_estimated(chats, upstream):
    upstream.script(*[answering(usage={"completion_tokens": 4096})] * 100)
    found = verify(chats, *SQUEEZED, "--max-cost", 0.2)
    assert 0.1 < found["spent"] <= 0.2
    assert found["calls"] == len(upstream.requests)
    assert found["dropped"]["over the cost limit"] > 0


def test_a_busy_provider_is_tried_again_and_a_run_that_broke_off_resumes(chats, upstream):
    busy = failing(429, headers={"retry-after": "0"})
    model = upstream.default
    upstream.script(busy, busy, *[model] * 6, *[failing(401, "The key has expired.")] * 9)
    options = (chats, *SQUEEZED, "--sample", 3, "--concurrency", 1, "--yes")
    assert complaint("verify", *options) == "m answered 401: The key has expired."
    upstream.reset()
    found = run_json("verify", *options)
    assert (found["samples"], len(upstream.requests)) == (3, 3 * 4 - 6)


def test_a_judge_that_gives_no_verdict_clears_nothing(chats, routes):
    routes(mute={"provider": "demo"})
    found = verify(chats, *SQUEEZED, "--judge", "mute", "--sample", 3)
    assert (found["verdict"], found["dropped"]) == ("cannot tell", {"unjudged": 3})
    assert [case["reason"] for case in found["worst_cases"]] == ["The judge gave no verdict."] * 3


def test_the_model_may_ask_for_what_auto_left_out(tmp_path, upstream):
    filler = " ".join(message["content"] for message in history(6))
    # Nothing in the question leads a search to the code.
    reports = [
        [user(f"Write report {n}."), assistant(f"Report {n}: {filler} Sesame{n}: {code(n)}.")] for n in range(16)
    ]
    messages = [message for pair in reports for message in pair]
    found = verify(saved(tmp_path / "c.json", [*messages, user("What opens locker 2?")]), "--model", "m")
    assert (found["samples_that_asked"], found["pruned_agreement"]["value"]) == (1, 1)
    assert len(upstream.requests) == found["calls"] + 1


def test_a_sample_is_forwarded_as_a_gateway_that_served_its_whole_conversation_would(
    tmp_path, upstream, routes, new_home
):
    messages = [SYSTEM, *history(50)][:-1]
    with running_gateway(new_home(), routes()) as gateway:
        for length in range(2, len(messages) + 1, 2):
            ask(gateway, messages[:length], "gpt-cached", {"x-winnow-budget": "3000"})
    live = [each.messages for each in upstream.requests]
    upstream.reset()
    found = verify(saved(tmp_path / "c.json", messages), "--model", "gpt-cached", "--budget", 3000, "--sample", 8)
    pruned = [each.messages for each in upstream.requests if each.messages != messages[: len(each.messages)]]
    assert len(pruned) == found["samples"] == 8
    assert all(each in live for each in pruned)


def test_agents_sessions_are_sent_in_a_form_that_each_provider_takes(tmp_path, routes, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "dummy")
    work = [*agent_run(4, lines=60)[1:], assistant("Done.")]
    saved_lines(tmp_path / "a.jsonl", claude_code(Session(work, model="claude-x")))
    saved_lines(tmp_path / "b.jsonl", codex(Session(work, model="gpt-x")))
    options = ("--policy", "recent", "--budget", 2000, "--sample", 2, "--api-key-env", "OWN_KEY")
    with claude_upstream() as claude, responses_upstream() as gpt:
        routes(**{"claude-x": {"base_url": claude.url}, "gpt-x": {"base_url": gpt.url}})
        assert verify(tmp_path / "a.jsonl", "--model", "claude-x", *options)["pruned_agreement"]["value"] == 1
        assert verify(tmp_path / "b.jsonl", "--model", "gpt-x", *options)["pruned_agreement"]["value"] == 1
    assert (claude.last.path, claude.last.json["tools"][0]["name"]) == ("/v1/messages", "read_file")
    assert (gpt.last.path, gpt.last.json["store"]) == ("/v1/responses", False)


def test_a_hosted_model_without_a_key_is_refused_before_anything_is_read(routes, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    routes(hosted={"provider": "anthropic"})
    assert "Set ANTHROPIC_API_KEY" in complaint("verify", "absent.json", "--model", "hosted")
