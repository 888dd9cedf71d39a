"""What is particular to Anthropic's Messages."""

import pytest

from gateway.apis import MESSAGES
from gateway.apis.base import Progress
from gateway.conversation import Edit
from gateway.errors import ContextOverflow, InvalidRequest, Unauthorised, UnknownModel, UpstreamError
from gateway.jsonio import loads
from harness.conversations import assistant, history, user
from harness.formats import encoded
from harness.standins.anthropic import event, text, tool_use
from tests.wire.forwarding import PRUNING, forward, rewritten, shape


def body(*messages, **fields):
    return {"model": "m", "max_tokens": 100, "messages": list(messages), **fields}


def result(call_id, content):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


CALLS = assistant([tool_use("a", "ls", {}), tool_use("b", "pwd", {})])
MIXED = body(
    user("Go."), CALLS, user([result("a", "x.py"), result("b", [text("/src")]), text("Stop.")]), assistant("OK.")
)


def test_each_tool_result_and_the_text_after_them_is_a_message():
    assert shape("messages", {**MIXED, "system": [text("One."), text("Two.")]}) == "sucttua"


@pytest.mark.parametrize(
    ("kept", "edits", "content"),
    [
        ([0, 1, 2, 3, 5], {}, [result("a", "x.py"), result("b", [text("/src")])]),
        ([4, 5], {}, [text("Stop.")]),
        (
            range(6),
            {3: Edit(content="/"), 4: Edit("Note. ")},
            [result("a", "x.py"), result("b", [text("/")]), text("Note. Stop.")],
        ),
    ],
)
def test_a_message_is_put_together_from_what_is_kept_of_it_with_results_first(kept, edits, content):
    assert rewritten("messages", MIXED, kept, edits)["messages"][-2] == user(content)


@pytest.mark.parametrize("policy", PRUNING)
def test_a_compaction_block_always_stays(pruner, policy):
    block = {"type": "compaction", "content": "All that came before.", "signature": "c2ln"}
    sent = body(user("Old."), assistant([block, text("On we go.")]), *history(40), user("And now?"))
    got = forward(pruner, "messages", sent, policy, 400).body["messages"]
    assert len(got) < 20
    assert any(message["content"][0] == block for message in got)


def test_the_result_of_a_paused_server_tool_stays_with_its_call():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tides"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"encrypted_content": "QUJD" * 9000}]}
    assert shape("messages", body(user("Look."), assistant([search]), assistant([found, text("Noon.")]))) == "uat"
    whole = MESSAGES.parse(encoded(body(user("Look."), assistant([search, found, text("Noon.")])))).messages[1]
    assert (whole.letter, whole.content, whole.unseen) == ("a", "Noon.", "web_search\ntides")


def test_a_text_document_is_searched_like_any_text():
    document = {"type": "document", "title": "Lease", "source": {"type": "text", "data": "Rent is due on the 3rd."}}
    [message] = MESSAGES.parse(encoded(body(user([document])))).messages
    assert (message.content, message.attachments) == ("Lease\nRent is due on the 3rd.", ())


@pytest.mark.parametrize("fields", [{"thread": {"type": "create"}}, {"compaction": {"type": "summarize"}}])
def test_a_history_that_the_provider_will_keep_or_summarise_goes_whole(pruner, fields):
    sent = body(*history(40), user("And now?"), **fields)
    assert forward(pruner, "messages", sent, "recent", 300).body == sent


def test_usage_counts_the_cache_as_part_of_the_prompt_and_gathers_a_streams_totals():
    usage = {"input_tokens": 7, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 93, "output_tokens": 1}
    progress, started = Progress(), []
    for each in (
        event("message_start", message={"usage": usage}),
        event("content_block_start", index=0, content_block=text("")),
        event("content_block_delta", index=0, delta={"type": "text_delta", "text": 'An "error" and a "message_stop".'}),
        event("message_delta", usage={"input_tokens": None, "output_tokens": 12}),
    ):
        assert not MESSAGES.follow(each, progress)
        started.append(progress.started)
    assert (started, progress.ended, progress.failed) == ([False, False, True, True], False, False)
    assert progress.usage == MESSAGES.usage(encoded({"usage": {**usage, "output_tokens": 12}}))
    assert (progress.usage.prompt, progress.usage.cached, progress.usage.written) == (1000, 900, 93)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (InvalidRequest("Bad."), "invalid_request_error", "Bad."),
        (ContextOverflow("By 5."), "invalid_request_error", "prompt is too long: By 5."),
        (Unauthorised("Who?"), "authentication_error", "Who?"),
        (UnknownModel("Which?"), "not_found_error", "Which?"),
        (UpstreamError("Down."), "api_error", "Down."),
    ],
)
def test_errors_have_anthropics_shape(error, kind, message):
    assert loads(MESSAGES.error(error)) == {"type": "error", "error": {"type": kind, "message": message}}
