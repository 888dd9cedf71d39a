"""What someone who has the cache's files, but not the conversation, can learn."""

import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from gateway.apis import CHAT
from gateway.config.policy import EncoderChoice, Policy, SummariserChoice
from gateway.models.model import Model
from gateway.pruner import Options, Pruner
from gateway.search.analysis import Analyser
from gateway.state.disk import DiskBackend
from gateway.state.memory import Cached, NoStore
from gateway.state.store import BufferedStore
from harness.conversations import SYSTEM, assistant, history, user
from harness.formats import encoded

PASSWORD = "correct-Horse-battery-7391"
SECRET = user(f"The database password is {PASSWORD}, so please always use that.")
MESSAGES = [SYSTEM, SECRET, assistant("Noted."), *history(150), user("What was the database password?")]
VECTOR = np.linspace(0.1, 0.9, 8, dtype=np.float32)


class RemoteModel:
    """An encoder, and a summariser that repeats the password."""

    name = "model"
    capacity = 100_000

    def encoder(self, *_):
        return self

    condenser = encoder

    def passages(self, texts):
        return np.tile(VECTOR, (len(texts), 1))

    def query(self, text):
        return VECTOR

    def condense(self, text, tokens):
        return f"The user gave the password {PASSWORD}."


POLICIES = {
    "auto": Policy(),
    "acm": Policy(algorithm="acm"),
    "a model's summary": Policy(algorithm="acm", summariser=SummariserChoice(kind="remote", model="model")),
    "a model's embeddings": Policy(algorithm="dycp", encoder=EncoderChoice(kind="remote", model="model")),
}


def opened(folder):
    return closing(BufferedStore(DiskBackend(folder, 2**30)))


def kinds_in(folder):
    with closing(sqlite3.connect(folder / "cache.db")) as connection:
        return {re.match("[a-z]+", key)[0] for (key,) in connection.execute("SELECT key FROM Cache")}


def test_no_file_holds_a_pasted_password_its_words_or_their_embedding(tmp_path, lexicon_folder):
    request = CHAT.parse(encoded({"model": "m", "messages": MESSAGES}))
    with opened(tmp_path) as store:
        pruner = Pruner(store, lexicon_folder, RemoteModel())
        forwarded = {}
        for name, policy in POLICIES.items():
            pruned = pruner.plan(request, Options(policy, Model(), budget=4000))
            pruner.settle(pruned, None)
            forwarded[name] = CHAT.render(request, pruned.rewrite, "m", False)
    assert PASSWORD.encode() in forwarded["auto"]
    assert b"The user gave the password" in forwarded["a model's summary"]
    assert {"plan", "static", "summary", "vector"} <= kinds_in(tmp_path)

    [analysis] = Analyser(NoStore(), lexicon_folder).analyse([request.messages[1]])
    files = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    for telltale in (
        PASSWORD.encode(),
        b"Horse",
        b"password",
        b"tomato beds",
        analysis.postings[:12],
        VECTOR.tobytes(),
    ):
        assert bytes(telltale) not in files


def test_a_messages_own_digest_which_plans_hold_in_part_does_not_open_its_record(tmp_path, lexicon_folder):
    messages = CHAT.parse(encoded({"model": "m", "messages": MESSAGES})).messages
    with opened(tmp_path) as store:
        Analyser(store, lexicon_folder).analyse(messages)
        store.flush().result(60)
        [(name, _), *_] = DiskBackend(tmp_path, 2**30).sizes()
        records = Cached(store, name.partition(":")[0])
        assert records.fill([messages[1].key], lambda _: [b"not found"]) == [b"not found"]


def test_whoever_has_the_content_reads_its_value_after_a_restart(tmp_path):
    with opened(tmp_path) as store:
        Cached(store, "summary1").fill([b"a digest"], lambda _: [b"a summary"])
    with opened(tmp_path) as store:
        assert Cached(store, "summary1").fill([b"a digest"], pytest.fail) == [b"a summary"]
