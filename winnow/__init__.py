"""Winnow as a library: it gives a model only the part of a long conversation that it needs. See docs/library.md."""

from gateway.conversation import Plan
from gateway.errors import ConfigError, ContextOverflow, InvalidRequest, WinnowError
from gateway.models.model import Bill
from gateway.pruner import Pruner, Result, prune

__all__ = [
    "Bill",
    "ConfigError",
    "ContextOverflow",
    "InvalidRequest",
    "Plan",
    "Pruner",
    "Result",
    "WinnowError",
    "prune",
]
