"""What the pipeline learns about a request as it goes. The audit record is made from this."""

import secrets
import time
from dataclasses import dataclass, field

from gateway.conversation import Conversation, Plan
from gateway.models.model import Bill, Usage


@dataclass(slots=True)
class Facts:
    api: str
    client: str
    """A gateway key's name, or a fingerprint of the caller's own key."""
    request_id: str = field(default_factory=lambda: secrets.token_hex(12))
    time: float = field(default_factory=time.time)
    model: str | None = None
    routed: bool = False
    policy: str | None = None
    stream: bool = False
    shadow: bool = False
    """The plan and the bill say what would have happened; the request went as it came."""
    conversation: Conversation | None = None
    plan: Plan | None = None
    fallback: str | None = None
    """Why the policy's own plan was not used."""
    retries: int = 0
    status: int = 499
    """499 until the client has been answered, and again if it leaves before the end."""
    error: str | None = None
    """A code, never the upstream's words."""
    overhead_ms: float = 0.0
    ttft_ms: float | None = None
    duration_ms: float = 0.0
    usage: Usage | None = None
    bill: Bill = field(default_factory=Bill)
