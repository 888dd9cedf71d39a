"""`winnow verify`: whether a model answers a user's own conversations as well when they are pruned."""
