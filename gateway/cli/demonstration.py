"""`winnow demo`: one request through a real gateway under each policy, drawn from what its audit log says."""

import os
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from http.client import HTTPConnection
from pathlib import Path

import msgspec
import typer

from gateway import jsonio
from gateway.audit.record import Record, unpack_ranges
from gateway.audit.wording import percent
from gateway.cli.background import HOST, Gateway, running_gateway
from gateway.cli.bakery import Story, bakery
from gateway.errors import WinnowError
from gateway.search.lexicon import load_lexicon

_CONFIG = "models: {demo: {provider: demo}}\n"
_LABELS = {"off": "without Winnow", "auto": "auto (default)", "dycp": "dycp", "acm": "acm", "recent": "newest only"}
_SCREEN, _LABEL, _BAR = 80, 15, 42
_SENT, _SUMMARISED, _DROPPED = "█", "░", "·"


def demonstrate() -> None:
    story = bakery()
    typer.echo("Starting a gateway with the built-in demo model...\n", err=True)
    with tempfile.TemporaryDirectory(prefix="winnow-demo-") as folder:
        # The gateway would build it while serving, and on a slow machine forward the first request whole meanwhile.
        load_lexicon(Path(folder) / "cache")
        with _gateway(Path(folder)) as gateway:
            sizes = {policy: _ask(gateway.port, story, policy) for policy in _LABELS if policy != "recent"}
            _ask(gateway.port, story, "recent", budget=sizes["auto"])
        lines = [line for path in Path(folder).glob("audit/*.jsonl") for line in path.read_bytes().splitlines()]
    records = {record.policy: record for record in map(msgspec.json.Decoder(Record).decode, lines)}
    typer.echo("\n".join(_screen(story, [records[policy] for policy in _LABELS])))


def _gateway(home: Path) -> AbstractContextManager[Gateway]:
    """Apart from the user's own settings, caches and audit log."""
    config = home / "config.yaml"
    config.write_text(_CONFIG)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WINNOW_")}
    return running_gateway(config, home, {**environment, "WINNOW_HOME": str(home)})


def _ask(port: int, story: Story, policy: str, budget: int | None = None) -> int:
    """Returns how many tokens were forwarded."""
    headers = {"content-type": "application/json", "x-winnow-policy": policy}
    if budget:
        headers["x-winnow-budget"] = str(budget)
    body = jsonio.dumps({"model": "demo", "messages": story.messages})
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("POST", "/v1/chat/completions", body, headers)
        response = connection.getresponse()
        reply = response.read().decode()
    if response.status != 200:
        raise WinnowError(f"The demo's gateway answered {response.status}: {reply}")
    if cause := response.headers["x-winnow-fallback"]:
        raise WinnowError(f"The demo's gateway could not prune under {policy} ({cause}). Try again.")
    return int(response.headers["x-winnow-tokens-out"])


def _screen(story: Story, records: list[Record]) -> Iterator[str]:
    count = len(story.messages)
    yield f"A baker's chat with her assistant has grown to {count} messages. Now she asks:"
    yield _quoted(story.messages[-1]["content"])
    yield f"The answer is months back, in message {story.answer + 1} (▼):"
    yield _quoted(story.messages[story.answer]["content"])
    yield f"\n{'':{_LABEL}}{'what the model is sent, oldest first':{_BAR}}{'':15}answer"
    yield f"{'':{_LABEL}}{' ' * _cell(story.answer, count) + '▼':{_BAR}} tokens  saved is there"
    yield from (_row(story, record) for record in records)
    yield f"{'':{_LABEL}}{_SENT} has messages sent  {_SUMMARISED} summary or names  {_DROPPED} dropped"
    yield '\n"newest only" is what most clients do, here given as many tokens as auto.'
    yield "\nTo use it, run `winnow serve` and change one line of your client:"
    yield '    OpenAI(base_url="http://127.0.0.1:8080/v1")'


def _quoted(text: str) -> str:
    return typer.style(textwrap.fill(text, _SCREEN, initial_indent="    ", subsequent_indent="    "), fg="cyan")


def _cell(index: int, count: int) -> int:
    return index * _BAR // count


def _row(story: Story, record: Record) -> str:
    assert record.plan and record.policy
    sent = unpack_ranges(f"{record.plan.kept},{record.plan.recalled}")
    bar = [_DROPPED] * _BAR
    for mark, indexes in (
        (_SUMMARISED, unpack_ranges(f"{record.plan.listed},{record.plan.summarised}")),
        (_SENT, sent),
    ):
        for index in indexes:
            bar[_cell(index, len(story.messages))] = mark
    saved = percent(record.tokens_saved, record.tokens_in)
    found = typer.style("yes", fg="green") if story.answer in sent else typer.style("no", fg="red")
    return f"{_LABELS[record.policy]:{_LABEL}}{''.join(bar)}{record.tokens_out:7,}{saved:>7} {found}"
