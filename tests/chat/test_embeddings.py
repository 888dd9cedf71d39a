"""A message is embedded once, whatever the conversation, and a restart loses nothing."""

from contextlib import contextmanager

import pytest

from gateway.apis import CHAT
from gateway.config.policy import load_policy
from gateway.config.settings import StoreSettings
from gateway.models.model import Model
from gateway.pruner import Options, Pruner
from gateway.state.store import open_store
from harness.conversations import SYSTEM, assistant, chat, user
from tests.chat.asking import body


class Watched:
    """The real store. An embedding is stored each time that it is computed, so its writes count the work done."""

    def __init__(self, store):
        self._store, self.written = store, []

    def get(self, keys):
        return self._store.get(keys)

    def put(self, items, ttl=None):
        self.written += items
        self._store.put(items, ttl)


@pytest.fixture
def started(home):
    @contextmanager
    def start():
        store = open_store(StoreSettings(redis_url=None), home)
        watched = Watched(store)
        pruner = Pruner(watched, home / "cache")

        def prune(messages):
            """What is kept and each score, and how many messages were embedded for it."""
            watched.written.clear()
            plan = pruner.plan(CHAT.parse(body(messages)), Options(load_policy("dycp", home), Model(cache=None))).plan
            return (plan.kept, list(plan.scores)), len(watched.written)

        try:
            yield prune
        finally:
            store.close()

    return start


def test_only_messages_never_seen_before_are_embedded(started):
    messages = chat(60)
    with started() as prune:
        assert prune(messages)[1] == len(messages)
        assert prune(messages)[1] == 0
        assert prune([*messages, assistant("Marguerite."), user("Thank you.")])[1] == 2
        assert prune([SYSTEM, user("An edited opening."), *messages[2:]])[1] == 1


def test_after_a_restart_nothing_is_embedded_again_and_the_plan_is_the_same(started):
    with started() as prune:
        before, _ = prune(chat(60))
    with started() as prune:
        assert prune(chat(60)) == (before, 0)
