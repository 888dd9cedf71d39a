"""The components that a policy chooses among. All are called from worker threads, and may block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Message


class Encoder(Protocol):
    """A bi-encoder. Its vectors have length 1."""

    name: str
    """Differs whenever the vectors would: they are cached under it."""

    def passages(self, texts: Sequence[str]) -> NDArray[np.float32]: ...

    def query(self, text: str) -> NDArray[np.float32]: ...


class Summariser(Protocol):
    def summarise(self, messages: Sequence[Message], tokens: int) -> str:
        """In at most `tokens`."""

    def prepare(self, messages: Sequence[Message], tokens: int) -> None:
        """Returns at once. The same messages are likely to be summarised soon."""


class Condenser(Protocol):
    """A model that shortens text."""

    name: str
    capacity: int
    """The most tokens that it reads at once."""

    def condense(self, text: str, tokens: int) -> str: ...


class Recogniser(Protocol):
    def entities(self, messages: Sequence[Message]) -> Sequence[Sequence[str]]:
        """Of each message. From a tool's output, only bare identifiers."""


class RemoteModels(Protocol):
    """Models reached through the gateway's own routes."""

    def encoder(self, model: str, query_prefix: str, passage_prefix: str) -> Encoder: ...

    def condenser(self, model: str) -> Condenser: ...


@dataclass(frozen=True)
class Components:
    encoder: Encoder | None
    """None stands for the static embeddings, which come with a message's analysis."""
    summariser: Summariser
    recogniser: Recogniser
