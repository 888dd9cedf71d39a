"""The user's own words in a message, apart from what a client wraps around them."""

import re
from collections.abc import Sequence

from gateway.conversation import Span
from gateway.search.cues import LABEL, Cue, cues, question_cues, says_only

# A shorter message is all the user's own, tagged blocks aside.
_WRAPPED = 900
_OWN_PARAGRAPH = 600
_EDGE = 3
_MAX_BLOCKS = 200
# Code up to this length is part of the question: a name, a line, an error.
_OWN_CODE = 300
_OPENING = re.compile(r"<([A-Za-z][\w:-]{0,40})(?:\s[^<>]{0,300})?>|```")
_OWN_TAG = re.compile(r"query|question|task|request|(?:user|human)(?:_?(?:message|input|prompt))?$", re.IGNORECASE)
_BREAK = re.compile(r"\n\s*\n|\n(?:[-=*_#]{3,})\n")
_ABOUT_SOURCES = re.compile(
    r"(?i)\b(?:conte[xk]t\w*|kontext|sources?|passages?|snippets?|bronnen|quellen)\b|上下文|参考"
)
_LABELLED = re.compile(
    r"\n[#* ]*(?:(?:user |human )?(?:question|query)|q|vraag|frage|pregunta|pergunta|domanda|вопрос|问题|質問)"
    r"[* ]*[:：][*\s]*(.+(?:\n(?!\w[\w ]{0,20}[:：]|-{3}).+)*)",
    re.IGNORECASE,
)


def own_words(text: str, earlier: Sequence[str] = ()) -> str:
    """`earlier` holds user messages before this one: what they all repeat is a template."""
    outside, own = _without_blocks(text)
    if own:
        return own
    # Several such labels belong to the passages, as in a list of frequent questions.
    if len(labelled := _LABELLED.findall(f"\n{outside}")) == 1 and (
        len(outside) > _WRAPPED or _ABOUT_SOURCES.search(outside)
    ):
        return str(labelled[0])[: 2 * _WRAPPED].strip()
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
        code = text[opening.end() : end] if not opening[1] and end - opening.end() <= _OWN_CODE else ""
        outside += [text[position : opening.start()], code or "\n\n"]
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
    asks = 3 if found & Cue.QUESTION else _asks(piece)
    about_us = bool(found & (Cue.PERSONAL | Cue.RECALLING))
    brevity = 1 + (outermost and len(piece) <= 2 * _COMMAND) if len(piece) <= _OWN_PARAGRAPH else -4
    return asks + about_us + 2 * outermost + brevity - 3 * _instructs(piece)


_SENTENCE = re.compile(r"[^.!?。！？\n]+[.!?。！？]*")
# The most characters in a sentence that is taken for a command without a word that says so.
_COMMAND = 80
_OPENING_WORDS = re.compile(rf"(?:{LABEL.pattern})?\W*((?:\S+\s*){{1,3}})")


def asking_share(words: str) -> float:
    """How much of the text is in sentences that ask for something."""
    sentences = _SENTENCE.findall(words[: 2 * _WRAPPED])
    asking = [sentence for sentence in sentences if _asks(sentence)]
    # A lone sentence with no sign of asking may be a command, or a question in a language without cues here.
    return 1 if len(sentences) == 1 else len("".join(asking)) / max(len("".join(sentences)), 1)


def last_question(reply: str) -> str:
    """The question or the offer that a reply ends with, if any."""
    ending = _SENTENCE.findall(reply[-_OWN_PARAGRAPH:].rstrip())[-1:]
    return "".join(sentence for sentence in ending if sentence.endswith(("?", "？")))


def only_thanks(words: str, found: int) -> bool:
    return bool(found & Cue.THANKS) and not found & Cue.QUESTION and says_only(Cue.THANKS | Cue.SWEEPING, words)


def is_about_everything(words: str, found: int) -> bool:
    """Whether it asks about the conversation as a whole. `found` are its cues."""
    if not found & (Cue.OVERVIEW | Cue.CONVERSATION) or only_thanks(words, found):
        return False
    # "Give me a recap" and "what have we talked about?" name no other subject, whereas "summarise that" does.
    if says_only(Cue.OVERVIEW | Cue.CONVERSATION | Cue.SWEEPING | Cue.HITHERTO | Cue.THANKS, words):
        return bool(found & (Cue.CONVERSATION | Cue.HITHERTO) or not found & Cue.FOLLOWING)
    sentences = _SENTENCE.findall(words)
    return any(_surveys(sentence, alone=len(sentences) == 1) for sentence in sentences)


def asks_for_compaction(text: str) -> bool:
    """An agent's own request for a summary of its work is long, and says so in one of its first sentences."""
    opening = _SENTENCE.findall(_without_blocks(text)[0][:_WRAPPED])
    return any(cues(sentence) & Cue.OVERVIEW and _surveys(sentence) for sentence in opening)


def _surveys(sentence: str, alone: bool = False) -> bool:
    found = question_cues(sentence)
    if found & Cue.OVERVIEW:
        return bool(found & Cue.HITHERTO or (found & Cue.CONVERSATION and not found & Cue.NARROWING))
    sweeps = found & (Cue.CONVERSATION | Cue.SWEEPING | Cue.NARROWING) == Cue.CONVERSATION | Cue.SWEEPING
    return sweeps and (_asks(sentence) or (alone and len(sentence) <= _COMMAND))


def instructions_in(text: str) -> list[Span]:
    """The sentences of a long message that give a lasting instruction."""
    sentences = list(_SENTENCE.finditer(text))
    ends = {*sentences[:2], *sentences[-2:]}
    return [
        found.span()
        for found in sentences
        if cues(found[0]) & (Cue.STANDING | (Cue.MANNER if found in ends and len(found[0]) <= _COMMAND else 0))
    ]


def _asks(sentence: str) -> bool:
    opening = _OPENING_WORDS.match(sentence)
    return sentence.endswith(("?", "？")) or bool(opening and cues(opening[1]) & Cue.REQUEST)
