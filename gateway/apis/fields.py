"""Reading a JSON body, with errors that name the field."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gateway import jsonio
from gateway.errors import ContextOverflow, InvalidRequest

T = TypeVar("T")

MAX_MESSAGES = 100_000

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


def counted(value: object, *path: str) -> int | None:
    """The count at `path` in an upstream's JSON, if there is one."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is int and value >= 0 else None
