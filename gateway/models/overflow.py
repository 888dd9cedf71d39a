"""Recognising a context overflow in an upstream's error, and the numbers that it gives."""

import re
from dataclasses import dataclass

# llama.cpp first gave its overflow as a 500. A 429 that speaks of too many tokens is a rate limit.
_STATUSES = (400, 413, 422, 500)
# A server's own words come first. What follows "input" in a validation error is the client's text.
_READ_BYTES = 1500
_ECHO = re.compile(r"""['"]input\\?['"]:""")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_SMALLEST_LIMIT = 256


def _any_of(*patterns: str, then: str = "") -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(patterns)}){then}")


# Every server words it anew, but each names the prompt's size or the context's, and says that it is too much.
_SIZE = _any_of(
    r"context[ _](?:length|window|size|limit)",
    r"(?:input|prompt|model|sequence) length",
    r"(?:inputs?|prompt)[`']? tokens?\b",
    r"(?:input|prompt|conversation|messages?) (?:is |are )?too long",
    r"(?:length of|tokens in) the (?:input|prompt|messages)",
    r"(?<!output )(?<!completion )token limit",
)
_EXCESS = _any_of(
    "exceed",
    "overflow",
    "maximum",
    "reduce",
    r"too (?:long|large|many)",
    r"(?:longer|larger|greater) than",
    r"(?:must|should) be (?:<|less|at most|\[)",
    r"(?:is|of) only \d",
)
# These limit tokens too, but not those of one prompt.
_ALLOWANCE = _any_of(r"rate.?limit", r"per (?:min|hour|day)", "quota", "throttl", "please wait", "credits", "daily")

_FIGURE = r"(\d{1,9})"
_WINDOW = _any_of(
    r"context (?:length|window|size) (?:is only |of only |is |of |\()",
    "maximum model length of ",
    "too large for model with ",
    r'"n_ctx\\?": ?',
    r"\+ \d+ > ",
    r"max_new_tokens[`']? must (?:be <= |not exceed )",
    "while limit is ",
    then=_FIGURE,
)
_MAX_INPUT = _any_of(
    r"(?:configured|the) limit of ",
    "tokens > ",
    r"tokens allowed \(?",
    "maximum prompt length is ",
    "token limit: ",
    "prompt cannot exceed ",
    r"input length should be \[1, ",
    then=_FIGURE,
)
_PROMPT = _any_of(
    "resulted in ",
    "prompt is too long: ",
    r"token count (?:\(|of )",
    r'"n_prompt_tokens\\?": ?',
    "exceed context limit: ",
    r"(?:prompt|request) (?:contains|has) ",
    r"\((?=\d+ in the messages)",
    r"you passed (?=\d+ input tokens)",
    r"the input \(",
    "given: ",
    "current length is ",
    then=_FIGURE,
)


@dataclass(frozen=True, slots=True)
class Overflow:
    """In the model's own tokens. None for a figure that the error does not give."""

    window: int | None = None
    max_input: int | None = None
    prompt: int | None = None


def read_overflow(status: int, reply: bytes) -> Overflow | None:
    """`reply` is the body of an error. None if that is not an overflow."""
    if status not in _STATUSES:
        return None
    text = reply[:_READ_BYTES].decode(errors="replace").lower()
    text = _ECHO.split(text)[0].replace(r"\u003e", ">").replace(r"\u003c", "<")
    text = _THOUSANDS_COMMA.sub("", text)
    if not (_SIZE.search(text) and _EXCESS.search(text)) or _ALLOWANCE.search(text):
        return None
    return Overflow(_figure(_WINDOW, text), _figure(_MAX_INPUT, text), _figure(_PROMPT, text))


def _figure(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    figure = int(match[1]) if match else 0
    return figure if figure >= _SMALLEST_LIMIT else None
