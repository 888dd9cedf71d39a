"""Writes docs/cli.md from `--help`: .venv/bin/python -m tests.cli.manual"""

from pathlib import Path

import typer.main
from typer.testing import CliRunner

from gateway.cli.main import app

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"
_OPENING = """\
# Command line

In a checkout, `scripts/run` stands for `winnow`. A mistake is reported on standard error, with exit status 1, or 2 for
a wrong option.

This page is made from `--help`. To renew it, run `.venv/bin/python -m tests.cli.manual`.
"""


def _sections(command, words):
    shown = CliRunner().invoke(app, [*words, "--help"], prog_name="winnow", terminal_width=100, catch_exceptions=False)
    yield f"## {' '.join(['winnow', *words])}\n\n```text\n{shown.output}```\n"
    for name, child in getattr(command, "commands", {}).items():
        yield from _sections(child, [*words, name])


def manual():
    return "\n".join([_OPENING, *_sections(typer.main.get_command(app), [])])


if __name__ == "__main__":
    PAGE.write_text(manual(), encoding="utf-8")
