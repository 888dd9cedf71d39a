import gzip
import json
import zipfile

import pytest

from gateway.errors import InvalidRequest
from gateway.replay.transcripts import read_entries
from tests.audit.parts import saved, saved_lines
from tests.conversations import assistant, user

MESSAGES = [user("Héllo 中文\u2028"), assistant("Hi."), user("More")]
TEXTS = [message["content"] for message in MESSAGES]
REQUEST = {"model": "m", "messages": MESSAGES}


def contents(path):
    return [[message.content for message in entry.request.messages] for entry in read_entries(path)]


def node(parent, role, *parts, time=None, recipient="all"):
    content = {"content_type": "text", "parts": list(parts)}
    message = {"author": {"role": role}, "content": content, "create_time": time, "recipient": recipient}
    return {"parent": parent, "message": message}


def export():
    mapping = {
        "root": {"parent": None, "message": None},
        "hidden": node("root", "system", ""),
        "ask": node("hidden", "user", {"content_type": "image_asset_pointer"}, TEXTS[0], time=1e9),
        "search": node("ask", "assistant", "search('hello')", recipient="web"),
        "found": node("search", "tool", "results"),
        "reply": node("found", "assistant", TEXTS[1], time=1e9 + 1),
        "next": node("reply", "user", {"content_type": "audio_transcription", "text": TEXTS[2]}, time=1e9 + 2),
        "abandoned": node("ask", "assistant", "A reply that was regenerated."),
    }
    return [{"title": "Chat", "mapping": mapping, "current_node": "next"}, {"title": "Empty", "mapping": {}}]


@pytest.mark.parametrize(
    "value",
    [
        REQUEST,
        MESSAGES,
        [REQUEST],
        [MESSAGES],
        {"messages": MESSAGES},
        {"custom_id": "1", "body": REQUEST},
        {"time": "2027-01-04T09:30:00Z", "request": json.dumps(REQUEST)},
        {"model": "m", "input": MESSAGES},
        export(),
    ],
)
def test_requests_lists_logs_and_exports_give_the_same_conversation(tmp_path, value):
    assert contents(saved(tmp_path / "c.json", value)) == [TEXTS]


def test_json_lines_hold_a_message_or_a_conversation_each(tmp_path):
    assert contents(saved_lines(tmp_path / "c.jsonl", MESSAGES)) == [TEXTS]
    assert contents(saved_lines(tmp_path / "c.jsonl", [REQUEST, MESSAGES])) == [TEXTS, TEXTS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, indent):
    text = f"\n{json.dumps(REQUEST, ensure_ascii=False, indent=indent)}\n\n" * 2
    (tmp_path / "c.txt").write_text(text, encoding, newline="\r\n")
    assert contents(tmp_path / "c.txt") == [TEXTS, TEXTS]


def test_a_gzipped_file_and_an_exports_zip_are_read_as_they_are(tmp_path):
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(json.dumps(REQUEST).encode()))
    with zipfile.ZipFile(tmp_path / "export.ZIP", "w") as archive:
        archive.writestr("conversations.json", json.dumps(export()))
        archive.writestr("shared_conversations.json", '[{"id": "1"}]')
    assert contents(tmp_path / "c.jsonl.gz") == contents(tmp_path / "export.ZIP") == [TEXTS]


def test_the_api_is_known_by_the_requests_shape(tmp_path):
    result = user([{"type": "tool_result", "tool_use_id": "1", "content": "ok"}])
    bodies = [REQUEST, {"input": "Hello"}, {**REQUEST, "system": "Be brief."}, [user("Go"), assistant("On."), result]]
    apis = [entry.wire.name for entry in read_entries(saved_lines(tmp_path / "c.jsonl", bodies))]
    assert apis == ["chat", "responses", "messages", "messages"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("c.json", b"", "it holds no conversation"),
        ("c.json", b'[{"role": "user", "content": "a"},\n]', "line 2, column 1: this is not JSON"),
        ("c.json", b'{"messages": [], "temperature": NaN}', "NaN is not a number"),
        ("c.json", '\n["é"]'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("c.json", b"[" * 100_000, "line 1"),
        ("c.json", b'{"prompt": "a"}', "this has 'prompt'"),
        ("c.json", b'{"mapping": {"a": 1}}', "Expected `object`"),
        (
            "c.jsonl",
            b'[{"role": "user", "content": "a"}]\n\n[{"role": "bot"}]',
            "line 3: Invalid value for 'messages[0]",
        ),
        ("c.gz", b"plain", "Not a gzipped file"),
        ("c.zip", b"plain", "not a zip file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_name_the_place_and_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidRequest) as error:
        read_entries(tmp_path / name)
    assert str(error.value).startswith(str(tmp_path / name))
    assert cause in str(error.value)
