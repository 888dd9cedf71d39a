"""One module for each API: from its body to messages, and from a plan back to its body."""

from gateway.apis.base import Wire
from gateway.apis.chat import Chat
from gateway.apis.messages import Messages
from gateway.apis.responses import Responses

CHAT, RESPONSES, MESSAGES = Chat(), Responses(), Messages()
WIRES: tuple[Wire, ...] = (CHAT, RESPONSES, MESSAGES)
