import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gateway
from gateway.search.analysis import Analyser
from gateway.search.index import Index
from gateway.search.lexicon import load_lexicon
from gateway.search.ranker import WEIGHTS, relevance, signals
from gateway.state.memory import NoStore
from harness.conversations import FACT, QUESTION, history


@pytest.fixture(scope="module")
def analyser(lexicon_folder):
    return Analyser(NoStore(), lexicon_folder)


def odds(analyser, index, question=QUESTION):
    return relevance(index, index.match(analyser.describe([question])[0])).odds


def texts(analyser, seed=0):
    said = [message["content"] for message in history(20, seed)]
    return analyser.describe([*said[:9], FACT, *said[9:]])


def test_an_index_that_grew_turn_by_turn_scores_as_a_fresh_one_does(analyser):
    whole = texts(analyser)
    for length in range(7, len(whole) + 1, 2):
        grown = analyser.index([*whole[:length], analyser.blank])
        fresh = Index(analyser.lexicon, [*whole[:length], analyser.blank])
        assert np.allclose(odds(analyser, grown), odds(analyser, fresh), atol=1e-4)


def test_an_edited_history_is_not_scored_by_the_index_of_the_old_one(analyser):
    before = texts(analyser, seed=1)
    assert odds(analyser, analyser.index(before)).argmax() == 9
    after = [*before[:9], before[20], *before[10:20], before[9], *before[21:]]
    assert odds(analyser, analyser.index(after)).argmax() == 20


def test_a_text_is_found_by_words_that_only_mean_the_same(analyser):
    said = [message["content"] for message in history(20)]
    index = Index(
        analyser.lexicon, analyser.describe([*said[:12], "The physician prescribed antibiotics.", *said[12:]])
    )
    assert odds(analyser, index, "Which medicine did the doctor give?").argmax() == 12


def test_a_speaker_that_the_question_names_is_preferred(analyser):
    said = [f"{name}: I have bought a {thing}." for thing in ("lamp", "kayak", "sofa") for name in ("Anna", "Boris")]
    index = Index(analyser.lexicon, analyser.describe(said))
    assert odds(analyser, index, "Has Boris bought a kayak?").argmax() == 3
    assert odds(analyser, index, "Has Anna bought a kayak?").argmax() == 2


@pytest.mark.parametrize("question", ["", "?!", "the", "字" * 5000])
@pytest.mark.parametrize("said", [[""], ["", ""], ["one"], ["same", "same", "same"]])
def test_scores_are_finite_whatever_is_said_or_asked(analyser, said, question):
    scores = odds(analyser, Index(analyser.lexicon, analyser.describe(said)), question)
    assert len(scores) == len(said)
    assert np.isfinite(scores).all()


def test_every_signal_has_a_weight(analyser):
    index = Index(analyser.lexicon, texts(analyser))
    assert list(signals(index, index.match(analyser.describe([QUESTION])[0]))) == list(WEIGHTS)


def test_a_damaged_lexicon_is_built_again(tmp_path, lexicon_folder, analyser):
    (original,) = lexicon_folder.glob("*.npz")
    (tmp_path / original.name).write_bytes(original.read_bytes()[:100_000])
    assert np.array_equal(load_lexicon(tmp_path).directions, analyser.lexicon.directions)
    assert (tmp_path / original.name).stat().st_size == original.stat().st_size


def test_stored_analyses_are_not_used_once_what_they_depend_on_has_changed(tmp_path):
    def kind():
        script = "from gateway.search.analysis import _kind; print(_kind())"
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-P", "-c", script], env=environment)

    shutil.copytree(Path(gateway.__file__).parent, tmp_path / "gateway")
    before = kind()
    assert kind() == before
    phrases = tmp_path / "gateway/search/cues.toml"
    phrases.write_text(phrases.read_text().replace("from now on", "henceforth"))
    assert kind() != before
