"""What is kept of a model's work, and when it is done. The models here are stand-ins that record their calls."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gateway.apis import CHAT
from gateway.config.files import SHIPPED
from gateway.config.policy import EncoderChoice, SummariserChoice, load_policy
from gateway.conversation import Message
from gateway.models.model import Model
from gateway.pruner import Options, Pruner
from gateway.search.components import CachedEncoder
from gateway.search.summaries import SUMMARY_TTL, Abstracts, ModelSummariser
from gateway.search.tokens import count
from harness.conversations import SYSTEM, chat, history
from harness.servers import eventually


class Shelf:
    def __init__(self):
        self.items, self.ttls = {}, {}

    def get(self, keys):
        return list(map(self.items.get, keys))

    def put(self, items, ttl=None):
        self.items.update(items)
        self.ttls.update(dict.fromkeys(items, ttl))


class Recorder:
    """An encoder, a condenser that ignores its limit, and the routes that lead to both."""

    capacity = 500

    def __init__(self, name="model"):
        self.name, self.read, self.threads, self.go = name, [], [], threading.Event()
        self.go.set()

    def encoder(self, *_):
        return self

    condenser = encoder

    def passages(self, texts):
        self.read += texts
        self.go.wait()
        return np.array([[np.cos(len(text)), np.sin(len(text))] for text in texts], np.float32)

    def query(self, text):
        return np.array([1, 0], np.float32)

    def condense(self, text, tokens):
        self.read.append(text)
        self.threads.append(threading.current_thread())
        self.go.wait()
        return text


@pytest.fixture
def model():
    recorder = Recorder()
    yield recorder
    recorder.go.set()


def nothing_is_being_prepared():
    return all(thread.name != "summary" for thread in threading.enumerate())


def spoken(turns, seed=0):
    return [Message.of(message["role"], message["content"]) for message in history(turns, seed)]


def summariser(model, store=None, scope=b"alice"):
    return ModelSummariser(Abstracts(model, store or Shelf()), scope)


def order(messages, policy, scope=b"", **settings):
    request = CHAT.parse(json.dumps({"model": "m", "messages": messages}).encode())
    return request, Options(load_policy(policy, SHIPPED).model_copy(update=settings), Model(cache=None), scope=scope)


def test_a_passage_is_embedded_once_for_each_encoder_even_across_a_restart(model):
    store, texts = Shelf(), [f"passage {'x' * number}" for number in range(300)]
    first = CachedEncoder(model, store).passages(texts)
    again = CachedEncoder(model, store).passages([*reversed(texts), "new", "new"])
    assert model.read == [*texts, "new"]
    assert (again[:300] == first[::-1]).all()
    CachedEncoder(other := Recorder("other"), store).passages(texts)
    assert other.read == texts


def test_two_requests_with_the_same_unseen_history_share_the_work(model):
    encoder, texts = CachedEncoder(model, Shelf()), ["one", "two"]
    model.go.clear()
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(encoder.passages, texts) for _ in range(2)]
        eventually(lambda: model.read and all(future.running() for future in both))
        model.go.set()
    assert model.read == texts


def test_a_remote_encoders_vectors_are_cached_too(model, lexicon_folder):
    pruner = Pruner(Shelf(), lexicon_folder, model)
    for _ in range(2):
        pruner.plan(*order(chat(30), "dycp-paper", encoder=EncoderChoice(kind="remote", model="embed")))
    assert len(model.read) == 30


def test_the_model_reads_every_message_and_never_more_than_it_can_at_once(model):
    messages = [*spoken(40), Message.of("user", "word " * 3000 + "finale")]
    assert 0 < count(summariser(model).summarise(messages, 60)) <= 60
    assert max(map(count, model.read)) <= model.capacity
    assert all(any(message.content in text for text in model.read) for message in messages[:-1])
    assert any("finale" in text for text in model.read)


@pytest.mark.parametrize(
    "text", ["没有空格的一段话。" * 300, "x" * 20_000, "🙂" * 900], ids=["Chinese", "run", "emoji"]
)
@pytest.mark.parametrize("tokens", [0, 1, 7, 400])
def test_a_summary_keeps_to_its_limit_whatever_the_model_writes(model, text, tokens):
    assert count(summariser(model).summarise([Message.of("user", text)], tokens)) <= tokens


def test_text_that_fits_the_limit_needs_no_model(model):
    assert summariser(model).summarise([Message.of("user", "Hello.", name="Ada")], 60) == "Ada: Hello."
    assert not model.read


@pytest.mark.parametrize("window", [slice(0, 164), slice(6, 164)], ids=["grows", "slides"])
def test_when_the_window_moves_only_its_ends_are_read_again(model, window):
    messages, own = spoken(82), summariser(model)
    own.summarise(messages[:160], 20)
    calls, middle = len(model.read), messages[80].content
    own.summarise(messages[window], 20)
    assert 0 < len(model.read) - calls < calls / 2
    assert sum(middle in text for text in model.read) == 1


def test_stored_summaries_survive_a_restart_expire_and_are_not_shared_between_clients(model):
    store, messages = Shelf(), spoken(3)
    first = summariser(model, store).summarise(messages, 40)
    assert summariser(model, store).summarise(messages, 40) == first
    assert len(model.read) == 1
    summariser(model, store, b"bob").summarise(messages, 40)
    assert len(model.read) == 2
    assert list(store.ttls.values()) == [SUMMARY_TTL] * 2


def test_the_pruner_keeps_each_clients_summaries_apart(model, lexicon_folder):
    pruner, choice = Pruner(Shelf(), lexicon_folder, model), SummariserChoice(kind="remote", model="chat")
    calls = []
    for scope in (b"alice", b"alice", b"bob"):
        pruner.plan(*order(chat(10), "acm", scope, budget=600, summariser=choice, summary_tokens=100))
        eventually(nothing_is_being_prepared)
        calls.append(len(model.read))
    assert 0 < calls[0] == calls[1] == calls[2] / 2


def test_preparing_returns_at_once_and_a_request_joins_the_work_under_way(model):
    own, messages = summariser(model), spoken(3)
    model.go.clear()
    own.prepare(messages, 40)
    eventually(lambda: model.read)
    threading.Timer(0.05, model.go.set).start()
    assert own.summarise(messages, 40)
    assert len(model.read) == 1


def test_a_busy_summariser_turns_further_preparation_away(model):
    own, before = summariser(model), threading.active_count()
    model.go.clear()
    for seed in range(50):
        own.prepare(spoken(3, seed), 40)
    assert 0 < threading.active_count() - before <= 4


def test_a_failure_in_the_background_is_logged_without_the_text_and_tried_again(model, caplog):
    own, working = summariser(model), model.condense
    model.condense = lambda text, tokens: float(text)
    own.prepare(spoken(3), 40)
    assert "ValueError" in eventually(lambda: caplog.text)
    assert "Note" not in caplog.text
    model.condense = working
    assert own.summarise(spoken(3), 40)


def test_as_a_conversation_grows_past_the_limit_no_request_waits_for_a_summary(model, lexicon_folder):
    pruner, messages, summaries = Pruner(Shelf(), lexicon_folder, model), [SYSTEM, *history(90)], set()
    choice = SummariserChoice(kind="remote", model="chat")
    for end in range(2, len(messages), 2):
        plan = pruner.plan(*order(messages[:end], "acm", budget=5000, summariser=choice, summary_tokens=120)).plan
        summaries.update(note.summary.text for note in plan.notes)
        eventually(nothing_is_being_prepared)
    assert len(summaries) > 5
    assert threading.current_thread() not in model.threads
    assert len(model.read) <= len(summaries) + 2
