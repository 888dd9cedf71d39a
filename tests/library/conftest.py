import pytest

import winnow


@pytest.fixture(scope="module", autouse=True)
def library_home(new_home):
    """With the lexicon already built."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WINNOW_HOME", str(new_home()))
        yield


@pytest.fixture
def pruner():
    return winnow.Pruner()


@pytest.fixture
def recording():
    """A Pruner's class that keeps the bill of each report."""

    class Recording(winnow.Pruner):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.bills = []

        def report(self, result, reply):
            self.bills.append(super().report(result, reply))
            return self.bills[-1]

    return Recording
