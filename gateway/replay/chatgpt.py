"""A conversation of a ChatGPT data export, as chat completions messages."""

from typing import Any

import msgspec


class _Author(msgspec.Struct):
    role: str


class _Content(msgspec.Struct):
    parts: list[Any] | None = None


class _Message(msgspec.Struct):
    author: _Author
    content: _Content
    create_time: float | None = None
    recipient: str | None = None


class _Node(msgspec.Struct):
    message: _Message | None = None
    parent: str | None = None


class _Tree(msgspec.Struct):
    mapping: dict[str, _Node]
    current_node: str | None = None


def exported(value: object) -> tuple[list[dict[str, str]], list[float | None]]:
    """The branch that was last shown, and when each message of it was written. Raises ValueError.

    Reasoning and the traffic of ChatGPT's own tools are left out: no API client would send them.
    """
    tree = msgspec.convert(value, _Tree)
    messages, times = [], []
    leaf: str | None = tree.current_node or next(reversed(tree.mapping), None)
    while leaf and (node := tree.mapping.pop(leaf, None)):
        message, leaf = node.message, node.parent
        if not message or message.author.role == "tool" or message.recipient not in (None, "all"):
            continue
        if text := "\n".join(filter(None, map(_spoken, message.content.parts or []))):
            messages.append({"role": message.author.role, "content": text})
            times.append(message.create_time)
    return messages[::-1], times[::-1]


def _spoken(part: object) -> str:
    """A part is text, a transcription of speech, or a pointer to an image."""
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""
