"""Conversations from files, run through a policy with nothing sent anywhere."""
