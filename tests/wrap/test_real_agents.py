"""Real Claude Code and Codex, each through one long session under `winnow wrap`. sessions.py has the script."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest

from harness.sandbox import KEY, PROGRAMS, ROOT, without_network
from harness.scenario import FINDING, NESTED_RULE, NEW_LINE, OLD_LINE, SKILL_RULE, TASKS
from tests.conftest import need, need_program
from tests.wrap.sessions import PRICE, text_of

ANSWERS = [
    "Survey 0 is finished.",
    "Survey 1 is finished.",
    "The surcharge is raised.",
    "I raised the night surcharge.",
]
DEFERRED_TOOL = {"claude": '"tool_name": "CronList"', "codex": "goals__get_goal"}


@dataclass
class Call:
    """One request as the provider received and billed it."""

    step: str
    headers: dict
    body: dict
    plain: int
    read: int
    written: int

    @property
    def text(self):
        return text_of(self.body)

    @property
    def tokens(self):
        return self.plain + self.read + self.written

    @property
    def cost(self):
        return self.plain * PRICE["input"] + self.read * PRICE["cache_read"] + self.written * PRICE["cache_write"]


class Session:
    def __init__(self, client, folder, lexicon, *options):
        shutil.copytree(lexicon, folder / "winnow" / "cache")
        command = without_network(sys.executable, "-m", "tests.wrap.sessions", client, folder, *options)
        subprocess.run(command, cwd=ROOT, check=True, timeout=600)
        self.happened = json.loads((folder / "session.json").read_text())
        assert self.happened["refusals"] == []
        pairs = zip(self.happened["calls"], self.happened["usages"], strict=True)
        self.calls = [Call(call["step"], call["headers"], call["body"], *usage) for call, usage in pairs]
        self.bill = sum(call.cost for call in self.calls)
        self.audit = [json.loads(line) for path in folder.glob("winnow/audit/*.jsonl") for line in path.open()]

    def at(self, step):
        (call,) = [call for call in self.calls if call.step == step]
        return call


@pytest.fixture(scope="module", params=["claude", "codex"])
def client(request):
    for program in ("unshare", "ip", "git", "node"):
        need_program(program)
    need(PROGRAMS[request.param].exists(), "needs the agents that scripts/clients installs")
    return request.param


@pytest.fixture(scope="module")
def pruned(client, tmp_path_factory, lexicon_folder):
    return Session(client, tmp_path_factory.mktemp(client), lexicon_folder)


@pytest.fixture(scope="module")
def whole(client, tmp_path_factory, lexicon_folder):
    return Session(client, tmp_path_factory.mktemp(client), lexicon_folder, "--shadow")


def test_the_user_gets_every_answer_and_the_edit(pruned):
    assert pruned.happened["answers"] == ANSWERS
    assert set(pruned.happened["statuses"]) == {0}
    assert NEW_LINE in pruned.happened["rates"]
    assert {(record["status"], record["fallback"]) for record in pruned.audit} == {(200, None)}


def test_the_provider_gets_the_users_own_key(pruned):
    keys = {call.headers.get("x-api-key") or call.headers["authorization"].split()[1] for call in pruned.calls}
    assert keys == {KEY}


def test_the_provider_gets_the_users_own_login(client, whole):
    assert {call.headers["authorization"] for call in whole.calls} == {f"Bearer {KEY}"}
    header, value = {"claude": ("anthropic-beta", "oauth"), "codex": ("chatgpt-account-id", "dummy")}[client]
    assert all(value in call.headers[header] for call in whole.calls)


def test_the_bill_is_lower_than_for_the_whole_history(pruned, whole):
    assert pruned.at("edit").tokens < 0.75 * whole.at("edit").tokens
    assert pruned.bill < 0.95 * whole.bill


def test_the_audit_has_the_bill_that_the_provider_charged(pruned):
    assert sum(record["cost"] for record in pruned.audit) == pytest.approx(pruned.bill / 1e6, rel=0.01)
    assert "Money saved" in pruned.happened["errors"]


def test_shadow_forwards_everything_and_says_what_it_would_have_saved(whole):
    assert whole.happened["answers"] == ANSWERS
    assert not any("left out:" in call.text for call in whole.calls)
    assert "would have saved" in whole.happened["errors"]


def test_what_governs_the_work_outlasts_the_cuts(client, pruned):
    call = pruned.at("use the deferred tool")
    assert call.text.count("left out:") > 20
    for needed in (*TASKS, SKILL_RULE, NESTED_RULE, FINDING):
        assert needed in call.text
    assert DEFERRED_TOOL[client] in json.dumps(call.body)


def test_a_file_read_long_ago_is_in_view_for_its_edit_and_the_audit_counts_any_second_reading(pruned):
    # A cut that starts late leaves the first reading in place.
    steps = [call.step for call in pruned.calls]
    assert OLD_LINE in pruned.at("edit").text
    assert sum(record.get("rereads", 0) for record in pruned.audit) == steps.count("read again")


def test_the_model_gets_what_it_asks_for_and_the_client_never_sees_the_ask(pruned):
    ask = pruned.at("ask")
    number = re.findall(r"\[#(\d+) left out", ask.text)[-1]
    for call in pruned.calls[pruned.calls.index(ask) + 1 :]:
        assert f"[#{number} left out" not in call.text
        assert f"<recall>{number}</recall>" not in call.text


def test_the_clients_compaction_is_read_from_the_cache_and_has_every_word(pruned):
    compaction = pruned.at("compaction")
    assert compaction.read > 0.9 * compaction.tokens
    for words in (*TASKS, *ANSWERS[:2]):
        assert words in compaction.text
    assert "earlier_messages" not in pruned.at("after the compaction").text


def test_a_subagent_has_a_conversation_of_its_own(pruned):
    assert TASKS[0] not in pruned.at("subagent").text
    following = pruned.calls[pruned.calls.index(pruned.at("subagent")) + 1]
    assert following.read > 0.9 * following.tokens
