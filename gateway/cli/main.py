"""The `winnow` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import os
import sys
from typing import Annotated

import typer

from gateway.cli.commands import cache, check, prune, replay, serve
from gateway.cli.demo import demo
from gateway.cli.explain import explain
from gateway.cli.report import report
from gateway.errors import WinnowError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"winnow {version('winnow-gateway')}")
        raise typer.Exit


@app.callback()
def winnow(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An OpenAI-compatible proxy that sends a model only the part of a long conversation it needs."""


for command in (serve, prune, demo, check, report, explain, replay, cache):
    app.command()(command)


def main() -> None:
    # Before numpy loads. Its matrices here are small, and idle BLAS threads spin on the cores that the work needs.
    for variable in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(variable, "1")
    try:
        app(prog_name="winnow")
    except WinnowError as error:
        sys.exit(f"winnow: {error}")
