"""A model whose answers depend on what it was sent, and a configuration that routes to it."""

import json
import re
from itertools import count

import pytest
import yaml

from harness.upstreams import answering, chat_upstream, text_of
from tests.replay.conftest import user_home

__all__ = ["user_home"]

_WORDINGS = ["It is {}.", "The code is {}.", "Try {}.", "That would be {}.", "Use {}."]
_calls = count()


async def locker_model(request):
    """It knows a locker's code only from its prompt, and asks for it where it may. Its wording varies."""
    received = request["received"]
    last = text_of(received.messages[-1])
    if last.startswith("{") and "reference" in last:
        return await answering(_judgement(json.loads(last)))(request)
    locker = (re.findall(r"What opens locker (\d+)\?", received.text) or ["none"])[-1]
    known = re.search(rf"(?:Locker {locker} has the code|Sesame{locker}:) (\d+)", received.text)
    if known:
        return await answering(_WORDINGS[next(_calls) % len(_WORDINGS)].format(known[1]))(request)
    label = re.search(rf"#(\d+) assistant: Report {locker}\b", received.text)
    return await answering(f"<recall>{label[1]}</recall>" if label else "I have no idea. <b>Sorry</b>")(request)


def _judgement(material):
    wanted = re.findall(r"\d+", material["reference"])
    same = {label: re.findall(r"\d+", material[label]) == wanted for label in "AB"}
    verdicts = {
        label: {"as_good": good, "reason": "" if good else "It lacks the code."} for label, good in same.items()
    }
    return f"Here it is:\n```json\n{json.dumps(verdicts)}\n```"


@pytest.fixture(scope="module")
def upstream():
    with chat_upstream(locker_model) as upstream:
        yield upstream


@pytest.fixture
def routes(home, upstream, monkeypatch):
    """Call it with any further routes. Every model is at a stand-in."""

    def write(**more):
        models = {
            "m": {"price": {"input": 2, "output": 10}, "shadow": True},
            "gpt-cached": {"price": {"input": 2, "cache_read": 0.2, "output": 10}},
            "unpriced": {},
            **more,
        }
        config = {"defaults": {"base_url": upstream.url, "context_window": 200_000}, "models": models}
        (home / "config.yaml").write_text(yaml.safe_dump(config))
        return config

    monkeypatch.setenv("WINNOW_HOME", str(home))
    monkeypatch.setenv("WINNOW_CONFIG", str(home / "config.yaml"))
    upstream.reset()
    write()
    return write
