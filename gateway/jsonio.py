"""JSON that can be taken apart and put together again without touching the bytes of its pieces.

msgspec rejects an escaped lone surrogate, which JSON allows and JavaScript clients send when they cut a string.
The standard library takes those documents, here and nowhere else.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import msgspec
from msgspec import Raw

from gateway import cancellation

Fields = Mapping[str, Raw | bytes]

_object = msgspec.json.Decoder(dict[str, Raw])
_array = msgspec.json.Decoder(list[Raw])


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def loads(data: bytes | Raw) -> Any:
    """Raises ValueError for anything that is not JSON."""
    cancellation.check()
    try:
        try:
            return msgspec.json.decode(data)
        except msgspec.DecodeError:
            return json.loads(bytes(data).decode("utf-8-sig"), parse_constant=_refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dumps(value: object, convert: Callable[[object], object] | None = None) -> bytes:
    """`convert` is given each value of a type that JSON lacks."""
    try:
        return msgspec.json.encode(value, enc_hook=convert)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), default=convert).encode()


def split_object(data: bytes | Raw) -> dict[str, Raw]:
    try:
        return _object.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        value = loads(data)
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    return {name: Raw(dumps(item)) for name, item in value.items()}


def split_array(data: bytes | Raw) -> list[bytes]:
    try:
        # A loop lets other threads run between the copies.
        return [bytes(item) for item in _array.decode(data)]
    except (msgspec.DecodeError, RecursionError):
        value = loads(data)
    if not isinstance(value, list):
        raise ValueError("it is not an array")
    return list(map(dumps, value))


def join_object(fields: Fields) -> bytes:
    return b"{%b}" % b",".join(b"%b:%b" % (dumps(name), value) for name, value in fields.items())


def join_array(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)
