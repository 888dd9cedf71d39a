import os
import shutil
from importlib.util import find_spec

import pytest

from gateway.pruner import Pruner
from gateway.search.lexicon import load_lexicon
from gateway.state.memory import NoStore


def pytest_configure():
    """A developer's own keys, store and data folder must neither change a test nor be changed by one."""
    for name in [name for name in os.environ if name.startswith("WINNOW_")]:
        del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def default_home(tmp_path_factory):
    os.environ["WINNOW_HOME"] = str(tmp_path_factory.mktemp("default-home"))


def need(present, reason):
    """Skips on a user's machine, and fails in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return present


def need_program(name):
    return need(shutil.which(name), f"needs {name} on the PATH")


def need_module(name, extra):
    need(find_spec(name), f"needs the `{extra}` extra")


@pytest.fixture(scope="session")
def lexicon_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lexicon")
    load_lexicon(folder)
    return folder


@pytest.fixture
def pruner(lexicon_folder):
    return Pruner(NoStore(), lexicon_folder)


@pytest.fixture(scope="session")
def new_home(tmp_path_factory, lexicon_folder):
    """Makes a WINNOW_HOME that already has the lexicon, which takes seconds to build."""

    def make():
        home = tmp_path_factory.mktemp("home")
        shutil.copytree(lexicon_folder, home / "cache", copy_function=os.link)
        return home

    return make


@pytest.fixture
def home(new_home):
    return new_home()
