"""`winnow demo`: a long chat through a real gateway under each policy, drawn from what its audit log says."""

import os
import random
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import msgspec
import typer
import yaml

from gateway import jsonio
from gateway.audit.explanation import verdicts
from gateway.audit.record import Record
from gateway.audit.wording import percent
from gateway.cli.background import HOST, Gateway, running_gateway
from gateway.errors import WinnowError
from gateway.proxy.transports.demo import NEEDS_HEADER
from gateway.search.lexicon import load_lexicon

_CONFIG = "models: {demo: {provider: demo}}\n"
_LABELS = {"off": "without Winnow", "auto": "auto (default)", "dycp": "dycp", "acm": "acm", "recent": "newest only"}
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
# In columns.
_SCREEN = 80
_LABEL = 15
_BAR = 42
_SENT = "█"
_ABRIDGED = "░"
_DROPPED = "·"


@dataclass(frozen=True)
class Story:
    """A baker's first months, and two questions about them."""

    history: list[dict[str, str]]
    question: str
    answer: int
    """The index of the only message that answers it."""
    second_question: str
    second_answer: int


def demonstrate() -> None:
    story = _bakery()
    typer.echo("Starting a gateway with the built-in demo model...\n", err=True)
    with tempfile.TemporaryDirectory(prefix="winnow-demo-") as folder:
        # The gateway would build it while serving, and on a slow machine forward the first request whole meanwhile.
        load_lexicon(Path(folder) / "cache")
        with _gateway(Path(folder)) as gateway:
            sizes: dict[str, str] = {}
            for policy in _LABELS:
                budget = {"x-winnow-budget": sizes["auto"]} if policy == "recent" else {}
                sizes[policy] = _send(gateway, story, story.question, {"x-winnow-policy": policy, **budget})
            _send(gateway, story, story.second_question, {NEEDS_HEADER: str(story.second_answer)})
        lines = [line for path in sorted(Path(folder).glob("audit/*.jsonl")) for line in path.read_bytes().splitlines()]
    *records, asking = map(msgspec.json.Decoder(Record).decode, lines)
    typer.echo("\n".join(_screen(story, records, asking)))


def _bakery() -> Story:
    script = yaml.safe_load(Path(__file__).with_name("bakery.yaml").read_bytes())
    dice = random.Random(0)
    texts = []
    for week, exchange in enumerate(script["exchanges"], 1):
        texts += exchange
        for day in _DAYS:
            texts += [f"How did {day} of week {week} go?", _report(day, script["products"], dice)]
    history = [{"role": "system", "content": script["system"]}]
    history += [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]
    contents = [message["content"] for message in history]
    answer = next(index for index, content in enumerate(contents) if script["answer"] in content)
    first_report = contents.index("How did Monday of week 1 go?") + 1
    return Story(history, script["question"], answer, script["second_question"], first_report)


def _report(day: str, products: list[str], dice: random.Random) -> str:
    sold = {product: dice.randint(15, 70) for product in products}
    left = {product: dice.randint(0, 12) for product in products}
    best = max(sold, key=sold.__getitem__)
    worst = max(left, key=left.__getitem__)
    lines = [f"On {day} you sold {sum(sold.values())} items."]
    for name in products:
        lines.append(
            f"- {name}: {sold[name] + left[name]} were baked, {sold[name]} were sold and {left[name]} remained."
        )
    lines.append(f"The {best} did best. The {worst} did worst, so bake {left[worst] // 2} fewer of it next time.")
    return "\n".join(lines)


def _gateway(home: Path) -> AbstractContextManager[Gateway]:
    """Apart from the user's own settings, caches and audit log."""
    config = home / "config.yaml"
    config.write_text(_CONFIG)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WINNOW_")}
    return running_gateway(config, home, {**environment, "WINNOW_HOME": str(home)})


def _send(gateway: Gateway, story: Story, question: str, headers: dict[str, str]) -> str:
    """Returns how many tokens were forwarded."""
    body = jsonio.dumps({"model": "demo", "messages": [*story.history, {"role": "user", "content": question}]})
    with closing(HTTPConnection(HOST, gateway.port)) as connection:
        connection.request("POST", "/v1/chat/completions", body, {"content-type": "application/json", **headers})
        response = connection.getresponse()
        reply = response.read().decode()
    if response.status != 200:
        raise WinnowError(f"The demo's gateway answered {response.status}: {reply}")
    cause = response.headers["x-winnow-fallback"]
    if cause:
        raise WinnowError(f"The demo's gateway could not prune ({cause}). Try again.")
    return response.headers["x-winnow-tokens-out"]


def _screen(story: Story, records: list[Record], asking: Record) -> Iterator[str]:
    count = len(story.history) + 1
    yield f"A baker's chat with her assistant has grown to {count} messages. Now she asks:"
    yield _quoted(story.question)
    yield f"The answer is months back, in message #{story.answer} (▼)."
    yield f"{'':{_LABEL}}{'what the model is sent, oldest first':{_BAR}}{'':15}answer"
    yield f"{'':{_LABEL}}{' ' * _cell(story.answer, count) + '▼':{_BAR}} tokens  saved is there"
    yield from (_row(story, record) for record in records)
    yield f"{'':{_LABEL}}{_SENT} whole  {_ABRIDGED} in part, or abridged  {_DROPPED} dropped"
    yield "\nWhen no ranking could know what is needed, the model asks for it:"
    yield _quoted(story.second_question)
    yield from textwrap.wrap(_account_of(story, asking), _SCREEN)
    yield "\nTo use it, run `winnow serve` and change one line of your client:"
    yield '    OpenAI(base_url="http://127.0.0.1:8080/v1")'


def _account_of(story: Story, record: Record) -> str:
    if not record.asks:
        return f"This time the ranking found message #{story.second_answer} by itself."
    return (
        f"The demo's model, a script, saw that #{record.asked} was abridged and replied "
        f"<recall>{record.asked}</recall>. Winnow sent the request again with that message, in "
        f"{record.tokens_out:,} tokens of {record.tokens_in:,}. The client saw one answer."
    )


def _quoted(text: str) -> str:
    return typer.style(textwrap.fill(text, _SCREEN, initial_indent="    ", subsequent_indent="    "), fg="cyan")


def _cell(index: int, count: int) -> int:
    return index * _BAR // count


def _row(story: Story, record: Record) -> str:
    assert record.plan and record.policy
    messages = verdicts(record.plan)
    bar = ""
    for cell in range(_BAR):
        stretch = [message for message in messages if _cell(message.index, len(messages)) == cell]
        if all(message.whole for message in stretch):
            bar += _SENT
        else:
            bar += _DROPPED if all(message.fate == "dropped" for message in stretch) else _ABRIDGED
    saved = percent(record.tokens_saved, record.tokens_in)
    found = typer.style("yes", fg="green") if messages[story.answer].whole else typer.style("no", fg="red")
    return f"{_LABELS[record.policy]:{_LABEL}}{bar}{record.tokens_out:7,}{saved:>7} {found}"
