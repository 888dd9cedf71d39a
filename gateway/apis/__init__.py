"""One module for each API: from its body to messages, and from a plan back to its body."""

import re

from gateway import jsonio
from gateway.apis.base import Wire
from gateway.apis.chat import Chat
from gateway.apis.fields import decoded
from gateway.apis.messages import Messages
from gateway.apis.responses import Responses

CHAT = Chat()
RESPONSES = Responses()
MESSAGES = Messages()
WIRES: tuple[Wire, ...] = (CHAT, RESPONSES, MESSAGES)

# Inside a JSON string a quote is escaped, so these match only a body's structure.
_ONLY_IN_CHAT = re.compile(rb'"role"\s*:\s*"(?:tool|function|developer)"')
_ONLY_IN_MESSAGES = re.compile(rb'"type"\s*:\s*"(?:tool_use|tool_result|image|document|(?:redacted_)?thinking)"')


def wire_at(path: str) -> Wire:
    """The API that a path below /v1 belongs to. Any other call has errors in the shape of chat completions."""
    return next((wire for wire in WIRES if path.startswith(wire.path)), CHAT)


def guess_wire(body: bytes) -> Wire:
    """For a request that came without a path. One with no sign of either reads the same in chat and in Messages."""
    fields = decoded(jsonio.split_object, body, None)
    if "messages" not in fields:
        return RESPONSES if "input" in fields else CHAT
    if "system" in fields:
        return MESSAGES
    messages = memoryview(fields["messages"])
    return MESSAGES if _ONLY_IN_MESSAGES.search(messages) and not _ONLY_IN_CHAT.search(messages) else CHAT
