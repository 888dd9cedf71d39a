"""The commands that need no module of their own. Each imports what it needs when it runs."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import typer

ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", help="The configuration. Default: $WINNOW_CONFIG, ./config.yaml, or the shipped one."),
]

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
) -> None:
    """Run the gateway."""
    from gateway.proxy import workers as process

    process.serve(config, host, port, workers)


def check(
    models: Annotated[list[str] | None, typer.Argument(help="Model names to resolve. Default: every route.")] = None,
    config: ConfigPath = None,
) -> None:
    """Validate the configuration and its policies.

    It prints where each model goes, its window and price, and the size at which its pruning starts. It loads the
    models that its policies need, and calls no upstream.
    """
    from gateway.cli.overview import overview
    from gateway.config.settings import load_config

    typer.echo("\n\n".join(overview(load_config(config), models or [])))


def cache(
    action: Annotated[Literal["show", "clear"], typer.Argument(help="What to do.")] = "show",
    config: ConfigPath = None,
) -> None:
    """Show or clear the stored embeddings, summaries and plans. The audit log is not touched."""
    from contextlib import closing

    from gateway.config.settings import home, load_config
    from gateway.state.opening import open_backend

    with closing(open_backend(load_config(config).store, home())) as backend:
        if action == "clear":
            backend.clear()
            print(f"Cleared the cache in {backend.place}. A running gateway keeps what it has in memory.")
            return
        counts, sizes = Counter[str](), Counter[str]()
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
    budget: Annotated[str | None, typer.Option(help="The most prompt tokens to forward, such as 8k.")] = None,
    config: ConfigPath = None,
) -> None:
    """Print a request as Winnow would forward it, and a summary on standard error."""
    from gateway import jsonio
    from gateway.audit.explanation import tally, verdicts
    from gateway.audit.record import outline
    from gateway.audit.wording import saving
    from gateway.config.settings import load_config
    from gateway.errors import InvalidRequest
    from gateway.replay.terms import Terms, forgetful_pruner, named_policy
    from gateway.replay.transcripts import NO_MODEL, read_entries

    settings, entries = load_config(config), read_entries(file)
    each_terms = [Terms.of(settings, model or entry.model or NO_MODEL, budget) for entry in entries]
    policies = {name: named_policy(settings, name) for name in {policy or each.target.policy for each in each_terms}}
    with forgetful_pruner(settings, policies.values()) as pruner:
        for entry, terms in zip(entries, each_terms, strict=True):
            chosen = policies[policy or terms.target.policy]
            try:
                pruned = pruner.plan(entry.request, terms.options(chosen, time=0))
            except InvalidRequest as error:
                raise InvalidRequest(f"{entry.place}: {error}") from None
            pruner.settle(pruned, None)
            fields = jsonio.split_object(entry.wire.render(entry.request, pruned.rewrite, entry.request.model, False))
            if not entry.model:
                del fields["model"]
            typer.echo(bytes(fields["messages"]) if entry.form == "list" else jsonio.join_object(fields))
            conversation, plan = pruned.conversation, pruned.plan
            messages = tally(verdicts(outline(conversation, plan)))
            summary = f"{chosen.name}: {saving(conversation.total, plan.tokens)}; messages: {messages}; {plan.reason}"
            typer.echo(summary, err=True)


def replay(
    files: Annotated[
        list[Path],
        typer.Argument(help="Request logs or message lists, in JSON or JSON Lines, or a ChatGPT export."),
    ],
    model: Annotated[
        str | None,
        typer.Option(help=f"Whose prices and window apply. Default: each request's own, else {DEFAULT_MODEL}."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(help="A policy's name or file; may be repeated. Default: the route's own and the light ones."),
    ] = None,
    budget: Annotated[str | None, typer.Option(help="The most prompt tokens to forward, such as 8k.")] = None,
    gap: Annotated[
        float | None, typer.Option(min=0, help="Seconds between turns. Default: the file's times, else 30.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    config: ConfigPath = None,
) -> None:
    """Show what each policy would save on your own conversations. Nothing is sent anywhere."""
    import json
    from dataclasses import asdict

    from rich.console import Console
    from rich.progress import Progress

    from gateway.config.settings import load_config
    from gateway.replay.engine import Outcome, as_text, chosen_policies, turns
    from gateway.replay.terms import Terms, forgetful_pruner
    from gateway.replay.transcripts import read_entries

    settings = load_config(config)
    entries = [(entry, model or entry.model or DEFAULT_MODEL) for file in files for entry in read_entries(file)]
    terms = {name: Terms.of(settings, name, budget) for name in dict.fromkeys(name for _, name in entries)}
    policies = chosen_policies(settings, [name for names in policy or () for name in names.split(",")], terms.values())
    requests = list(turns(((entry, terms[name]) for entry, name in entries), gap))
    outcomes, console = [Outcome(each.name) for each in policies], Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4)
    with forgetful_pruner(settings, policies) as pruner, progress:
        # Turn by turn for all the policies, so that a message is analysed once and is still in memory for the next.
        for turn in progress.track(requests, description="Replaying"):
            for outcome, each in zip(outcomes, policies, strict=True):
                outcome.add(pruner, each, turn)
    if as_json:
        typer.echo(json.dumps({"models": list(terms), "policies": list(map(asdict, outcomes))}, indent=2))
    else:
        typer.echo(as_text(outcomes, terms.values()))
