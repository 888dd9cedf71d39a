from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import ConfigPath

DEFAULT_MODEL = "gpt-5"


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
