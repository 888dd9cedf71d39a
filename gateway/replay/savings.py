"""`winnow replay`: what each policy would have saved on a corpus, as a table or as JSON."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path

from gateway.audit.wording import UNKNOWN, counted, dollars, money_saved, percent, printable, table
from gateway.config.policy import Policy
from gateway.config.settings import Config, home
from gateway.errors import InvalidRequest
from gateway.pruner import Pruner
from gateway.replay.engine import Destination, PolicyOutcome, calls_upstream, named_policy, replay, turns
from gateway.replay.files import Corpus
from gateway.replay.transcripts import SavedRequest, Transcript
from gateway.search.lexicon import load_lexicon

LIGHT_POLICIES = ("auto", "dycp", "acm", "recent")
# A further process takes a second or two to start, which pays from about this many requests.
REQUESTS_PER_PROCESS = 500
_MOST_PROCESSES = 6
_EDIT_COLUMNS = ("edits in view", "re-reads")
_DERIVED = ("bill", "bill_without", "saved", "saved_share", "edits_in_view")


@dataclass(frozen=True)
class Savings:
    corpus: Corpus
    destinations: Sequence[Destination]
    outcomes: Sequence[PolicyOutcome]
    """That of `off` comes first."""

    @property
    def measured_requests(self) -> int:
        """Those whose tokens the provider itself counted."""
        return len([saved for saved in self.corpus.requests if saved.usage and not saved.repeated])


@dataclass(frozen=True)
class Choices:
    """The command's options."""

    model: str | None
    default_model: str
    policies: Sequence[str]
    budget: str | None
    gap: float | None

    def model_of(self, saved: SavedRequest) -> str:
        return self.model or saved.model or self.default_model


@dataclass(frozen=True)
class _Replayer:
    """What it takes to replay a conversation, in this process or in another."""

    choices: Choices
    destinations: Mapping[str, Destination]
    policies: Sequence[Policy]

    def __call__(self, transcript: Transcript) -> list[PolicyOutcome]:
        pruner = _pruner(home() / "cache")
        conversation = turns(pruner, transcript, self._destination, self.choices.gap)
        return replay(pruner, conversation, self.policies)

    def _destination(self, saved: SavedRequest) -> Destination:
        return self.destinations[self.choices.model_of(saved)]


@lru_cache(maxsize=1)
def _pruner(folder: Path) -> Pruner:
    """One for the process. It has no store, so a run leaves no trace of the conversations."""
    return Pruner(None, folder)


def measure(config: Config, corpus: Corpus, choices: Choices, advance: Callable[[int], object]) -> Savings:
    """`advance` is told how many more requests are done."""
    names = dict.fromkeys(map(choices.model_of, corpus.requests))
    destinations = {name: Destination.of(config, name, choices.budget) for name in names}
    policies = _policies(config, corpus, choices.policies, destinations.values())
    replayer = _Replayer(choices, destinations, policies)
    # The longest first, so that the processes finish together.
    transcripts = sorted(corpus.transcripts, key=lambda transcript: -len(transcript.requests))
    totals = [PolicyOutcome(policy.name) for policy in policies]
    with _mapping(_processes(corpus, policies)) as each:
        for transcript, outcomes in zip(transcripts, each(replayer, transcripts), strict=True):
            for total, outcome in zip(totals, outcomes, strict=True):
                total.add(outcome)
            advance(len(transcript.requests))
    return Savings(corpus, list(destinations.values()), totals)


def _processes(corpus: Corpus, policies: Sequence[Policy]) -> int:
    """A neural model is too large to load in each."""
    if not all(policy.light for policy in policies):
        return 1
    worthwhile = len(corpus.requests) // REQUESTS_PER_PROCESS
    return min(worthwhile, len(corpus.transcripts), os.cpu_count() or 1, _MOST_PROCESSES)


@contextmanager
def _mapping(processes: int) -> Iterator[Callable[[_Replayer, Sequence[Transcript]], Iterable[list[PolicyOutcome]]]]:
    if processes <= 1:
        yield map
        return
    # Otherwise each process would build it.
    load_lexicon(home() / "cache")
    # Ctrl+C reaches every process, and this one alone is to act on it.
    pool = ProcessPoolExecutor(processes, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _policies(
    config: Config, corpus: Corpus, asked: Sequence[str], destinations: Iterable[Destination]
) -> list[Policy]:
    """`off` comes first, as what the others are compared with."""
    names = list(asked)
    if not names:
        routes_own = [config.policy(destination.target.policy) for destination in destinations]
        names = [policy.name for policy in routes_own if not calls_upstream(policy)]
        # The other policies are made for chats.
        only_agents = all(transcript.agent for transcript in corpus.transcripts)
        names += ["auto"] if only_agents else LIGHT_POLICIES
    policies = [named_policy(config, name) for name in ("off", *names)]
    for policy in policies:
        if calls_upstream(policy):
            raise InvalidRequest(
                f"policy '{policy.name}' uses a remote model, and replay sends nothing; choose another"
            )
    return list({policy.fingerprint: policy for policy in policies}.values())


def as_json(savings: Savings) -> dict[str, object]:
    corpus = savings.corpus
    policies = [asdict(each) | {name: getattr(each, name) for name in _DERIVED} for each in savings.outcomes]
    return {
        "models": [destination.target.name for destination in savings.destinations],
        "files": corpus.files,
        "conversations": len(corpus.transcripts),
        "measured_requests": savings.measured_requests,
        "unreadable_records": len(corpus.problems),
        "policies": policies,
    }


def as_text(savings: Savings) -> str:
    heading = [_sources(savings.corpus), counted(savings.outcomes[0].requests, "request")]
    heading += map(_described, savings.destinations)
    rows = [_row(outcome) for outcome in savings.outcomes]
    columns = [name for name in rows[0] if savings.outcomes[0].edits or name not in _EDIT_COLUMNS]
    cells = [[row[name] for name in columns] for row in rows]
    grid = table([columns, *cells], "<".ljust(len(columns), ">"))
    return "\n\n".join(["\n".join(map(printable, heading)), grid, "\n".join(_notes(savings))])


def _sources(corpus: Corpus) -> str:
    agents = sorted({transcript.agent for transcript in corpus.transcripts if transcript.agent})
    words = f"{counted(len(corpus.transcripts), 'conversation')} in {counted(corpus.files, 'file')}"
    return f"{words}, with sessions of {' and '.join(agents)}" if agents else words


def _described(destination: Destination) -> str:
    model = destination.model
    parts = [f"price {UNKNOWN}" if model.price is None else f"${model.price:g} a million input tokens"]
    if model.price:
        parts.append(f"cached reads at {model.cache.read:.2g} of that" if model.cache else "no prompt cache")
    limit = model.max_input or model.window
    parts.append(f"window {limit:,}" if limit else f"window {UNKNOWN}")
    if destination.budget:
        parts.append(f"budget {destination.budget:,}")
    return f"{destination.target.name}: {', '.join(parts)}"


def _row(outcome: PolicyOutcome) -> dict[str, str]:
    return {
        "policy": outcome.policy,
        "tokens sent": f"{outcome.tokens_out:,}",
        "tokens saved": percent(outcome.tokens_in - outcome.tokens_out, outcome.tokens_in),
        "bill": dollars(outcome.bill, estimated=True),
        "saved": money_saved(outcome.saved, outcome.bill_without),
        "edits in view": percent(outcome.edits_in_view),
        "re-reads": f"{outcome.rereads:,}",
        "too long": f"{outcome.too_long:,}",
    }


def _notes(savings: Savings) -> list[str]:
    off = savings.outcomes[0]
    notes = ["Bills are estimates at list prices, output included and net of prompt caching."]
    if savings.measured_requests:
        notes.append(f"The log has the provider's own counts for {counted(savings.measured_requests, 'request')}.")
    for destination in savings.destinations:
        if destination.model.price and destination.model.output_price is None:
            name = printable(destination.target.name)
            notes.append(f"The output price of {name} is {UNKNOWN}, so its bill is of input only.")
    if off.edits:
        notes.append(
            f"Edits in view: of {counted(off.edits, 'edit')}, those whose text the model would still have seen. "
            "The others are charged for reading it again."
        )
    if any(outcome.too_long for outcome in savings.outcomes):
        notes.append("Too long: requests that do not fit the model's window, or cannot be cut to the budget.")
    if off.unpriced_requests:
        notes.append(f"The price of {counted(off.unpriced_requests, 'request')} is {UNKNOWN}: name another --model.")
    return notes
