"""The APIs whose conversations are pruned."""

from gateway.wire.base import Wire
from gateway.wire.chat import Chat
from gateway.wire.messages import Messages
from gateway.wire.responses import Responses

CHAT, RESPONSES, MESSAGES = Chat(), Responses(), Messages()
WIRES: tuple[Wire, ...] = (CHAT, RESPONSES, MESSAGES)
