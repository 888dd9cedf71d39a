"""Recognising a context overflow in an upstream's error, and the numbers that it gives."""

import re
from dataclasses import dataclass

# llama.cpp first gave its overflow as a 500. A 429 that speaks of too many tokens is a rate limit.
_STATUSES = (400, 413, 422, 500)
# A server's own words come first. What follows "input" in a validation error is the client's text.
_READ_BYTES = 1500
_ECHO = re.compile(r"""['"]input\\?['"]:""")
_SMALLEST_LIMIT = 256

_SIGNS = re.compile(
    "context_length_exceeded|maximum context length|exceeds the context (?:window|length)|exceed the configured limit"
    "|prompt is too long|exceed context limit|input is too long|too many input tokens|too large for model with"
    "|exceeds the maximum number of tokens allowed|exceed_context_size_error|exceeds the available context size"
    "|maximum prompt length is|longer than the maximum model length"
)
_WINDOW = re.compile(
    r"(?:maximum context length is |maximum model length of |too large for model with "
    r'|"n_ctx\\?": ?|\+ \d+ > )(\d{1,9})'
)
_MAX_INPUT = re.compile(r"(?:configured limit of |tokens > |tokens allowed \(?|maximum prompt length is )(\d{1,9})")
_PROMPT = re.compile(
    r'(?:resulted in |prompt is too long: |input token count \(|"n_prompt_tokens\\?": ?|exceed context limit: '
    r"|prompt contains |request contains |request has |\((?=\d+ in the messages))(\d{1,9})"
)


@dataclass(frozen=True, slots=True)
class Overflow:
    """In the model's own tokens. None for a figure that the error does not give."""

    window: int | None = None
    max_input: int | None = None
    prompt: int | None = None


def read_overflow(status: int, reply: bytes) -> Overflow | None:
    text = _ECHO.split(reply[:_READ_BYTES].decode(errors="replace").lower())[0]
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text.replace(r"\u003e", ">"))
    if status not in _STATUSES or not _SIGNS.search(text):
        return None
    found = (pattern.search(text) for pattern in (_WINDOW, _MAX_INPUT, _PROMPT))
    return Overflow(*(int(match[1]) if match and int(match[1]) >= _SMALLEST_LIMIT else None for match in found))
