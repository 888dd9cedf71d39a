"""Edits to kept messages, as each API writes them."""

import json
from itertools import product

import pytest

from gateway.conversation import Edit
from harness.conversations import SYSTEM, assistant, tool_round, user
from harness.formats import APIS, as_api, encoded, read_back
from harness.standins import anthropic, responses
from harness.standins.anthropic import text
from tests.wire.forwarding import rewritten
from tests.wire.generated import image, png

TASK, RESULT = 1, 3
EDITS = [Edit(*each) for each in product(["", "Before. "], ["", "After."], [None, "Stub."])][1:]
CHECKS = {"chat": bool, "messages": anthropic.check, "responses": responses.check}


def run(spell):
    return [SYSTEM, user(spell("Go.")), *tool_round("a", "ls", {}, spell("x.py"))]


def as_marked_part(words):
    return [{**text(words), "cache_control": {"type": "ephemeral"}}]


def edited(api, messages, index, edit):
    got = rewritten(api, as_api(api, messages), range(len(messages)), {index: edit})
    CHECKS[api](got)
    return got


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("index", [TASK, RESULT], ids=["user", "result"])
def test_an_edit_gives_the_same_prompt_for_a_string_and_for_a_marked_part(api, index):
    for edit in EDITS:
        plain = edited(api, run(str), index, edit)
        marked = edited(api, run(as_marked_part), index, edit)
        assert read_back(api, plain) == read_back(api, marked)
        assert json.dumps(marked).count("cache_control") == 2
        own = edit.content or run(str)[index]["content"]
        assert read_back(api, plain)[index].text.split() == f"{edit.before}{own} {edit.after}".split()


def test_a_result_that_is_a_string_stays_one():
    got = edited("chat", run(str), RESULT, Edit(after="After."))
    assert got["messages"][RESULT]["content"] == "x.py\n\nAfter."


@pytest.mark.parametrize("api", APIS)
def test_a_line_follows_an_image_and_a_stub_replaces_it(api):
    messages = run(lambda _: [image(png(64, 64))])
    with_line = read_back(api, edited(api, messages, RESULT, Edit(after="After.")))[RESULT]
    stubbed = read_back(api, edited(api, messages, RESULT, Edit(content="Stub.")))[RESULT]
    assert (with_line.texts, len(with_line.media)) == (["After."], 1)
    assert (stubbed.texts, stubbed.media) == (["Stub."], [])


def output_of(kind, output, edit):
    call = {"type": f"{kind}_call", "call_id": "a", "action": {}}
    answer = {"type": f"{kind}_call_output", "call_id": "a", "output": output}
    sent = {"model": "m", "input": [user("Go."), call, answer]}
    got = rewritten("responses", sent, range(3), {2: edit})
    responses.check(got)
    return APIS["responses"].parse(encoded(sent)).messages[2], got["input"][2]["output"]


@pytest.mark.parametrize("kind", ["function", "custom_tool", "local_shell", "apply_patch"])
def test_each_textual_output_of_responses_takes_a_stub_and_a_line(kind):
    message, output = output_of(kind, "x.py", Edit(after="After.", content="Stub."))
    assert message.editable
    assert output == "Stub.\n\nAfter."


def test_a_shells_output_takes_a_stub_and_keeps_each_commands_outcome():
    outcomes = [{"type": "exit", "exit_code": code} for code in (0, 2)]
    commands = [{"stdout": "x.py", "stderr": "Careful.", "outcome": outcome} for outcome in outcomes]
    message, output = output_of("shell", commands, Edit(content="Stub."))
    assert message.content == "x.py\nCareful.\nx.py\nCareful."
    assert output == [
        {"stdout": "Stub.", "stderr": "", "outcome": outcomes[0]},
        {"stdout": "…", "stderr": "", "outcome": outcomes[1]},
    ]


def test_a_screenshot_says_that_it_cannot_be_edited():
    screenshot = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{png(64, 64)}"}
    message, output = output_of("computer", screenshot, Edit(content="Stub."))
    assert not message.editable
    assert output == screenshot


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_result_that_loads_a_tool_lasts_and_cannot_be_edited(api):
    messages = [user("Go."), *tool_round("a", "search", {}, [{"type": "tool_reference", "tool_name": "rm"}])]
    message = APIS[api].parse(encoded(as_api(api, messages))).messages[2]
    assert (message.lasting, message.editable) == (True, False)


def test_stripping_thinking_leaves_a_system_message_its_reply():
    thought = assistant([{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}])
    messages = [user("A"), {"role": "system", "content": "Be brief."}, thought, user("B")]
    got = rewritten("messages", {"model": "m", "thinking": {"type": "disabled"}, "messages": messages}, range(4))
    anthropic.check(got)
    assert "signature" not in json.dumps(got)
