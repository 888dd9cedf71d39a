from collections import Counter
from typing import Annotated, Literal

import typer

from gateway.cli.options import ConfigPath

_KINDS = {
    "static": "message indexes",
    "plan": "plans",
    "vector": "embeddings",
    "summary": "summaries",
    "response": "response ids",
}


def cache(
    action: Annotated[Literal["show", "clear"], typer.Argument(help="What to do.")] = "show",
    config: ConfigPath = None,
) -> None:
    """Show or clear the stored embeddings, summaries and plans. The audit log is not touched."""
    from contextlib import closing

    from gateway.config.settings import home, load_config
    from gateway.state.opening import open_backend

    with closing(open_backend(load_config(config).store, home())) as backend:
        if action == "clear":
            backend.clear()
            print(f"Cleared the cache in {backend.place}. A running gateway keeps what it has in memory.")
            return
        counts, sizes = Counter[str](), Counter[str]()
        for key, size in backend.sizes():
            kind = next((name for prefix, name in _KINDS.items() if key.startswith(prefix)), "other")
            counts[kind] += 1
            sizes[kind] += size
    print(f"The cache in {backend.place} {'holds:' if counts else 'is empty.'}")
    for kind, size in sizes.most_common():
        print(f"  {kind:<16}{counts[kind]:>12,}{size / 1e6:>10.2f} MB")
