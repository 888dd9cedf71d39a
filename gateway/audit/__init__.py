"""The audit log, and everything that reads it."""
