from typing import Annotated

import typer

from gateway.cli.options import ConfigPath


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
