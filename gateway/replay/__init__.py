"""Saved conversations: reading them, replaying them through a policy, and verifying the answers that it leads to."""
