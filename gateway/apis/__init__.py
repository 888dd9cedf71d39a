"""One module for each API: from its body to messages, and from a plan back to its body."""

from gateway.apis.base import Wire
from gateway.apis.chat import Chat
from gateway.apis.messages import Messages
from gateway.apis.responses import Responses

CHAT, RESPONSES, MESSAGES = Chat(), Responses(), Messages()
WIRES: tuple[Wire, ...] = (CHAT, RESPONSES, MESSAGES)


def wire_at(path: str) -> Wire:
    """The API that a path below /v1 belongs to. Any other call has errors in the shape of chat completions."""
    return next((wire for wire in WIRES if path.startswith(wire.path)), CHAT)
