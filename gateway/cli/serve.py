from typing import Annotated

import typer

from gateway.cli.options import ConfigPath


def serve(
    config: ConfigPath = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8080,
) -> None:
    """Run the gateway."""
    import uvicorn

    from gateway.config.settings import load_config
    from gateway.server.app import create_app

    uvicorn.run(create_app(load_config(config)), host=host, port=port, access_log=False, log_level="warning")
