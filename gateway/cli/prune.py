from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import ConfigPath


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
