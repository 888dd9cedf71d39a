"""The algorithms: a conversation and its limits in, a plan out."""
