import gzip
import json
import zipfile

import pytest

from gateway.errors import InvalidRequest
from gateway.replay.files import find_files, read_corpus, read_snapshots
from harness.conversations import assistant, user
from harness.records import saved, saved_lines

MESSAGES = [user("Héllo 中文\u2028"), assistant("Hi."), user("More")]
TEXTS = [message["content"] for message in MESSAGES]
REQUEST = {"model": "m", "messages": MESSAGES}


def contents(path):
    return [[message.content for message in each.parse().messages] for each in read_snapshots(path)]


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
    apis = [each.whole.wire.name for each in read_snapshots(saved_lines(tmp_path / "c.jsonl", bodies))]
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
        read_snapshots(tmp_path / name)
    assert str(error.value).startswith(str(tmp_path / name))
    assert cause in str(error.value)


def said(speaker, text, **fields):
    return {"sender": speaker, "text": text, **fields}


def webui_tree():
    nodes = {str(n): {**message, "parentId": str(n - 1) if n else None} for n, message in enumerate(MESSAGES)}
    nodes["retried"] = {**assistant("Abandoned."), "parentId": "0"}
    return {"messages": MESSAGES[:1], "history": {"messages": nodes, "currentId": "2"}}


def claude_tree():
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": TEXTS[1]}]
    return [
        said("human", TEXTS[0], uuid="0"),
        said("assistant", "Abandoned.", uuid="retried", parent_message_uuid="0"),
        said("assistant", "", uuid="1", parent_message_uuid="0", content=blocks),
        said("human", "", uuid="2", parent_message_uuid="1", attachments=[{"extracted_content": TEXTS[2]}]),
    ]


SPEAKERS = list(zip(["human", "assistant", "Human"], TEXTS, strict=True))
GENERATION = {"type": "generation-create", "body": {"model": "m", "input": {"messages": MESSAGES}}}
OTHER_FORMATS = {
    "Claude.ai": [{"chat_messages": [said(*each) for each in SPEAKERS]}, {"chat_messages": []}],
    "Claude.ai with a retry": [{"chat_messages": claude_tree()}],
    "Open WebUI": [{"chat": {"models": ["m"], "messages": MESSAGES}}],
    "Open WebUI with a retry": [{"chat": webui_tree()}],
    "ShareGPT": [{"conversations": [{"from": speaker, "value": text} for speaker, text in SPEAKERS]}],
    "Langfuse": {"batch": [{"type": "trace-create", "body": {"input": "Hi"}}, GENERATION]},
    "LiteLLM's payload": {"startTime": 1.8e9, "call_type": "acompletion", **REQUEST},
    "LiteLLM's spend logs": {"data": [{"startTime": 1, "messages": "{}", "proxy_server_request": json.dumps(REQUEST)}]},
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_applications_exports_and_logs_give_the_same_conversation(tmp_path, name):
    assert contents(saved(tmp_path / "c.json", OTHER_FORMATS[name])) == [TEXTS]


def test_litellms_log_gives_the_time_and_the_usage(tmp_path):
    usage = {"prompt_tokens": 90.0, "completion_tokens": "7", "prompt_tokens_details": {"cached_tokens": 64}}
    log = saved(tmp_path / "c.json", {"startTime": "1970-01-02 00:00:00.000", **REQUEST, "response": {"usage": usage}})
    last = read_corpus([log], [log], True, lambda: None).requests[-1]
    assert (last.time, last.usage.prompt, last.usage.cached, last.output_tokens) == (86_400, 90, 64, 7)
    assert json.loads(last.body()) == REQUEST


def test_a_folder_is_searched_and_its_bad_records_and_files_are_skipped(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a.JSONL").write_text(f"{json.dumps(REQUEST)[:-9]}\n{json.dumps(REQUEST)}\n")
    (tmp_path / "b.json").write_text(json.dumps([REQUEST, REQUEST], indent=1)[:-9])
    (tmp_path / "c.zip").write_text("plain")
    (tmp_path / "notes.txt").write_text("plain")
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    corpus = read_corpus(find_files([tmp_path]), [tmp_path], True, lambda: None)
    assert (corpus.files, len(corpus.transcripts), len(corpus.problems)) == (1, 1, 3)
