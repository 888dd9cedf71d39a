"""The `winnow` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import sys

import typer

from gateway.cli.serve import serve
from gateway.errors import WinnowError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def winnow() -> None:
    """An OpenAI-compatible proxy that sends a model only the part of a long conversation it needs."""


for command in (serve,):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="winnow")
    except WinnowError as error:
        sys.exit(f"winnow: {error}")
