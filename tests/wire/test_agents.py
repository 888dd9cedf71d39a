"""What coding agents and document chats put in a history, and no policy may break."""

import json
import random

import pytest

from gateway.errors import ContextOverflow, InvalidRequest
from gateway.models.model import Model, PromptCache
from harness.conversations import SYSTEM, agent_run, assistant, history, tool_round, user
from harness.formats import APIS, TOOL, as_api, encoded
from harness.standins import anthropic, responses
from harness.standins.anthropic import Claude, Refusal, text, tool_use
from tests.wire.checker import faults, uncuttable
from tests.wire.forwarding import PRUNING, forward
from tests.wire.generated import requests

each_policy = pytest.mark.parametrize("policy", PRUNING)

CLAUDE = Model(price=3, cache=PromptCache(0.1, 1.25, minimum=256, opt_in=True))
TICKET = {"name": "update_ticket", "description": "Changes a ticket. " * 100, "defer_loading": True}
SEARCH = {"name": "ToolSearch", "input_schema": {"type": "object"}}
REFERENCE = {"type": "tool_reference", "tool_name": "update_ticket"}


def parsed(api, body):
    return APIS[api].parse(encoded(body))


def system(words, **fields):
    return {"role": "system", "content": words, **fields}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def body(*messages, **fields):
    return {"model": "m", "max_tokens": 100, "messages": list(messages), **fields}


def rounds(api, count, seed=0):
    """Tool rounds of about 300 tokens each, with ids of their own."""
    written = as_api(api, agent_run(count, seed))["input" if api == "responses" else "messages"][1:]
    return json.loads(json.dumps(written).replace('"call_', f'"c{seed}_').replace(f'"c{seed}_id"', '"call_id"'))


def pruned(pruner, api, sent, policy, budget):
    """The forwarded body, which must be shorter and acceptable."""
    forwarded = forward(pruner, api, sent, policy, budget)
    assert forwarded.pruned.plan.tokens <= budget < forwarded.pruned.conversation.total
    (responses if api == "responses" else anthropic).check(forwarded.body)
    return forwarded.body


@each_policy
def test_mid_list_system_messages_stay_between_a_users_turn_and_a_reply(pruner, policy):
    cut = 0
    for seed in range(30):
        rng = random.Random(seed)
        messages = []
        for message in requests(seed, portable=True)[-1]:
            follows_user = messages and messages[-1]["role"] in ("user", "tool")
            if follows_user and message["role"] == "assistant" and rng.random() < 0.4:
                messages.append(system(f"Reminder {len(messages)}."))
            messages.append(message)
        sent = as_api("messages", messages)
        budget = rng.choice([2000, 4000])
        try:
            forwarded = forward(pruner, "messages", sent, policy, budget)
        except ContextOverflow:
            assert uncuttable("messages", sent) > budget, f"seed {seed}: refused though it fits"
            continue
        kept = forwarded.pruned.plan.kept
        assert faults("messages", sent, forwarded.body, kept, budget) == [], f"seed {seed}"
        cut += len(kept) < len(messages)
    assert cut > 5


def test_a_system_message_may_hold_only_an_output_config(pruner):
    effort = {"role": "system", "output_config": {"effort": "low"}}
    sent = body(user("Go."), effort, assistant("Gone."), *history(40), user("And now?"), effort)
    assert pruned(pruner, "messages", sent, "recent", 600)["messages"].count(effort) == 2
    with pytest.raises(InvalidRequest, match=r"messages\[1\]\.content"):
        parsed("messages", body(user("Go."), {"role": "system"}))


def loading_by_reference():
    load = [assistant([tool_use("s", "ToolSearch", {})]), user([result("s", [REFERENCE])])]
    return "messages", body(user("Go."), *load, *rounds("messages", 30), tools=[SEARCH, TICKET])


def loading_by_the_providers_search():
    found = {"type": "tool_search_tool_search_result", "tool_references": [REFERENCE]}
    search = [
        {"type": "server_tool_use", "id": "s", "name": "tool_search_tool_regex", "input": {}},
        {"type": "tool_search_tool_result", "tool_use_id": "s", "content": found},
    ]
    messages = [user("Look."), assistant([*search, text("Found.")]), user("Go."), *rounds("messages", 30)]
    return "messages", body(*messages, tools=[SEARCH, TICKET])


def loading_by_a_system_message():
    added = system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "update_ticket"}}])
    return "messages", body(user("Go."), added, *rounds("messages", 30), tools=[SEARCH, TICKET])


def loading_by_search_output():
    search = [
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {}},
        {"type": "tool_search_output", "call_id": "s", "tools": [{"type": "function", **TICKET}]},
    ]
    return "responses", {"model": "m", "input": [user("Go."), *search, *rounds("responses", 30)]}


LOADS = [loading_by_reference, loading_by_the_providers_search, loading_by_a_system_message, loading_by_search_output]


@each_policy
@pytest.mark.parametrize("loading", LOADS)
def test_a_loaded_tool_stays_loaded_and_is_counted(pruner, policy, loading):
    api, sent = loading()
    got = pruned(pruner, api, sent, policy, 2000)
    standin = responses if api == "responses" else anthropic
    assert "update_ticket" in str(standin.tools_of(got))
    assert standin.tokens_of(got) <= 2000
    with pytest.raises(ContextOverflow):
        forward(pruner, api, sent, policy, 350)


def test_a_deferred_tool_takes_no_room_until_it_is_loaded(pruner):
    def size(api, sent):
        return forward(pruner, api, sent, "off").pruned.conversation.total

    namespace = {"type": "namespace", "name": "desk", "tools": [{"type": "function", **TICKET}]}
    added = {"type": "additional_tools", "role": "developer", "tools": [namespace]}
    assert size("messages", body(user("Go."), tools=[SEARCH, TICKET])) < 100
    assert size("responses", {"model": "m", "input": "Go.", "tools": [namespace]}) < 100
    assert size("responses", {"model": "m", "input": [added, user("Go.")]}) < 100


def document(title, **fields):
    source = {"type": "text", "media_type": "text/plain", "data": f"The {title} says little."}
    return {"type": "document", "title": title, "source": source, **fields}


def citing(index, title):
    citation = {"type": "char_location", "cited_text": "The", "document_index": index, "document_title": title}
    return assistant([{**text("It says little."), "citations": [citation]}])


@each_policy
@pytest.mark.parametrize("cited", [False, True], ids=["citations enabled", "already cited"])
def test_citations_keep_their_documents(pruner, policy, cited):
    fields = {} if cited else {"citations": {"enabled": True}}
    sent = body(
        *history(15, 1),
        user([document("lease"), text("File this.")]),
        assistant("Filed."),
        *history(15, 2),
        user([document("will", **fields), text("And this one?")]),
        citing(1, "will") if cited else assistant("Filed too."),
        user("Go on."),
    )
    got = pruned(pruner, "messages", sent, policy, 700)
    blocks = [block for _, block in anthropic.prompt_of(got)]
    assert [block["title"] for block in blocks if block["type"] == "document"] == ["lease", "will"]


def test_a_document_that_nothing_can_cite_may_be_dropped(pruner):
    sent = body(user([document("lease"), text("File this.")]), assistant("Filed."), *history(30), user("Go on."))
    assert "lease" not in json.dumps(pruned(pruner, "messages", sent, "recent", 700))


def late_in_messages(before, after):
    started = [assistant([tool_use("job", "build", {})]), user([result("job", "Started.", status="running")])]
    late = [assistant("Waiting."), user([result("job", "Built.", status="completed")])]
    messages = [*rounds("messages", 10), *started, *rounds("messages", before, 1), *late, *rounds("messages", after, 2)]
    return body(user("Go."), *messages)


def late_in_responses(before, after):
    def output(words):
        return {"type": "function_call_output", "call_id": "job", "output": words}

    started = [responses.called("job", "build", {}), output("Started.")]
    items = [*started, *rounds("responses", before, 1), output("Built."), *rounds("responses", after, 2)]
    return {"model": "m", "input": [user("Go."), *rounds("responses", 10), *items]}


@each_policy
@pytest.mark.parametrize(("api", "late"), [("messages", late_in_messages), ("responses", late_in_responses)])
@pytest.mark.parametrize(("before", "after"), [(20, 0), (20, 1), (1, 20), (3, 3)])
def test_the_late_results_of_a_running_tool_stay_with_their_call(pruner, policy, api, late, before, after):
    got = json.dumps(pruned(pruner, api, late(before, after), policy, 1800))
    assert got.count('"job"') in ((0, 3) if after else (3,))


def test_calls_made_by_code_execution_stay_with_the_code():
    code = {"type": "server_tool_use", "id": "code", "name": "code_execution", "input": {}}
    caller = {"type": "code_execution_20260120", "tool_id": "code"}
    done = {"type": "code_execution_tool_result", "tool_use_id": "code", "content": {}}
    sent = body(
        user("Go."),
        assistant([code, {**tool_use("a", "ls", {}), "caller": caller}]),
        user([result("a", "x.py")]),
        assistant([{**tool_use("b", "ls", {}), "caller": caller}]),
        user([result("b", "y.py")]),
        assistant([done, text("Two files.")]),
    )
    assert "".join(message.letter for message in parsed("messages", sent).messages) == "uctttt"


@pytest.mark.parametrize("api", APIS)
def test_a_result_is_paired_with_its_call_by_id_though_ids_are_reused(pruner, api):
    (ls, listing), (cat, content) = tool_round("0", "ls", {}, "x.py"), tool_round("1", "cat", {}, "pass")
    both = assistant(None, tool_calls=ls["tool_calls"] + cat["tool_calls"])
    sent = as_api(api, [user("Go."), both, content, listing, *tool_round("0", "rm", {}, "Gone.")])
    callers = forward(pruner, api, sent, "off").pruned.conversation.callers
    named = {index: (caller, call.name) for index, (caller, call) in callers.items()}
    assert named == {2: (1, "cat"), 3: (1, "ls"), 5: (4, "rm")}


def billing(nonce):
    return f"x-anthropic-billing-header: cc_version=2.1.0.abc; cc_entrypoint=cli; cch={nonce:05x};"


@pytest.mark.parametrize("api", APIS)
def test_a_billing_block_is_no_part_of_the_system_prompt(api):
    def key(content):
        return parsed(api, as_api(api, [system(content), user("Go.")])).messages[0].key

    words = SYSTEM["content"]
    assert key([text(billing(1)), text(words)]) == key(f"{billing(2)}\n{words}") == key(words)
    assert key([text(billing(1)), text("Be rude.")]) != key(words)


@pytest.mark.parametrize("ignored", [True, False])
def test_a_changing_billing_block_counts_as_a_change_only_where_the_usage_shows_it(pruner, ignored):
    claude = Claude(minimum=256, ignores_billing=ignored)

    def usage(got):
        return APIS["messages"].usage(encoded({"usage": claude.usage(got)}))

    run = rounds("messages", 12)
    believed_warm = []
    for turn in range(4, 12):
        sent = body(user("Go."), *run[: 2 * turn], cache_control={"type": "ephemeral"})
        sent["system"] = [text(billing(turn)), text(SYSTEM["content"])]
        forwarded = forward(pruner, "messages", sent, "auto", model=CLAUDE, scope=b"%r" % ignored, usage=usage)
        assert forwarded.body["system"][0]["text"] == billing(turn)
        believed_warm.append(not forwarded.pruned.ledger.cold)
    assert believed_warm[-3:] == [ignored] * 3


@pytest.mark.parametrize(
    ("api", "fields", "expected"),
    [
        ("chat", {"web_search_options": {}}, True),
        ("responses", {"tools": [{"type": "web_search"}]}, True),
        ("responses", {"tools": [{"type": "tool_search", "execution": "client"}, {"type": "custom"}]}, False),
        ("messages", {"tools": [{"type": "web_fetch_20260318", "name": "web_fetch"}]}, True),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, False),
        *((api, {}, False) for api in APIS),
    ],
)
def test_a_request_says_whether_the_provider_runs_tools(api, fields, expected):
    assert parsed(api, {**as_api(api, [user("Go.")], [TOOL]), **fields}).server_tools == expected


def test_a_compaction_trigger_is_known_and_stays_last(pruner):
    items = [user("Go."), *rounds("responses", 20)]
    sent = {"model": "m", "input": [*items, {"type": "compaction_trigger"}]}
    assert parsed("responses", sent).compacts
    assert not parsed("responses", {**sent, "input": items}).compacts
    assert pruned(pruner, "responses", sent, "recent", 1500)["input"][-1] == {"type": "compaction_trigger"}


@pytest.mark.parametrize(
    ("messages", "refusal"),
    [
        ([user("A"), assistant("B"), system("C"), user("D")], "role 'system'"),
        ([user("A"), system("C"), user("D")], "role 'system'"),
        ([user("A"), system([{**text("C"), "cache_control": {}}], clear_at="next_user_message")], "clear_at"),
        ([user("A"), assistant("B"), user([result("job", "Built.")])], "unexpected `tool_use_id`"),
        ([user([document("will")]), citing(1, "will"), user("Go on.")], "document_index"),
        ([user([document("lease")]), citing(0, "will"), user("Go on.")], "document_index"),
    ],
)
def test_the_stand_in_refuses_what_anthropic_would(messages, refusal):
    with pytest.raises(Refusal, match=refusal):
        anthropic.check(body(*messages))
