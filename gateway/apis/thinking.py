"""Claude's signed thinking. Newer models refuse a block once anything before it has changed, as after a cut.

`drop_block` has the provider ignore such blocks. It needs no memory of earlier requests, and leaves the messages' bytes
and an open tool round alone. Stripping every block is the last resort.
"""

import re
from dataclasses import dataclass, replace

from gateway import jsonio
from gateway.apis.base import Json, Request
from gateway.apis.fields import field
from gateway.conversation import Rewrite

BLOCKS = ("thinking", "redacted_thinking")
BETA = "thinking-binding-controls-2026-08-01"

_MISMATCH = b"bound to a different conversation"
_UNSUPPORTED = re.compile(rb"block_binding|thinking-binding-controls|adaptive")
# From its fifth generation Claude thinks, adaptively, without being asked. Earlier ones bind nothing.
_THINKS_UNASKED = re.compile(r"claude-(?!\d|\w+-4)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Treatment:
    setting: Json | None = None
    """For the request's `thinking` field."""
    strip: bool = False

    @property
    def fields(self) -> dict[str, bytes]:
        return {"thinking": jsonio.dumps(self.setting)} if self.setting else {}


def treatment(request: Request, rewrite: Rewrite | None, model: str) -> Treatment:
    if not _may_be_stale(request, rewrite):
        return Treatment()
    setting = field(request.fields, "thinking")
    if setting is None and not (request.remedy or _THINKS_UNASKED.search(model)):
        return Treatment()
    setting = setting or {"type": "adaptive"}
    can_drop = isinstance(setting, dict) and setting.get("type") in ("enabled", "adaptive")
    if request.remedy == "strip" or not can_drop:
        return Treatment(strip=True)
    return Treatment({**setting, "block_binding": {"prefix_mismatch_behavior": "drop_block"}})


def mend(request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
    """A request that goes whole can fail too, on thinking that was done while its conversation was cut."""
    if request.remedy == "strip" or not request.signed:
        return None
    if _MISMATCH not in refusal:
        cannot_drop = _may_be_stale(request, rewrite) and _UNSUPPORTED.search(refusal)
        return replace(request, remedy="strip") if cannot_drop else None
    client_asked_to_be_told = b'"error"' in bytes(request.fields.get("thinking", b""))
    if client_asked_to_be_told and not _may_be_stale(request, rewrite):
        return None
    tried_dropping = request.remedy or treatment(request, rewrite, request.model).setting
    return replace(request, remedy="strip" if tried_dropping else "drop_block")


def _may_be_stale(request: Request, rewrite: Rewrite | None) -> bool:
    """Whether Winnow may have changed what a signature covers. Cache marks are no part of that."""
    changed = rewrite is not None and not rewrite.marks_only
    return (changed or request.remedy is not None) and request.signed


def stripped(parts: list[Json]) -> list[Json]:
    return [part for part in parts if part["type"] not in BLOCKS]
