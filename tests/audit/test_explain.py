"""What `explain` says of `auto`'s requests, against what the upstream received."""

import re

import pytest

from harness.conversations import agent_run, assistant, user
from harness.records import PRICE, ask, run, run_json
from harness.servers import running_gateway
from harness.upstreams import answering, text_of


@pytest.fixture(scope="module")
def gateway(new_home, upstream):
    route = {"base_url": upstream.url, "price": {**PRICE, "output": 8.0}, "context_window": 400_000}
    with running_gateway(new_home(), {"models": {"m": route}, "audit": {"store_text": "Full"}}) as gateway:
        yield gateway


def lessons(topic, turns=60):
    """No two messages are alike, and the replies are long."""
    messages = []
    for turn in range(turns):
        messages.append(user(f"Please explain part {turn} of the {topic} manual."))
        messages.append(assistant(" ".join(f"Step {step} of part {turn} needs care." for step in range(60))))
    return [*messages, user("Thank you. Where should a beginner start?")]


def explained(gateway, response):
    return run_json("explain", gateway.audit_of(response)["request_id"], gateway.home)


@pytest.mark.parametrize(
    ("messages", "budget", "fates"),
    [
        (lessons("loom"), "300k", {"kept", "quoted", "labelled"}),
        (lessons("kiln", 200), "2500", {"kept", "dropped"}),
        (agent_run(60, lines=120), "300k", {"kept", "stubbed"}),
        (agent_run(200, seed=1, lines=60), "4k", {"kept", "dropped"}),
    ],
    ids=["a chat", "a chat under a budget", "an agent", "an agent under a budget"],
)
def test_each_fate_and_each_stored_note_is_what_the_upstream_received(gateway, upstream, messages, budget, fates):
    found = explained(gateway, ask(gateway, messages, headers={"x-winnow-budget": budget}))
    prompt = upstream.last.text
    marks = re.findall(r"(?m)^#(\d+)(?:–#(\d+))? left out", prompt)
    left_out = {index for first, last in marks for index in range(int(first), int(last or first) + 1)}
    recalled = {int(number) for number in re.findall(r"(?m)^#(\d+) (?:user|assistant)", prompt)}
    assert {each["index"] for each in found["messages"] if each["fate"] == "dropped"} == left_out - recalled
    assert {each["fate"] for each in found["messages"]} >= fates
    for each, message in zip(found["messages"], messages, strict=True):
        text = text_of(message).strip()
        if each["whole"]:
            assert text in prompt
        elif each["fate"] == "stubbed":
            assert text not in prompt
            assert {**message, "content": each["forwarded"]} in upstream.last.messages
        elif each["fate"] == "labelled":
            assert f"#{each['index']} " in prompt
    assert found["notes"]
    assert all(note["text"] in prompt for note in found["notes"])


def test_what_the_model_asked_for_is_named_and_counted(gateway, upstream):
    first = explained(gateway, ask(gateway, lessons("lathe")))
    assert first["asking"] == "The model was invited to ask for anything abridged. No further call was made."
    index = next(each["index"] for each in first["messages"] if each["fate"] == "labelled")
    upstream.script(answering(f"<recall>{index}</recall>"))
    second = explained(gateway, ask(gateway, lessons("lathe")))
    assert [second["messages"][index][key] for key in ("whole", "reason")] == [True, "the model asked for it"]
    shown = run("explain", second["request_id"], gateway.home).stdout
    assert f"The model asked once, for #{index}." in shown
    assert "for discarded output" in shown
    [group] = [
        group
        for group in run_json("report", gateway.home, "--by", "session")["groups"]
        if group["session"] == second["session"]
    ]
    assert (group["requests"], group["ask_share"]) == (2, 0.5)


def test_a_model_that_could_not_ask_is_not_said_to_have_been_invited(gateway):
    response = ask(gateway, lessons("forge"), response_format={"type": "json_object"})
    assert explained(gateway, response)["asking"] == "The model could not ask for what was abridged."
