"""Cache breakpoints: reading the client's, and placing them and Winnow's own on what is forwarded."""

from bisect import bisect_right
from collections.abc import Sequence

from gateway.apis.base import Json, Mark, Marks, Request, WireMessage
from gateway.apis.fields import field
from gateway.apis.thinking import BLOCKS as THINKING
from gateway.conversation import Rewrite
from gateway.jsonio import Fields

ANTHROPIC, OPENAI = FIELDS = ("cache_control", "prompt_cache_breakpoint")
# Anthropic refuses a request with more, and OpenAI writes no more.
MOST_MARKS = 4

_TTLS = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}


def marks_of(holder: Json) -> list[Mark]:
    return [Mark(name, holder[name]) for name in FIELDS if isinstance(holder.get(name), dict)]


def client_marks(fields: Fields, messages: Sequence[WireMessage], on_tools: Sequence[Mark]) -> Marks:
    placed = [(-1, mark) for mark in on_tools]
    placed += [(index, mark) for index, message in enumerate(messages) if message.marks for mark in message.marks]
    placed += [(len(messages), mark) for mark in marks_of({ANTHROPIC: field(fields, ANTHROPIC)})]
    options = field(fields, "prompt_cache_options")
    asked = [
        placed[-1][1].value.get("ttl") if placed else None,
        options.get("ttl") if isinstance(options, dict) else None,
        field(fields, "prompt_cache_retention"),
    ]
    return Marks(placed, next((_TTLS[ttl] for ttl in asked if isinstance(ttl, str) and ttl in _TTLS), None))


def new_marks(request: Request, rewrite: Rewrite) -> dict[int, Mark]:
    """For the ends of kept messages, as far as the marks that stay where the client put them leave room.

    Winnow's breakpoints come first, then the marks of dropped messages, each on what is left of the prefix it closed.
    """
    placed, kept, count = request.marks.placed, rewrite.kept, len(request.messages)
    staying, moved = [], {}
    for index, mark in placed:
        before = bisect_right(kept, index)
        if not 0 <= index < count or (before and kept[before - 1] == index):
            staying.append(index)
        elif before:
            moved[kept[before - 1]] = mark.field
    wanted = dict.fromkeys(reversed(rewrite.breakpoints), ANTHROPIC) | dict(reversed(moved.items()))
    # The request's own mark stands on its last message.
    taken = {min(index, count - 1) for index in staying}
    free = [index for index in wanted if index not in taken][: max(0, MOST_MARKS - len(staying))]
    return {index: _like_the_next(placed, index, wanted[index]) for index in free}


def _like_the_next(placed: Sequence[tuple[int, Mark]], index: int, name: str) -> Mark:
    """Anthropic refuses a mark that lives longer than one before it, so a new one takes its neighbour's lifetime."""
    alike = [(place, mark) for place, mark in placed if mark.field == name]
    if not alike:
        return Mark(name, {"type": "ephemeral"})
    model = next((mark for place, mark in alike if place >= index), alike[-1][1])
    return Mark(name, {key: value for key, value in model.value.items() if key in ("type", "ttl", "mode")})


def marked(parts: Sequence[Json], mark: Mark) -> list[Json]:
    """Thinking and blank text cannot carry a mark, so it goes on the last part that can."""
    for place, part in reversed(list(enumerate(parts))):
        if part.get("type") not in THINKING and str(part.get("text", "-")).strip():
            return [*parts[:place], {**part, mark.field: mark.value}, *parts[place + 1 :]]
    return list(parts)
