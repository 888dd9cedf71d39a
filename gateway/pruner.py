"""The library: a request in, what to forward and a report out. The proxy, `prune` and `replay` are its callers."""

from gateway.engine import Engine, Options, Pruned

__all__ = ["Options", "Pruned", "Pruner"]


class Pruner(Engine):
    """Its methods block, and may be called from many threads."""
