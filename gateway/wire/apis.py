"""The APIs whose conversations are pruned."""

from gateway.wire.base import Wire
from gateway.wire.chat import Chat

CHAT = Chat()
WIRES: tuple[Wire, ...] = (CHAT,)
