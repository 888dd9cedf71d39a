"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", help="The configuration. Default: $WINNOW_CONFIG, ./config.yaml, or the shipped one."),
]
