"""A few kinds of message that form alone does not give away, told by the phrases in cues.toml.

A cue only ever adds to what is forwarded, so a phrase that is missing or misread never removes anything.
"""

import re
import string
import tomllib
from functools import cache
from pathlib import Path

from ahocorasick_rs import AhoCorasick


class Cue:
    """Bits in a plain integer: arithmetic on `enum.Flag` is too slow for every message of a history."""

    STANDING = 1 << 0
    RECALLING = 1 << 1
    SUMMARY = 1 << 2
    CONVERSATION = 1 << 3
    QUESTION = 1 << 4
    """It has a question mark."""
    USER = 1 << 5
    """It is a user's message."""
    ASKING = 1 << 6
    """Most of it is a question, so the next message is its answer."""


_MARKS = (string.punctuation + string.whitespace).replace("'", "").replace("_", "").encode()
_MARKS_TO_SPACES = bytes.maketrans(_MARKS, b" " * len(_MARKS))
_WIDE_MARKS = re.compile("[¿¡«»“”„…—–\u00a0，。！？、：]")
_UNSPACED_SCRIPT = re.compile("[\u3040-\u9fff\uac00-\ud7af]")


def has_question_mark(text: str) -> bool:
    return "?" in text or "？" in text or "؟" in text


def cues(text: str) -> int:
    matcher, bits = _matcher()
    found = Cue.QUESTION if has_question_mark(text) else 0
    for phrase, _, _ in matcher.find_matches_as_indexes(_plain(text), overlapping=True):
        found |= bits[phrase]
    return found


def _plain(text: str) -> str:
    text = text.lower()
    if not text.isascii():
        text = _WIDE_MARKS.sub(" ", text.replace("’", "'"))
    return f" {text.encode().translate(_MARKS_TO_SPACES).decode()} "


@cache
def _matcher() -> tuple[AhoCorasick, list[int]]:
    """Finds any of the phrases, and gives the cues of each."""
    patterns: dict[str, int] = {}
    for name, languages in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        for phrase in ",".join(languages.values()).split(","):
            pattern = phrase.strip()
            if not _UNSPACED_SCRIPT.search(pattern):
                pattern = f" {pattern} ".removesuffix("* ")
            patterns[pattern] = patterns.get(pattern, 0) | getattr(Cue, name.upper())
    return AhoCorasick(list(patterns)), list(patterns.values())
