"""The real neural code, on small models."""

import json

import numpy as np
import pytest

from gateway.conversation import Call, Message
from gateway.search.tokens import count
from harness.conversations import FACT, QUESTION, history
from tests.conftest import need_module

E5 = "intfloat/e5-small-v2"
FILLER = " ".join(message["content"] for message in history(12))


@pytest.fixture(scope="module")
def neural():
    need_module("sentence_transformers", "neural")
    from gateway.search import neural

    return neural


@pytest.fixture(scope="module")
def encoder(neural):
    return neural.BiEncoder(E5, None, None)


@pytest.fixture(scope="module")
def library(neural):
    return neural.SentenceTransformer(E5)


@pytest.fixture(scope="module")
def condenser(neural):
    return neural.Seq2SeqCondenser("google-t5/t5-small")


@pytest.fixture(scope="module")
def recogniser():
    need_module("en_core_web_sm", "neural")
    from gateway.search.entities import SpacyRecogniser

    return SpacyRecogniser("en_core_web_sm")


def test_e5_gets_its_prefixes_and_vectors_come_in_the_order_of_their_texts(encoder, library):
    texts = [FACT, "", *(message["content"] for message in history(5))]
    expected = library.encode([f"passage: {text}" for text in texts], normalize_embeddings=True)
    assert encoder.passages(texts) == pytest.approx(expected, abs=1e-4)
    assert encoder.query(QUESTION) == pytest.approx(library.encode(f"query: {QUESTION}"), abs=1e-4)


def test_a_model_in_a_folder_uses_its_own_prompts_unless_the_policy_has_others(neural, encoder, library, tmp_path):
    library.save(str(tmp_path))
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "Find: "}}))
    own, given = neural.BiEncoder(str(tmp_path), None, None), neural.BiEncoder(str(tmp_path), "", "Text: ")
    found = [own.query(FACT), own.passages([FACT])[0], given.query(FACT), given.passages([FACT])[0]]
    expected = library.encode([f"Find: {FACT}", FACT, FACT, f"Text: {FACT}"])
    assert np.array(found) == pytest.approx(expected, abs=1e-4)
    assert own.name != given.name


def test_the_end_of_a_turn_longer_than_the_window_counts(encoder, library):
    with_fact, without = f"{FILLER} {FACT}", f"{FILLER} That is all."
    truncated = library.encode([with_fact, without])
    assert truncated[0] == pytest.approx(truncated[1], abs=1e-5)
    vectors = encoder.passages([with_fact, without])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.subtract(*vectors @ encoder.query(QUESTION)) > 0.005


@pytest.mark.parametrize(
    "text", [FILLER, "没有空格" * 900, "a." * 2000, " " * 9000], ids=["prose", "Chinese", "run", "blank"]
)
def test_a_long_text_is_split_without_loss_into_parts_that_fit(neural, library, text):
    parts = neural._windows(library, text, 100)
    assert "".join(parts) == text
    assert max(len(library.tokenizer.encode(part)) for part in parts) <= 100
    assert len(parts) <= 1 + len(library.tokenizer.encode(text)) / 50


def test_a_summariser_writes_a_shorter_text_about_its_input(condenser):
    text = (
        "user: The harbour bridge in Lisbon closed on Monday after engineers found cracks in two of its pillars. "
        "assistant: That will slow the traffic. The city says that repairs to the bridge will take three months, "
        "and that extra ferries will run until then. user: I will take the ferry to work, although it is slower."
    )
    summary = condenser.condense(text, 30)
    assert "bridge" in summary
    assert count(summary) <= 30


def test_a_summariser_reads_on_past_its_window(condenser):
    summary = condenser.condense("The violin is old. " * 100 + "The harbour bridge has closed. " * 90, 40)
    assert "violin" in summary
    assert "bridge" in summary


def test_spacy_names_people_places_and_dates_but_takes_only_identifiers_from_a_tool(recogniser):
    text = "Barack Obama flew to Paris on 4 May 2021 to read docs/plan_b.md"
    call = Call("read", '{"path": "src/main.py"}')
    said, result, called = recogniser.entities(
        [Message.of("user", text), Message.of("tool", text), Message.of("assistant", "", calls=[call])]
    )
    assert {"Barack Obama", "Paris", "4 May 2021"} <= set(said)
    assert "docs/plan_b.md" in result
    assert not {"Barack Obama", "Paris"} & set(result)
    assert "src/main.py" in called


def test_spacy_takes_a_pipeline_from_a_folder_and_reads_more_than_its_own_limit(recogniser, tmp_path):
    import spacy

    pipeline = spacy.blank("nl")
    pipeline.add_pipe("entity_ruler").add_patterns([{"label": "PLACE", "pattern": "Den Haag"}])
    pipeline.to_disk(tmp_path)
    text = "wandelingen " * 90_000 + "Ik woon in Den Haag."
    assert type(recogniser)(str(tmp_path)).entities([Message.of("user", text)]) == [("Den Haag",)]
