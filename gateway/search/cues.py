"""What kind of message this is, by the phrases in cues.toml."""

import re
import string
import tomllib
from functools import cache
from pathlib import Path

from ahocorasick_rs import AhoCorasick


class Cue:
    """Bits in a plain integer: arithmetic on `enum.Flag` is too slow for every message of a history."""

    STANDING = 1 << 0
    PREFERENCE = 1 << 1
    CORRECTION = 1 << 2
    PERSONAL = 1 << 3
    DATED = 1 << 4
    REQUEST = 1 << 5
    RECALLING = 1 << 6
    SEVERAL = 1 << 7
    OVERVIEW = 1 << 8
    CONVERSATION = 1 << 9
    THANKS = 1 << 10
    DOCUMENT = 1 << 11
    MEDIA = 1 << 12
    PLAN = 1 << 13
    QUESTION = 1 << 14
    """It has a question mark."""
    USER = 1 << 15
    """It is a user's message."""
    MANNER = 1 << 16
    SWEEPING = 1 << 17
    HITHERTO = 1 << 18
    NARROWING = 1 << 19
    FOLLOWING = 1 << 20
    FILLER = 1 << 21
    OUTPUT = 1 << 22
    """It opens as a tool's output does."""
    RULE = 1 << 23


# Their words are so common that looking for them would slow the analysis of a history.
_IN_QUESTIONS_ALONE = Cue.SWEEPING | Cue.HITHERTO | Cue.NARROWING | Cue.FOLLOWING | Cue.FILLER
_OUTPUT = re.compile(
    r"\s*(?:<[\w-]+[ >]|[\[{]\s*[\"{]|\[[^\n]{1,200}\] ?(?:result|output)|i ran (?:this|the) command"
    r"|\W{0,4}(?:observation|(?:tool|command|execution|code|function)[ _](?:output|result|response)s?|output|result"
    r"|stdout|exit ?code|return ?code)\b[^\n]{0,80}[:=\n])",
    re.IGNORECASE,
)
# Some agents pass on what the user typed as the result of a tool, in a tag that says so.
_TYPED = re.compile(r"<(?:task|user\w*|feedback|answer|question|query)>", re.IGNORECASE)
_TYPED_WITHIN = 400
# What a message is filed under: a speaker, a time or a subject before a colon, or in square brackets.
LABEL = re.compile(r"[^\n]{1,60}?[^\d\s][:\]] ")


_SPACES = bytes.maketrans(
    marks := (string.punctuation + string.whitespace).replace("'", "").replace("_", "").encode(), b" " * len(marks)
)
_WIDE_MARKS = re.compile("[¿¡«»“”„…—–\u00a0，。！？、：]")
_UNSPACED = re.compile("[\u3040-\u9fff\uac00-\ud7af]")
_WORD = re.compile(rf"{_UNSPACED.pattern}|\w[\w']*?(?=[^\w']|{_UNSPACED.pattern})")


def _plain(text: str) -> str:
    text = text.lower() if text.isascii() else _WIDE_MARKS.sub(" ", text.lower().replace("’", "'"))
    return f" {text.encode().translate(_SPACES).decode()} "


@cache
def _phrases() -> dict[str, int]:
    phrases: dict[str, int] = {}
    for name, languages in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        for phrase in map(str.strip, ",".join(languages.values()).split(",")):
            pattern = phrase if _UNSPACED.search(phrase) else f" {phrase} ".removeprefix(" *").removesuffix("* ")
            phrases[pattern] = phrases.get(pattern, 0) | getattr(Cue, name.upper())
    return phrases


@cache
def _matcher(without: int) -> tuple[AhoCorasick, list[int]]:
    phrases = {phrase: bits & ~without for phrase, bits in _phrases().items() if bits & ~without}
    return AhoCorasick(list(phrases)), list(phrases.values())


def _found(text: str, without: int) -> int:
    matcher, bits = _matcher(without)
    found = Cue.QUESTION if "?" in text or "？" in text else 0
    for phrase, _, _ in matcher.find_matches_as_indexes(_plain(text), overlapping=True):
        found |= bits[phrase]
    return found


def cues(text: str) -> int:
    output = _OUTPUT.match(text) and not _TYPED.search(text, 0, _TYPED_WITHIN)
    return _found(text, _IN_QUESTIONS_ALONE) | (Cue.OUTPUT if output else 0)


def question_cues(text: str) -> int:
    return _found(text, 0)


def says_only(wanted: int, text: str) -> bool:
    """Whether every word is filler, or part of a phrase with one of the `wanted` cues."""
    (matcher, bits), plain = _matcher(0), _plain(text)
    covered: set[int] = set()
    for phrase, start, stop in matcher.find_matches_as_indexes(plain, overlapping=True):
        if bits[phrase] & (wanted | Cue.FILLER):
            covered.update(range(start, stop))
    return all(word.start() in covered for word in _WORD.finditer(plain))
