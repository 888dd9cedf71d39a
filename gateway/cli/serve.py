from typing import Annotated

import typer

from gateway.cli.options import ConfigPath


def serve(
    config: ConfigPath = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    workers: Annotated[int, typer.Option(min=1, max=256, help="How many processes answer requests.")] = 1,
) -> None:
    """Run the gateway."""
    from gateway.proxy import workers as process

    process.serve(config, host, port, workers)
