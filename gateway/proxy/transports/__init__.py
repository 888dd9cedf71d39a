"""Where requests go, and what is known about the models there."""
