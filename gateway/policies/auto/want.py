from typing import NamedTuple

from gateway.conversation import Excerpt


class Want(NamedTuple):
    """An earlier message that should reach the model: whole, or as `cut`."""

    message: int
    why: str = "recalled"
    cut: Excerpt | None = None
