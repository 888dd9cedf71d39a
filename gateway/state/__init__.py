"""Caches. Anything in them can be lost at the price of recomputing it."""
