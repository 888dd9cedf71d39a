import pytest

from gateway.pruner import Pruner
from gateway.state.memory import NoStore
from tests.auto.driving import CACHED, UNCACHED, Client


@pytest.fixture(scope="session")
def shared_pruner(lexicon_folder):
    """It analyses the filler once. Clients are kept apart by their scopes."""
    return Pruner(NoStore(), lexicon_folder)


@pytest.fixture
def new_client(shared_pruner, request):
    def make(model=UNCACHED, name="", **options):
        return Client(shared_pruner, model, scope=f"{request.node.nodeid}{name}".encode(), **options)

    return make


@pytest.fixture(params=[UNCACHED, CACHED], ids=["uncached", "cached"])
def model(request):
    return request.param


@pytest.fixture
def client(new_client, model):
    return new_client(model)
