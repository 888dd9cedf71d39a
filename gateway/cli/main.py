"""The `winnow` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import os
import sys
from typing import Annotated

import typer

from gateway.cli.commands import cache, check, demo, prune, replay, serve, wrap
from gateway.cli.report import explain, report
from gateway.cli.verify import verify
from gateway.errors import WinnowError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"winnow {version('winnow-gateway')}")
        raise typer.Exit


@app.callback()
def winnow(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An OpenAI-compatible proxy that sends a model only the part of a long conversation it needs."""
    # Before numpy loads. Its matrices here are small, and idle BLAS threads spin on the cores that the work needs.
    # What `wrap` runs is the user's, and keeps its threads.
    if context.invoked_subcommand != "wrap":
        for variable in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
            os.environ.setdefault(variable, "1")


# From the client's name on, every argument is the client's.
app.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)(wrap)
for command in (serve, prune, demo, check, report, explain, replay, verify, cache):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="winnow")
    except WinnowError as error:
        sys.exit(f"winnow: {error}")
