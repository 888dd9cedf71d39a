"""Winnow: sends a model only the part of a long conversation that it needs."""
