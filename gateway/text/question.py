"""The user's own words in a message, apart from what a client wraps around them."""

import re
from collections.abc import Sequence

from gateway.conversation import Span
from gateway.text.cues import Cue, cues

# A shorter message is all the user's own, tagged blocks aside.
_WRAPPED = 900
_OWN_PARAGRAPH = 600
_EDGE = 3
_MAX_BLOCKS = 200
_OPENING = re.compile(r"<([A-Za-z][\w:-]{0,40})(?:\s[^<>]{0,300})?>|```")
_OWN_TAG = re.compile(r"query|question|task|request|(?:user|human)(?:_?(?:message|input|prompt))?$", re.IGNORECASE)
_BREAK = re.compile(r"\n\s*\n|\n(?:[-=*_#]{3,})\n")
_ABOUT_SOURCES = re.compile(
    r"(?i)\b(?:conte[xk]t\w*|kontext|sources?|passages?|snippets?|bronnen|quellen)\b|上下文|参考"
)


def own_words(text: str, earlier: Sequence[str] = ()) -> str:
    """`earlier` holds user messages before this one: what they all repeat is a template."""
    outside, own = _without_blocks(text)
    if own:
        return own
    paragraphs = [paragraph.strip() for paragraph in _BREAK.split(outside) if paragraph.strip()] or [text]
    if len(paragraphs) > 2 * _EDGE:
        paragraphs = paragraphs[:_EDGE] + paragraphs[-_EDGE:]
    pieces = [piece for paragraph in paragraphs for piece in _pieces(paragraph)]
    pieces = [piece for piece in pieces if not (earlier and all(piece in other for other in earlier))] or pieces
    if len(outside) <= _WRAPPED:
        return "\n".join([piece for piece in pieces if not _instructs(piece)] or pieces)
    marks = [_likeness(piece, place in (0, len(pieces) - 1)) for place, piece in enumerate(pieces)]
    return "\n".join(piece for piece, mark in zip(pieces, marks, strict=True) if mark >= min(max(marks), 4))


def _without_blocks(text: str) -> tuple[str, str]:
    """The text outside tags and code fences, and that inside a tag that names it as the question."""
    outside, own, position = [], "", 0
    for _ in range(_MAX_BLOCKS):
        if not (opening := _OPENING.search(text, position)):
            break
        closing = f"</{opening[1]}>" if opening[1] else "```"
        if (end := text.find(closing, opening.end())) < 0:
            outside.append(text[position : opening.end()])
            position = opening.end()
            continue
        if opening[1] and _OWN_TAG.search(opening[1]):
            own = text[opening.end() : end].strip()
        outside += [text[position : opening.start()], "\n\n"]
        position = end + len(closing)
    return "".join([*outside, text[position:]]), own


def _pieces(paragraph: str) -> list[str]:
    """A question may sit on the first or the last lines of a long paragraph."""
    if len(paragraph) <= _OWN_PARAGRAPH:
        return [paragraph]
    lines = paragraph.split("\n")
    ends = lines if len(lines) <= _EDGE else [lines[0], *lines[-2:]]
    return [line if len(line) <= 2 * _WRAPPED else f"{line[:_WRAPPED]} {line[-_WRAPPED:]}" for line in ends]


def _instructs(piece: str) -> bool:
    return bool(_ABOUT_SOURCES.search(piece)) and not piece.endswith(("?", "？"))


def _likeness(piece: str, outermost: bool) -> int:
    """How much a piece of a long message looks like something that the user typed."""
    found = cues(piece)
    asks = 3 if found & Cue.QUESTION else bool(found & Cue.REQUEST)
    about_us = bool(found & (Cue.PERSONAL | Cue.RECALLING))
    return asks + about_us + 2 * outermost + (1 if len(piece) <= _OWN_PARAGRAPH else -4) - 3 * _instructs(piece)


_SENTENCE = re.compile(r"[^.!?。！？\n]+[.!?。！？]*")
_OPENING_WORDS = re.compile(r"(?:[^\n]{1,60}?[^\d\s][:\]] )?\W*((?:\S+\s*){1,3})")


def asking_share(words: str) -> float:
    """How much of the text is in sentences that ask for something."""
    sentences = _SENTENCE.findall(words[: 2 * _WRAPPED])
    asking = [sentence for sentence in sentences if _asks(sentence)]
    # A lone sentence with no sign of asking may be a command, or a question in a language without cues here.
    return 1 if len(sentences) == 1 else len("".join(asking)) / max(len("".join(sentences)), 1)


def sentences_with(cue: int, text: str) -> list[Span]:
    return [found.span() for found in _SENTENCE.finditer(text) if cues(found[0]) & cue == cue]


def _asks(sentence: str) -> bool:
    opening = _OPENING_WORDS.match(sentence)
    return sentence.endswith(("?", "？")) or bool(opening and cues(opening[1]) & Cue.REQUEST)
