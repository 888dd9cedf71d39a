"""The model that any other call names, in a JSON body or a multipart form."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from gateway import jsonio
from gateway.apis.fields import decoded, setting
from gateway.apis.limits import check_values
from gateway.errors import InvalidRequest

_BOUNDARY = re.compile(r'(?i)multipart/form-data\b.*?boundary="?([^";]{1,70})')
_HEADERS = rb"(?:[^\r\n]{1,200}\r\n){0,3}"
_DISPOSITION = rb'(?i:content-disposition: ?form-data; ?name=)"?model"?(?:;[^\r\n]{0,200})?\r\n'


@dataclass(frozen=True, slots=True)
class Named:
    model: str
    renamed: Callable[[str], bytes]
    """The body with another name in its place, and otherwise as it came."""


def named_model(content_type: str, body: bytes) -> Named | None:
    if boundary := _BOUNDARY.match(content_type):
        return _in_form(boundary[1].strip().encode("latin-1"), body)
    # `curl -d` sends JSON under another content type.
    if not (content_type.lower().startswith("application/json") and body) and not body.startswith(b"{"):
        return None
    fields = decoded(jsonio.split_object, check_values(body), None)
    model = setting(fields, "model", str)
    return Named(model, lambda name: jsonio.join_object({**fields, "model": jsonio.dumps(name)})) if model else None


def _in_form(boundary: bytes, body: bytes) -> Named | None:
    """One search, since a form parser would copy each uploaded file and could not put the form together again."""
    field = rb"--%b\r\n%b%b%b\r\n([^\r\n]*)\r\n" % (re.escape(boundary), _HEADERS, _DISPOSITION, _HEADERS)
    matches = re.finditer(field, body)
    if (found := next(matches, None)) is None:
        return None
    if next(matches, None):
        raise InvalidRequest("Invalid 'model': the form gives it twice.", "model")
    start, stop = found.span(1)
    return Named(found[1].decode(errors="replace"), lambda name: b"".join([body[:start], name.encode(), body[stop:]]))
