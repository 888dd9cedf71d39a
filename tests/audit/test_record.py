import random

import numpy as np
import pytest

from gateway.audit import record
from gateway.conversation import Conversation, Excerpt, Message, Note, Plan, Summary
from gateway.models.model import Usage
from tests.audit.parts import facts, lines_of, run, run_json, saved, write_log

# As the first release wrote it. Never change this line: every release must go on reading it.
FORMAT_1 = (
    '{"v":1,"time":"2027-01-04T09:30:00.250Z","request_id":"5e1679a2201159f5edff9b80","api":"chat","client":"app",'
    '"model":"m","policy":"auto","stream":true,"shadow":false,"status":200,"error":null,"fallback":null,"retries":0,'
    '"tokens_in":900,"tokens_out":300,"tokens_saved":600,"overhead_ms":1.5,"ttft_ms":410.0,"duration_ms":2000.0,'
    '"prompt_tokens":310,"cached_tokens":155,"cost":0.25,"cost_without":1.0,"measured":true,'
    '"usage":{"prompt_tokens":310},"plan":{"reason":"cut: cache expired","roles":"s(ua)4u","check":61742,'
    '"kept":"0,7-9","recalled":"3","summarised":"4-5","listed":"2-5","shortened":"3",'
    '"why":{"system":"0","structure":"7","newest":"8-9","recalled":"3"},'
    '"scores":{"low":-1.0,"high":4.1,"levels":"MgAK/xQeKDI8Rg=="}}}\n'
)
ROLES = ["system", *["user", "assistant"] * 4, "user"]
FATES = ["kept", "dropped", "summarised", "recalled", "summarised", "summarised", "dropped", "kept", "kept", "kept"]


def planned(notes=None, **fields):
    conversation = Conversation([Message.of(role, f"secret {n}") for n, role in enumerate(ROLES)], [90] * 10)
    digest = Summary((2, 6), (4, 6), 10, 10, "secret entities", "secret summary")
    notes = notes or (
        Note("summary", 7, 20, summary=digest),
        Note("recall", 9, 30, quoted=(3,), excerpts=(Excerpt(3, ((0, 4),), 5),)),
    )
    why = {"system": [0], "structure": [7], "newest": [9, 8]}
    scores = [0, -1, -0.8, 4.1, -0.6, -0.4, -0.2, 0, 0.2, 0.4]
    plan = Plan((0, 7, 8, 9), 300, "cut: cache expired", notes, (), why, scores)
    return facts(conversation=conversation, plan=plan, **fields)


def test_a_line_of_format_1_is_still_reported_and_explained(tmp_path):
    log = tmp_path / "old.jsonl"
    log.write_text(FORMAT_1)
    report = run_json("report", log)
    assert (report["tokens_saved"], report["cost_saved"], report["cache_hit_share"]) == (600, 0.75, 0.5)
    request = saved(tmp_path / "r.json", [{"role": role, "content": f"secret {n}"} for n, role in enumerate(ROLES)])
    messages = run_json("explain", "5e1679a2201159f5edff9b80", log, "--request", request)["messages"]
    assert [message["fate"] for message in messages] == FATES
    assert messages[3] == {
        "index": 3,
        "role": "user",
        "fate": "recalled",
        "whole": False,
        "got": "some passages, in a note",
        "score": 4.1,
        "reason": "relevant to the question; cut to its relevant passages",
        "text": "secret 3",
        "opening": False,
        "forwarded": None,
    }


def test_a_plan_is_still_written_as_format_1_has_it(tmp_path):
    (tmp_path / "old.jsonl").write_text(FORMAT_1)
    [old], [new] = lines_of(tmp_path), lines_of(write_log(tmp_path, planned()))
    assert new["plan"] == old["plan"]
    assert new.keys() >= old.keys()


def test_a_quotation_that_is_only_held_is_told_from_one_for_this_question(tmp_path):
    request = planned(notes=(Note("recall", 7, 30, quoted=(1,)), Note("recall", 9, 30, quoted=(3,))))
    messages = run_json("explain", request.request_id, write_log(tmp_path, request))["messages"]
    reasons = [message["reason"] for message in messages if message["fate"] == "recalled"]
    assert reasons == ["a standing note, or recalled earlier", "relevant to the question"]


def test_a_field_that_a_later_release_adds_is_no_obstacle(tmp_path):
    (tmp_path / "new.jsonl").write_text(FORMAT_1.replace('"api"', '"region":"eu","api"'))
    assert run_json("explain", "5e1679a2201159f5edff9b80", tmp_path)["tokens_saved"] == 600


def test_messages_entities_and_summaries_are_stored_only_on_request(tmp_path):
    request = planned(store_text=True)
    assert "secret" not in str(lines_of(write_log(tmp_path / "default", planned())))
    shown = run("explain", request.request_id, write_log(tmp_path / "opted", request)).stdout
    assert all(text in shown for text in ("secret 3", "secret entities", "secret summary"))


@pytest.mark.parametrize("reported", [{"note": "\ud800"}, {"note": "x" * 20_000_000}])
def test_whatever_clients_and_upstreams_send_the_line_can_be_read(tmp_path, reported):
    request = facts(model="\ud83d" + "m" * 10**6, usage=Usage(7, None, None, reported))
    report = run_json("report", write_log(tmp_path, request))
    assert (report["requests"], report["unreadable_lines"]) == (1, 0)
    assert report["groups"][0]["model"] == "\ufffd" + "m" * 199


def test_ranges_and_roles_come_back_as_they_went():
    rng = random.Random(0)
    for _ in range(300):
        density = rng.random()
        indexes = [index for index in range(rng.randrange(60)) if rng.random() < density]
        assert record.unpack_ranges(record.pack_ranges(indexes)) == indexes
        shape = "".join(rng.choice(["ua", "ct", *"suact"]) * rng.randrange(1, 13) for _ in range(rng.randrange(6)))
        assert record.unpack_roles(record.pack_roles(shape)) == shape


def test_scores_come_back_within_half_a_level():
    scores = np.random.default_rng(0).normal(0, 3, 500)
    error = np.abs(record.unpack_scores(record.pack_scores(scores)) - scores).max()
    assert error <= np.ptp(scores) / 510 + 0.001


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([2.0, 2.0], [2, 2]), ([-np.inf, -1, np.nan, 4.1, np.inf], [-1, -1, 0, 4.1, 4.1]), ([np.nan], [0])],
)
def test_equal_and_infinite_scores_are_stored(scores, expected):
    assert record.unpack_scores(record.pack_scores(scores)) == expected
