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


_SPACES = bytes.maketrans(
    marks := (string.punctuation + string.whitespace).replace("'", "").replace("_", "").encode(), b" " * len(marks)
)
_WIDE_MARKS = re.compile("[¿¡«»“”„…—–\u00a0]")
_UNSPACED = re.compile("[\u3040-\u9fff\uac00-\ud7af]")


def _plain(text: str) -> str:
    text = text.lower() if text.isascii() else _WIDE_MARKS.sub(" ", text.lower().replace("’", "'"))
    return f" {text.encode().translate(_SPACES).decode()} "


@cache
def _matcher() -> tuple[AhoCorasick, list[int]]:
    phrases: dict[str, int] = {}
    for name, languages in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        for phrase in map(str.strip, ",".join(languages.values()).split(",")):
            pattern = phrase if _UNSPACED.search(phrase) else f" {phrase} ".removesuffix("* ")
            phrases[pattern] = phrases.get(pattern, 0) | getattr(Cue, name.upper())
    return AhoCorasick(list(phrases)), list(phrases.values())


def cues(text: str) -> int:
    matcher, bits = _matcher()
    found = Cue.QUESTION if "?" in text or "？" in text else 0
    for phrase, _, _ in matcher.find_matches_as_indexes(_plain(text), overlapping=True):
        found |= bits[phrase]
    return found
