"""Where a call goes that holds no conversation: to the route of the model that its JSON body or its form names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote

from gateway import jsonio
from gateway.apis.fields import check_values, decoded, setting
from gateway.config.routes import DEMO, Target
from gateway.config.settings import Config
from gateway.errors import InvalidRequest, UnknownMethod, UnknownModel
from gateway.proxy.admission import PREFIX, Incoming

ROUTE_HEADER = "x-winnow-model"

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_BOUNDARY = re.compile(r'(?i)multipart/form-data\b.*?boundary="?([^";]{1,70})')
_HEADERS = rb"(?:[^\r\n]{1,200}\r\n){0,3}"
_DISPOSITION = rb'(?i:content-disposition: ?form-data; ?name=)"?model"?(?:;[^\r\n]{0,200})?\r\n'


@dataclass(frozen=True, slots=True)
class Named:
    model: str
    renamed: Callable[[str], bytes]
    """The body with another name in its place, and otherwise as it came."""


def check_call(incoming: Incoming) -> None:
    if incoming.method not in _METHODS:
        raise UnknownMethod(f"Winnow passes on only {', '.join(_METHODS)}.")
    segments = unquote(incoming.path).replace("\\", "/").split("/")
    if any(segment.partition(";")[0] in (".", "..") for segment in segments):
        raise InvalidRequest(f"Invalid path: it must stay below {PREFIX}.")


def named_model(incoming: Incoming, body: bytes) -> Named | None:
    # Only a POST runs a model. Otherwise naming one would open all of the account behind its route.
    if incoming.method != "POST":
        return None
    content_type = incoming.headers.get("content-type", "")
    boundary = _BOUNDARY.match(content_type)
    if boundary:
        return _in_form(boundary[1].strip().encode("latin-1"), body)
    # `curl -d` sends JSON under another content type.
    if body.startswith(b"{") or (body and content_type.lower().startswith("application/json")):
        return _in_json(body)
    return None


def unnamed_target(config: Config, incoming: Incoming, problem: str) -> Target:
    """The route that the client's header names, or the only upstream there is. A host is never guessed."""
    routes = {name: route for name, route in config.routes.items() if route.provider != DEMO} or config.routes
    hosts = {(route.base_url, route.provider, route.api_key_env) for route in routes.values()}
    only = next(iter(routes)) if len(hosts) == 1 else None
    name = incoming.headers.get(ROUTE_HEADER) or only
    if name is None:
        raise UnknownModel(
            f"{problem}, so Winnow cannot tell which upstream it is for. "
            f"Name any model of that upstream in the header {ROUTE_HEADER}.",
            "model",
        )
    target = config.target(name)
    if target.holds_key:
        # Files and stored responses belong to an account, which here is shared by all of the gateway's clients.
        raise UnknownModel(f"{problem}, and Winnow lends its own keys only to calls that run a model.", "model")
    return target


def _in_json(body: bytes) -> Named | None:
    fields = decoded(jsonio.split_object, check_values(body), None)
    model = setting(fields, "model", str)
    if not model:
        return None
    return Named(model, lambda name: jsonio.join_object({**fields, "model": jsonio.dumps(name)}))


def _in_form(boundary: bytes, body: bytes) -> Named | None:
    """One search, since a form parser would copy each uploaded file and could not put the form together again."""
    field = rb"--%b\r\n%b%b%b\r\n([^\r\n]*)\r\n" % (re.escape(boundary), _HEADERS, _DISPOSITION, _HEADERS)
    matches = re.finditer(field, body)
    found = next(matches, None)
    if found is None:
        return None
    if next(matches, None):
        raise InvalidRequest("Invalid 'model': the form gives it twice.", "model")
    start, stop = found.span(1)
    model = found[1].decode(errors="replace")
    return Named(model, lambda name: b"".join([body[:start], name.encode(), body[stop:]]))
