"""Reading a JSON body within the gateway's limits, with errors that name the field."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gateway import cancellation, jsonio
from gateway.apis.base import Request
from gateway.errors import ContextOverflow, InvalidRequest, TooLarge

T = TypeVar("T")

MAX_MESSAGES = 100_000

_NAMES = {str: "a string", int: "an integer", bool: "a boolean", list: "an array", dict: "an object"}

# A million tokens are about 5 MB, in some 100,000 values.
MAX_BODY = 100_000_000
# In characters. That is about eight million tokens, and leaves the rest of a body to images and files.
MAX_TEXT = 32_000_000
# Parsed, a value of two bytes takes a hundred.
MAX_VALUES = 2_000_000

_PIECE = 2**18


def decoded(decode: Callable[[Any], T], data: Any, param: str | None) -> T:
    try:
        return decode(data)
    except ValueError as error:
        subject = f"'{param}'" if param else "request body"
        raise InvalidRequest(f"Invalid {subject}: {error}.", param) from None


def expect(value: object, kind: type[T], param: str) -> T:
    if type(value) is kind:
        return value
    problem = "Missing required parameter" if value is None else "Invalid type for"
    raise InvalidRequest(f"{problem} '{param}': expected {_NAMES[kind]}.", param)


def optional(value: object, kind: type[T], param: str) -> T | None:
    return None if value is None else expect(value, kind, param)


def field(fields: jsonio.Fields, name: str) -> Any:
    return decoded(jsonio.loads, fields[name], name) if name in fields else None


def setting(fields: jsonio.Fields, name: str, kind: type[T]) -> T | None:
    return optional(field(fields, name), kind, name)


def choice(value: object, options: Mapping[str, T], param: str) -> T:
    name = expect(value, str, param)
    if name not in options:
        raise InvalidRequest(f"Invalid value for '{param}': expected one of {', '.join(options)}.", param)
    return options[name]


def read_body(body: bytes) -> tuple[jsonio.Fields, str]:
    """The fields, unparsed, and the model."""
    fields = decoded(jsonio.split_object, body, None)
    return fields, expect(field(fields, "model"), str, "model")


def read_object(source: bytes, param: str) -> dict[str, Any]:
    return expect(decoded(jsonio.loads, source, param), dict, param)


def history(fields: jsonio.Fields, name: str, may_be_empty: bool = False) -> list[bytes]:
    """The elements of the conversation's array, unparsed."""
    if name not in fields:
        expect(None, list, name)
    sources = decoded(jsonio.split_array, fields[name], name)
    if not (sources or may_be_empty):
        raise InvalidRequest(f"Invalid '{name}': expected at least one message.", name)
    if len(sources) > MAX_MESSAGES:
        raise ContextOverflow(
            f"The request has {len(sources):,} messages and Winnow takes at most {MAX_MESSAGES:,}. "
            "Shorten the conversation.",
            name,
        )
    return sources


def output_limit(fields: jsonio.Fields, *names: str) -> int | None:
    limits = [setting(fields, name, int) for name in names]
    return next((limit for limit in limits if limit and limit > 0), None)


def event_data(event: bytes) -> dict[str, Any]:
    """The JSON object of a server-sent event; empty if it has none."""
    return reply_data(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))


def encode_event(data: Mapping[str, object]) -> bytes:
    """A server-sent event. The Responses and Messages APIs name theirs after its `type`."""
    name = b"event: %b\n" % str(data["type"]).encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, jsonio.dumps(data))


def reply_data(reply: bytes) -> dict[str, Any]:
    """An upstream's reply is relayed whatever it holds, so one that cannot be read is merely empty."""
    try:
        value = jsonio.loads(reply)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def objects_in(value: object) -> list[dict[str, Any]]:
    """The objects in an array of an upstream's JSON. Anything else has none."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def count_at(value: object, *path: str) -> int | None:
    """The count at `path` in an upstream's JSON, if there is one."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is int and value >= 0 else None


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
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return sum(int(np.count_nonzero(_opens_value(piece))) for piece in pieces)


def _opens_value(piece: NDArray[np.uint8]) -> NDArray[np.bool_]:
    marks: NDArray[np.bool_] = (piece == ord(",")) | (piece == ord("[")) | (piece == ord("{"))
    return marks
