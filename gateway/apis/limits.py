"""How much one request may ask of the gateway. A million tokens are about 5 MB, in some 100,000 values."""

import numpy as np

from gateway.errors import TooLarge

MAX_BODY = 100_000_000
# Parsed, a value of two bytes takes a hundred.
MAX_VALUES = 2_000_000
# Seconds for a body to arrive.
BODY_TIMEOUT = 300.0

_PIECE = 2**20


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise TooLarge(f"The request is larger than the {MAX_BODY // 10**6} MB that Winnow takes. Shorten it.")


def check_values(body: bytes) -> bytes:
    """Counts the commas and opening brackets outside strings, without parsing. Gives `body` back."""
    if len(body) <= MAX_VALUES:
        return body
    text, inside, values = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8), False, 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        quoted = np.logical_xor.accumulate(piece == ord('"')) ^ inside
        values += int(np.count_nonzero(((piece == ord(",")) | (piece == ord("[")) | (piece == ord("{"))) & ~quoted))
        if values > MAX_VALUES:
            raise TooLarge(f"The request has more than the {MAX_VALUES:,} JSON values that Winnow takes. Shorten it.")
        inside = quoted[-1]
    return body
