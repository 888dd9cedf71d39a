"""An ask is a tag in a model's reply, such as `<recall>12 17</recall>`. This finds it and reads it."""

import re
from collections.abc import Sequence

from gateway import jsonio
from gateway.apis.fields import field
from gateway.conversation import Ask, Message, clean

# A tag that is not closed within this many characters is taken to end with its line.
LONGEST_TAG = 1000
MOST_RANGES = 64
LONGEST_SEARCH = 300
# An answer that may be no longer than this many tokens has no room for a tag.
SHORTEST_OUTPUT = 16

# What models put ahead of a reply that is nothing but the tag: blank lines, and perhaps a code fence.
_LEAD = re.compile(r"\s{0,64}(?:`{3,4}[a-z]{0,12}\s{0,64}|`{1,2})?")
_CLOSING_FENCE = re.compile(r"\s{0,64}`{0,4}")
_REST_OF_LINE = re.compile(r">?\s*[^\n]*")
_MARKUP = re.compile(r"</.*|^[:=]|^[^>]*?\b\w+=(?=[^<]*>)|/?>|[\"'`]", re.DOTALL)
_RANGE = r"#?(\d{1,9})(?:\s*(?:[-–—]|\.\.|to)\s*#?(\d{1,9}))?(?![\w-]|[.:/]\d)"
_LISTED_RANGE = re.compile(rf"(?:[\s,;\[\]]|and\b|messages?\b)*{_RANGE}", re.IGNORECASE)
_MARKED_RANGE = re.compile(rf"(?=#){_RANGE}")


def parse_ask(text: str) -> Ask:
    """Numbers and ranges come first, or are marked with `#`. The rest is words to search for."""
    found = []
    position = 0
    while listed := _LISTED_RANGE.match(text, position):
        found.append(listed)
        position = listed.end()
    rest = text[position:]
    found += _MARKED_RANGE.finditer(rest)
    ranges = []
    for match in found[:MOST_RANGES]:
        ends = [int(number) for number in match.groups() if number]
        ranges.append(range(min(ends), max(ends) + 1))
    words = " ".join(_MARKED_RANGE.sub(" ", rest).split()).strip(" ,;.[]")
    return Ask(tuple(ranges), clean(words[:LONGEST_SEARCH]))


def merged_asks(asks: Sequence[Ask]) -> Ask:
    ranges = [numbers for ask in asks for numbers in ask.ranges]
    words = " ".join(ask.words for ask in asks if ask.words)
    return Ask(tuple(ranges[:MOST_RANGES]), words[:LONGEST_SEARCH])


class Scanner:
    """Takes the tags out of one text as it arrives. The outcome is the same however the text is cut up."""

    def __init__(self, tag: str) -> None:
        name = re.escape(tag)
        self._tag = tag
        self._starts = (f"<{tag.lower()}", f"</{tag.lower()}")
        # Unless it is well formed, it must not follow a word: `precision<recall` is a comparison.
        self._opening = re.compile(rf"</{name}>|<{name}(?=>)|(?<!\w)<{name}(?![\w-])", re.IGNORECASE)
        self._body = re.compile(rf"[^<>]*/>|.*?</?{name}\s*>", re.IGNORECASE | re.DOTALL)
        self._previous = " "
        self._in_fence = False
        self.held = ""
        """Text that may yet turn out to belong to a tag."""
        self.silent = True
        """No text has been let through."""
        self.removed = False
        """A tag has been taken out."""

    def feed(self, text: str, last: bool = False) -> list[str | Ask]:
        """The text that is now known to be no part of a tag, and the asks that are now complete, in their order."""
        if not self._tag:
            return [text]
        self.held += text
        pieces: list[str | Ask] = []
        while self.held and self._skip_fence(last):
            start, opening = self._find_tag(last)
            if start:
                pieces.append(self._take(start))
                self.silent = False
            elif not (opening and self._remove_tag(opening, last, pieces)):
                break
        return pieces

    def _find_tag(self, last: bool) -> tuple[int, int]:
        """Where in `held` a tag starts or might start, and where its name ends. That is 0 until it surely is a tag."""
        held = self.held
        start = len(held)
        name_end = 0
        found = self._opening.search(self._previous + held, 1) if "<" in held else None
        if found:
            start = found.start() - 1
            if last or found.end() <= len(held) or held.endswith(">"):
                name_end = found.end() - 1
        elif last:
            return start, 0
        elif "<" in held:
            bracket = held.rindex("<")
            tail = held[bracket:].lower()
            if any(whole.startswith(tail) for whole in self._starts):
                start = bracket
        if self.silent and _LEAD.fullmatch(held, 0, start):
            start = 0
        return start, name_end

    def _remove_tag(self, name_end: int, last: bool, pieces: list[str | Ask]) -> bool:
        """False if its end has not come yet."""
        opening = self.held[:name_end]
        end = name_end
        if not opening.endswith(">"):
            rest = self.held[name_end : name_end + LONGEST_TAG]
            body = self._body.match(rest)
            if not body and (last or len(rest) == LONGEST_TAG):
                body = _REST_OF_LINE.match(rest)
            if not body:
                return False
            request = body[0].removesuffix(f"{self._starts[0]}>")
            pieces.append(parse_ask(_MARKUP.sub(" ", request)))
            end += body.end()
        self._take(end)
        self._in_fence = "`" in opening
        self.removed = True
        return True

    def _skip_fence(self, last: bool) -> bool:
        """Drops the end of a code fence whose start went with a tag. False while more of it may come."""
        fence = _CLOSING_FENCE.match(self.held) if self._in_fence else None
        if fence:
            if fence.end() == len(self.held) and not last:
                return False
            self._take(fence.end())
            self._in_fence = False
        return True

    def _take(self, length: int) -> str:
        taken = self.held[:length]
        self.held = self.held[length:]
        self._previous = taken[-1:] or self._previous
        return taken


def split_asks(text: str, tag: str) -> tuple[str, list[Ask]]:
    """A whole text without its tags, and what they ask for."""
    pieces = Scanner(tag).feed(text, last=True)
    shown = "".join(piece for piece in pieces if isinstance(piece, str))
    return shown, [piece for piece in pieces if isinstance(piece, Ask)]


# With any of these set, the reply has a fixed form, comes later, or follows a search that the provider bills.
_RULING_OUT = frozenset(
    [
        *("background", "audio", "continue_final_message", "output_format"),
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("grammar", "json_schema", "search_parameters", "plugins"),
    ]
)


def can_ask(fields: jsonio.Fields, messages: Sequence[Message], output: int | None, server_tools: bool) -> bool:
    """Whether the reply to a request, in any of the APIs, may be a tag, and be followed by another call."""
    prefilled = bool(messages) and messages[-1].role == "assistant"
    if prefilled or server_tools or (output and output < SHORTEST_OUTPUT) or field(fields, "n") not in (None, 1):
        return False
    if any(field(fields, name) not in (None, False, []) for name in _RULING_OUT.intersection(fields)):
        return False
    return not (_is_structured(fields) or _forces_tool(fields))


def _is_structured(fields: jsonio.Fields) -> bool:
    formats = [field(fields, "response_format")]
    for name in ("text", "output_config"):
        options = field(fields, name)
        if isinstance(options, dict):
            formats.append(options.get("format"))
    return any(isinstance(each, dict) and each.get("type", "text") != "text" for each in formats)


def _forces_tool(fields: jsonio.Fields) -> bool:
    choice = field(fields, "tool_choice") or field(fields, "function_call")
    match choice:
        case {"mode": mode} | {"allowed_tools": {"mode": mode}} | {"type": mode}:
            choice = mode
    return choice not in (None, "auto", "none")
