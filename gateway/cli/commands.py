"""The commands that need no module of their own. Each imports what it needs when it runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from gateway.replay.files import Corpus

ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", help="The configuration. Default: $WINNOW_CONFIG, ./config.yaml, or the shipped one."),
]
Conversations = Annotated[
    list[Path] | None,
    typer.Argument(
        help="Files or folders of conversations; - for standard input. Default: Claude Code's and Codex's sessions."
    ),
]
Budget = Annotated[str | None, typer.Option(help="The most prompt tokens to forward, such as 8k.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

DEFAULT_MODEL = "gpt-5"
_KINDS = {
    "static": "message indexes",
    "plan": "plans",
    "vector": "embeddings",
    "summary": "summaries",
    "response": "response ids",
}


def wrap(
    command: Annotated[list[str], typer.Argument(metavar="CLIENT [ARGS]...", help="The program, and its arguments.")],
    config: Annotated[
        Path | None, typer.Option("--config", help="The configuration. Default: $WINNOW_CONFIG, or the shipped one.")
    ] = None,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Forward every request whole, and show what pruning would have saved.")
    ] = False,
) -> None:
    """Run a coding agent through Winnow, and show what was saved.

    CLIENT is claude, codex, opencode or aider. It keeps its own login or key and its own upstream, and none of its
    files is changed. Any other command, as in `winnow wrap -- python app.py`, is given OPENAI_BASE_URL and
    ANTHROPIC_BASE_URL. The exit status is the client's.
    """
    from gateway.cli import wrapping

    # No agent has such an option, and to pass it on would prune a session that was meant to go whole.
    if command[1:2] == ["--shadow"]:
        del command[1]
        shadow = True
    wrapping.wrap(command, config, shadow)


def serve(
    config: ConfigPath = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    workers: Annotated[int, typer.Option(min=1, max=256, help="How many processes answer requests.")] = 1,
    keys_file: Annotated[Path | None, typer.Option(help="A file of NAME=VALUE lines, read again on SIGHUP.")] = None,
) -> None:
    """Run the gateway."""
    from gateway.proxy import workers as process

    process.serve(config, keys_file, host, port, workers)


def demo() -> None:
    """Show what Winnow does to a long conversation.

    It starts a gateway of its own with the built-in demo model. It needs no key and no network, and leaves nothing
    behind.
    """
    from gateway.cli.demo import demonstrate

    demonstrate()


def check(
    models: Annotated[list[str] | None, typer.Argument(help="Model names to resolve. Default: every route.")] = None,
    config: ConfigPath = None,
) -> None:
    """Validate the configuration and its policies.

    It prints where each model goes, its window and price, and the size at which its pruning starts. It loads the
    models that its policies need, and calls no upstream.
    """
    from gateway.cli.check import describe_config
    from gateway.config.settings import load_config

    typer.echo("\n\n".join(describe_config(load_config(config), models or [])))


def cache(
    action: Annotated[Literal["show", "clear"], typer.Argument(help="What to do.")] = "show",
    config: ConfigPath = None,
) -> None:
    """Show or clear the stored embeddings, summaries and plans. The audit log is not touched."""
    from contextlib import closing

    from gateway.config.settings import home, load_config
    from gateway.state.store import open_backend

    with closing(open_backend(load_config(config).store, home())) as backend:
        if action == "clear":
            backend.clear()
            print(f"Cleared the cache in {backend.place}. A running gateway keeps what it has in memory.")
            return
        counts = Counter[str]()
        sizes = Counter[str]()
        for key, size in backend.sizes():
            kind = next((name for prefix, name in _KINDS.items() if key.startswith(prefix)), "other")
            counts[kind] += 1
            sizes[kind] += size
    print(f"The cache in {backend.place} {'holds:' if counts else 'is empty.'}")
    for kind, size in sizes.most_common():
        print(f"  {kind:<16}{counts[kind]:>12,}{size / 1e6:>10.2f} MB")


def prune(
    file: Annotated[Path, typer.Argument(help="A request or a list of messages, as JSON; - for standard input.")],
    model: Annotated[str | None, typer.Option(help="Whose route and window apply. Default: the request's.")] = None,
    policy: Annotated[str | None, typer.Option(help="A policy's name or file. Default: the route's.")] = None,
    budget: Budget = None,
    config: ConfigPath = None,
) -> None:
    """Print a request as Winnow would forward it, and a summary on standard error."""
    from gateway import jsonio
    from gateway.audit.explanation import tally, verdicts
    from gateway.audit.record import pack_plan
    from gateway.audit.wording import saving
    from gateway.config.settings import load_config
    from gateway.errors import InvalidRequest
    from gateway.replay.engine import Destination, forgetful_pruner, named_policy
    from gateway.replay.files import read_snapshots
    from gateway.replay.transcripts import NO_MODEL

    settings = load_config(config)
    snapshots = read_snapshots(file)
    destinations = [Destination.of(settings, model or each.whole.model or NO_MODEL, budget) for each in snapshots]
    names = [policy or destination.target.policy for destination in destinations]
    policies = {name: named_policy(settings, name) for name in set(names)}
    with forgetful_pruner(settings, policies.values()) as pruner:
        for snapshot, destination, name in zip(snapshots, destinations, names, strict=True):
            saved = snapshot.whole
            request = snapshot.parse()
            try:
                pruned = pruner.plan(request, destination.options(policies[name], time=0, answers_asks=False))
            except InvalidRequest as error:
                raise InvalidRequest(f"{saved.place}: {error}") from None
            pruner.settle(pruned, None)
            fields = jsonio.split_object(saved.wire.render(request, pruned.rewrite, request.model, False))
            if not saved.model:
                del fields["model"]
            is_list = isinstance(snapshot.original, list)
            typer.echo(bytes(fields["messages"]) if is_list else jsonio.join_object(fields))
            tokens = saving(pruned.conversation.total, pruned.plan.tokens)
            messages = tally(verdicts(pack_plan(pruned.conversation, pruned.plan)))
            typer.echo(f"{policies[name].name}: {tokens}; messages: {messages}; {pruned.plan.reason}", err=True)


def replay(
    files: Conversations = None,
    model: Annotated[
        str | None,
        typer.Option(help=f"Whose prices and window apply. Default: each request's own, else {DEFAULT_MODEL}."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="A policy's name or file; may be repeated. Default: the route's own, and for chats the light ones."
        ),
    ] = None,
    budget: Budget = None,
    gap: Annotated[
        float | None, typer.Option(min=0, help="Seconds between turns. Default: the file's times, else 30.")
    ] = None,
    as_json: AsJson = False,
    config: ConfigPath = None,
) -> None:
    """Show what Winnow would have saved on your own conversations. Nothing is sent anywhere."""
    import json

    from gateway.config.settings import load_config
    from gateway.replay import savings

    settings = load_config(config)
    corpus = load_corpus(files or [], timed=gap is None)
    policies = [name for names in policy or () for name in names.split(",")]
    choices = savings.Choices(model, DEFAULT_MODEL, policies, budget, gap)
    with progress_bar("Replaying", len(corpus.requests)) as advance:
        found = savings.measure(settings, corpus, choices, advance)
    typer.echo(json.dumps(savings.as_json(found), indent=2) if as_json else savings.as_text(found))


def load_corpus(places: list[Path], timed: bool = True) -> "Corpus":
    from gateway.audit.wording import counted, printable
    from gateway.replay.files import find_files, read_corpus

    paths = find_files(places)
    with progress_bar("Reading", len(paths)) as advance:
        corpus = read_corpus(paths, places, timed, advance)
    if corpus.problems:
        skipped = counted(len(corpus.problems), "unreadable record")
        typer.echo(f"Skipped {skipped}. The first: {printable(corpus.problems[0])}", err=True)
    return corpus


@contextmanager
def progress_bar(label: str, steps: int) -> Iterator[Callable[..., None]]:
    """A bar on standard error, if that is a terminal. Gives the function that advances it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4) as progress:
        task = progress.add_task(label, total=steps)
        yield lambda steps=1: progress.advance(task, steps)
