"""`winnow verify`, from the options to the report. It imports what it needs when it runs."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.commands import AsJson, Budget, ConfigPath, Conversations, load_corpus, progress_bar
from gateway.errors import InvalidRequest, WinnowError

if TYPE_CHECKING:
    from gateway.config.settings import Config
    from gateway.replay.engine import Destination
    from gateway.verify.samples import Sample
    from gateway.verify.trial import Trial

USUAL_MAX_OUTPUT = 4096


def verify(
    model: Annotated[str, typer.Option(help="The model that answers, through its route.")],
    files: Conversations = None,
    policy: Annotated[str | None, typer.Option(help="A policy's name or file. Default: the route's.")] = None,
    budget: Budget = None,
    judge: Annotated[str | None, typer.Option(help="The model that compares answers. Default: the same.")] = None,
    sample: Annotated[int, typer.Option(min=1, help="How many turns to have answered.")] = 50,
    max_cost: Annotated[float | None, typer.Option(min=0, help="The most dollars that this run may spend.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Spend without asking.")] = False,
    max_output: Annotated[
        int | None, typer.Option(min=16, help="The most tokens in an answer. Default: 4096, or 1/8 of the window.")
    ] = None,
    api_key_env: Annotated[
        str | None,
        typer.Option(help="The variable with the model's key. Default: the route's, or the provider's usual."),
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=64, help="How many calls are made at once.")] = 4,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the report as a page.")] = None,
    config: ConfigPath = None,
) -> None:
    """Measure whether a model answers your conversations as well when they are pruned.

    It sends sampled turns to the model, whole and pruned, which costs money. It shows an estimate and asks first.
    """
    import json

    from gateway.cli.background import running_gateway
    from gateway.config.settings import home, load_config
    from gateway.replay import savings
    from gateway.replay.engine import calls_upstream, forgetful_pruner, named_policy
    from gateway.verify import findings
    from gateway.verify.client import connect, private_setup
    from gateway.verify.samples import Sampler
    from gateway.verify.trial import Journal, Purse, Trial

    settings = load_config(config)
    answering = _destination(settings, model, budget, api_key_env)
    judging = _destination(settings, judge, None, None) if judge and judge != model else answering
    reference = policy or answering.target.policy
    chosen = named_policy(settings, reference)
    if calls_upstream(chosen):
        raise InvalidRequest(f"policy '{chosen.name}' uses a remote model, whose cost cannot be estimated beforehand")
    if html and not html.parent.is_dir():
        raise InvalidRequest(f"--html: there is no folder {html.parent}")
    corpus = load_corpus(files or [])
    limit = max_output or _usual_output(answering)
    journal = Journal(home() / "verify")
    trial = Trial(answering, judging, chosen, limit, _usual_output(judging), journal, Purse(max_cost))
    routes = {each.target.name: each.target for each in (answering, judging)}
    with private_setup(routes, [chosen]) as setup:
        patient = setup.policy(chosen.name)
        with forgetful_pruner(settings, [patient]) as pruner, progress_bar("Planning", len(corpus.requests)) as advance:
            samples, population = Sampler(pruner, answering, patient, limit, advance).draw(corpus, sample)
        results = []
        replayed = None
        if samples:
            samples = _agreed(trial, samples, max_cost, yes)
            journal.prepare()
            with connect(setup, running_gateway) as client, progress_bar("Answering", len(samples)) as advance:
                results = trial.run(client, samples, concurrency, advance)
            with progress_bar("Replaying", len(corpus.requests)) as advance:
                choices = savings.Choices(model, model, [reference], budget, gap=None)
                replayed = savings.measure(settings, corpus, choices, advance).outcomes[-1]
    found = findings.findings(trial, population, results, replayed)
    if not found.samples and found.dropped.keys() == {"failed"}:
        raise WinnowError(f"no sample was answered. The first failure: {found.first_failure}")
    typer.echo(json.dumps(asdict(found), indent=2) if as_json else findings.as_text(found))
    if html:
        try:
            html.write_text(findings.as_html(found), encoding="utf-8", errors="replace")
        except OSError as error:
            raise InvalidRequest(f"{html}: {error.strerror}") from None


def _destination(config: "Config", model: str, budget: str | None, key_variable: str | None) -> "Destination":
    """A route may rely on its callers' keys. Then the provider's usual variable stands in, for that provider alone."""
    from gateway.config.routes import DEMO, local_url, provider_of
    from gateway.replay.engine import Destination

    target = config.target(model)
    variable = key_variable or target.api_key_env
    provider = provider_of(target)
    # With both, the route speaks a provider's API to some other host, which must not get that provider's key.
    elsewhere = bool(target.provider and target.base_url) or local_url(target) is not None
    if not variable and provider not in (None, DEMO) and not (elsewhere or target.holds_key):
        variable = f"{provider}_API_KEY".upper()
        if not os.environ.get(variable):
            raise InvalidRequest(f"{model} needs a key. Set {variable}, or name another variable with --api-key-env.")
    if variable and not os.environ.get(variable):
        # Its name is not repeated, since users give the key itself by mistake.
        raise InvalidRequest(f"the variable that is named for the key of {model} is not set")
    target = target.model_copy(update={"api_key_env": variable, "upstream_model": target.model, "budget": None})
    return replace(Destination.of(config, model, budget), target=target)


def _usual_output(destination: "Destination") -> int:
    window = destination.model.window
    return min(USUAL_MAX_OUTPUT, window // 8) if window else USUAL_MAX_OUTPUT


def _agreed(trial: "Trial", samples: Sequence["Sample"], max_cost: float | None, yes: bool) -> list["Sample"]:
    """As many of the samples as `max_cost` should pay for, once the user has seen the estimate and agreed."""
    from gateway.audit.wording import counted, dollars

    unpriced = [each.target.name for each in (trial.destination, trial.judge) if not _is_priced(each)]
    if unpriced and max_cost is not None:
        raise InvalidRequest(f"--max-cost needs a `price` with `input` and `output` on the route of {unpriced[0]}")
    affordable: list[Sample] = []
    calls = 0
    cost = 0.0
    for sample in samples:
        more_calls, more_cost = trial.estimate(sample)
        if max_cost is not None and cost + more_cost > max_cost:
            break
        affordable.append(sample)
        calls += more_calls
        cost += more_cost
    if not affordable:
        raise InvalidRequest(f"--max-cost does not cover the first sample, which costs about {dollars(more_cost)}")
    if len(affordable) < len(samples):
        typer.echo(f"--max-cost covers {len(affordable):,} of the {len(samples):,} samples.", err=True)
    if not calls:
        typer.echo("Every answer is kept from an earlier run.", err=True)
        return affordable
    price = f"at a price that is not fully known for {unpriced[0]}" if unpriced else f"for about {dollars(cost)}"
    plan = f"{counted(len(affordable), 'sample')} will take up to {counted(calls, 'call')}, {price}."
    models = " and ".join(dict.fromkeys(each.target.name for each in (trial.destination, trial.judge)))
    typer.echo(f"{plan} Text from your conversations will be sent to {models}.", err=True)
    if not (yes or _confirmed()):
        raise InvalidRequest("nothing was sent. Give --yes to go ahead without being asked.")
    return affordable


def _is_priced(destination: "Destination") -> bool:
    model = destination.model
    return model.price == 0 or (model.price is not None and model.output_price is not None)


def _confirmed() -> bool:
    try:
        return typer.confirm("Go ahead?", err=True)
    except typer.Abort:
        return False
