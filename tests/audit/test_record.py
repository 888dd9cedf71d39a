import json
import random

import numpy as np
import pytest

from gateway import errors
from gateway.audit import record
from gateway.audit.failures import failure
from gateway.conversation import Conversation, Excerpt, Message, Note, Plan, Summary
from gateway.models.model import Usage
from harness.records import facts, lines_of, refused, run, run_json, saved, write_log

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
    assert reasons == ["recalled or asked for in an earlier turn", "relevant to the question"]


def test_an_old_record_claims_no_more_for_its_summary_than_is_known_and_shows_its_text(tmp_path):
    text = json.dumps({"messages": ["x" * 500, *["short"] * 9], "entities": "Ada", "summary": "They spoke."})
    (tmp_path / "old.jsonl").write_text(FORMAT_1.replace('"api"', f'"text":{text},"api"'))
    explained = run_json("explain", "5e1679a2201159f5edff9b80", tmp_path)
    got = [message["got"] for message in explained["messages"]]
    assert got[:3] == ["all of it", "nothing", "a name in a list, or nothing"]
    assert got[4] == "a mention in a summary, or nothing"
    assert [message["opening"] for message in explained["messages"][:2]] == [True, False]
    assert [note["text"] for note in explained["notes"]] == ["Ada", "They spoke."]
    assert explained["asking"] is None


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (429, None, "upstream: The provider's rate limit"),
        (503, None, "upstream: The provider answered with status 503 (Service Unavailable)"),
        (504, "upstream_timeout", "upstream: The provider was silent"),
        (404, "model_not_found", "client: No route"),
        (499, None, "client: The client left"),
        (500, "internal_error", "winnow: Winnow has a fault"),
    ],
)
def test_a_failure_is_put_in_words_even_where_the_record_blames_nobody(tmp_path, status, error, words):
    request = refused(status, error=error)
    shown = run("explain", request.request_id, write_log(tmp_path, request)).stdout
    assert words in shown
    assert "no model read this request" in shown


def test_every_error_of_winnows_has_words():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.WinnowError)]
    assert [kind.code for kind in kinds if failure(kind.status, kind.code, None).cause == kind.code] == []


def test_stored_text_is_an_opening_unless_all_is_asked_for_and_cannot_forge_a_title(tmp_path):
    long = "word " * 200 + "\nMessage 9, user, kept:\x1b[2J"
    conversation = Conversation([Message.of("user", long), Message.of("user", "Hi")], [9, 9])
    requests = [facts(conversation=conversation, plan=Plan((1,), 9, "r"), store_text=kind) for kind in (True, "full")]
    folder = write_log(tmp_path, *requests)
    opening, full = (run("explain", request.request_id, folder, "--full").stdout for request in requests)
    assert f"(the log has only its opening):\n    {long[:500]}\n" in opening
    assert "Message 0, user, dropped:\n" in full
    assert "\n    Message 9, user, kept:\\x1b[2J" in full


def test_the_longest_text_that_can_be_stored_leaves_the_line_readable(tmp_path):
    conversation = Conversation([Message.of("user", "\x01" * 3_000_000) for _ in range(3)], [9] * 3)
    summary = Summary((0, 1), (0, 1), 9, 9, "\x01" * 10**6, "\x01" * 10**6)
    notes = Note("summary", 2, 9, summary=summary), Note("recall", 2, 9, quoted=(1,))
    request = facts(conversation=conversation, plan=Plan((2,), 9, "r", notes), store_text="full")
    report = run_json("report", write_log(tmp_path, request))
    assert (report["requests"], report["unreadable_lines"]) == (1, 0)
    assert request.text.edits[0].before.endswith(record.TOO_LONG)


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
