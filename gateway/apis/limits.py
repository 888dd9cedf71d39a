"""How much one request may ask of the gateway. A million tokens are about 5 MB, in some 100,000 values."""

import numpy as np
from numpy.typing import NDArray

from gateway import cancellation
from gateway.apis.base import Request
from gateway.errors import TooLarge

MAX_BODY = 100_000_000
# In characters. That is about eight million tokens, and leaves the rest of a body to images and files.
MAX_TEXT = 32_000_000
# Parsed, a value of two bytes takes a hundred.
MAX_VALUES = 2_000_000
# Seconds for a body to arrive.
BODY_TIMEOUT = 300.0

_PIECE = 2**18


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise TooLarge(f"The request is larger than the {MAX_BODY // 10**6} MB that Winnow takes. Shorten it.")


def text_length(request: Request) -> int:
    """In characters, without attachments."""
    texts = [len(message.text) + len(message.unseen) for message in request.messages]
    return sum(texts) + sum(map(len, request.schemas))


def check_text(request: Request) -> None:
    if len(request.body) > MAX_TEXT and text_length(request) > MAX_TEXT:
        raise TooLarge(f"The request has more than the {MAX_TEXT:,} characters of text that Winnow takes. Shorten it.")


def check_values(body: bytes) -> bytes:
    """Counts the commas and opening brackets outside strings, without parsing. Gives `body` back."""
    if len(body) <= MAX_VALUES or _most_values(body) <= MAX_VALUES:
        return body
    values = 0
    in_string = False
    escape = b""
    for start in range(0, len(body), _PIECE):
        cancellation.check()
        unescaped = (escape + body[start : start + _PIECE]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        # An escape may begin in one piece and end in the next.
        escape = b"\\" if unescaped.endswith(b"\\") else b""
        piece = np.frombuffer(unescaped, np.uint8)
        quoted = np.logical_xor.accumulate(piece == ord('"')) ^ in_string
        values += int(np.count_nonzero(_opens_value(piece) & ~quoted))
        if values > MAX_VALUES:
            raise TooLarge(f"The request has more than the {MAX_VALUES:,} JSON values that Winnow takes. Shorten it.")
        in_string = quoted[-1]
    return body


def _most_values(body: bytes) -> int:
    """The same count without regard to strings, which is quicker."""
    data = np.frombuffer(body, np.uint8)
    return sum(int(np.count_nonzero(_opens_value(data[at : at + _PIECE]))) for at in range(0, len(data), _PIECE))


def _opens_value(piece: NDArray[np.uint8]) -> NDArray[np.bool_]:
    marks: NDArray[np.bool_] = (piece == ord(",")) | (piece == ord("[")) | (piece == ord("{"))
    return marks
