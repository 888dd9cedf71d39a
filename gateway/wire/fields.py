"""Reading a JSON body, with errors that name the field."""

from collections.abc import Callable
from typing import Any, TypeVar

from gateway import jsonio
from gateway.errors import InvalidRequest

T = TypeVar("T")

_NAMES = {str: "a string", int: "an integer", bool: "a boolean", list: "an array", dict: "an object"}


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


def event_data(event: bytes) -> dict[str, Any]:
    """The JSON object of a server-sent event; empty if it has none."""
    return reply_data(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))


def reply_data(reply: bytes) -> dict[str, Any]:
    """An upstream's reply is relayed whatever it holds, so one that cannot be read is merely empty."""
    try:
        value = jsonio.loads(reply)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def counted(value: object, *path: str) -> int | None:
    """The count at `path` in an upstream's JSON, if there is one."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is int and value >= 0 else None
