"""Cache breakpoints: reading the client's, and placing them and Winnow's own on what is forwarded."""

from bisect import bisect_right
from collections.abc import Sequence

from gateway.apis.base import ANTHROPIC, MARK_FIELDS, OPENAI, THINKING, Json, Mark, Marks, Request, WireMessage
from gateway.apis.fields import field
from gateway.conversation import MarkField, Rewrite
from gateway.jsonio import Fields

# Anthropic refuses a request with more. OpenAI takes any number, and writes the latest few.
MOST_MARKS = 4

_SECONDS = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}
_PLAIN_MARK = {ANTHROPIC: {"type": "ephemeral"}, OPENAI: {"mode": "explicit"}}
_LONG_TTL = {ANTHROPIC: "1h", OPENAI: "12h"}


def marks_of(holder: Json) -> list[Mark]:
    return [Mark(name, holder[name]) for name in MARK_FIELDS if isinstance(holder.get(name), dict)]


def client_marks(fields: Fields, messages: Sequence[WireMessage], on_tools: Sequence[Mark]) -> Marks:
    placed = [(-1, mark) for mark in on_tools]
    placed += [(index, mark) for index, message in enumerate(messages) if message.marks for mark in message.marks]
    on_request = field(fields, ANTHROPIC)
    if isinstance(on_request, dict):
        placed.append((len(messages), Mark(ANTHROPIC, on_request)))

    options = field(fields, "prompt_cache_options")
    if not isinstance(options, dict):
        options = {}
    lifetimes = [mark.value.get("ttl") for _, mark in placed[-1:]]
    lifetimes += [options.get("ttl"), field(fields, "prompt_cache_retention")]
    ttl = next((_SECONDS[name] for name in lifetimes if isinstance(name, str) and name in _SECONDS), None)
    return Marks(placed, ttl, declined=options.get("mode") == "explicit" and not placed)


def new_marks(request: Request, rewrite: Rewrite) -> dict[int, Mark]:
    """For the ends of kept messages, as far as the marks that stay where the client put them leave room.

    Winnow's breakpoints come first, then the marks of dropped messages, each on what is left of the prefix it closed.
    """
    count = len(request.messages)
    staying: list[tuple[int, MarkField]] = []
    dropped: list[tuple[int, MarkField]] = []
    for index, mark in request.marks.placed:
        if 0 <= index < count and not _is_kept(index, rewrite.kept):
            dropped.append((index, mark.field))
        else:
            # The request's own mark stands on its last message.
            staying.append((min(index, count - 1), mark.field))
    own = [] if request.marks.declined else [(index, rewrite.mark) for index in rewrite.breakpoints]

    marks: dict[int, Mark] = {}
    room = MOST_MARKS - [name for _, name in staying].count(ANTHROPIC)
    taken = set(staying)
    for end, name in [*reversed(own), *reversed(dropped)]:
        holder = _holder(request, rewrite.kept, end, name)
        if holder is None or holder in marks or (holder, name) in taken:
            continue
        if name == ANTHROPIC:
            if room <= 0:
                continue
            room -= 1
        marks[holder] = _new_mark(request.marks, holder, name, rewrite.mark_ttl)
    return marks


def _is_kept(index: int, kept: Sequence[int]) -> bool:
    place = bisect_right(kept, index)
    return place > 0 and kept[place - 1] == index


def _holder(request: Request, kept: Sequence[int], end: int, name: MarkField) -> int | None:
    """The last kept message, up to `end`, that can carry such a mark."""
    for place in reversed(range(bisect_right(kept, end))):
        if name in request.messages[kept[place]].markable:
            return kept[place]
    return None


def _new_mark(clients: Marks, index: int, name: MarkField, ttl: float | None) -> Mark:
    """Anthropic refuses a mark that lives longer than one before it, so a new one takes its neighbour's lifetime."""
    alike = [(place, mark) for place, mark in clients.placed if mark.field == name]
    if alike:
        neighbour = next((mark for place, mark in alike if place >= index), alike[-1][1])
        return Mark(name, {key: value for key, value in neighbour.value.items() if key in ("type", "ttl", "mode")})
    if ttl and ttl >= _SECONDS[_LONG_TTL[name]]:
        return Mark(name, {**_PLAIN_MARK[name], "ttl": _LONG_TTL[name]})
    return Mark(name, _PLAIN_MARK[name])


def marked(parts: Sequence[Json], mark: Mark) -> list[Json]:
    """Thinking, refusals and blank text cannot carry a mark, so it goes on the last part that can."""
    for place, part in reversed(list(enumerate(parts))):
        is_blank = "text" in part and not str(part["text"]).strip()
        if part.get("type") not in (*THINKING, "refusal") and not is_blank:
            return [*parts[:place], {**part, mark.field: mark.value}, *parts[place + 1 :]]
    return list(parts)
