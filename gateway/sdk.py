"""Requests and replies as an SDK has them: dicts that may hold its own objects, or bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from gateway import jsonio
from gateway.apis import CHAT, MESSAGES, WIRES, guess_wire
from gateway.apis.base import Json, Request, Wire
from gateway.apis.fields import choice
from gateway.conversation import Plan
from gateway.engine import Pruned
from gateway.errors import InvalidRequest
from gateway.models.model import Usage

Body = TypeVar("Body", Json, bytes)

# The fields in which the APIs carry a conversation.
_HISTORY = ("messages", "input")


@dataclass(frozen=True)
class Result(Generic[Body]):
    """What to send in place of a request. Tokens are as Winnow counts them, with tools and attachments."""

    body: Body = field(repr=False)
    """A dict for a dict, and bytes for bytes."""
    headers: Mapping[str, str] = field(repr=False)
    """The caller's own, with any that the pruned body needs."""
    tokens_in: int
    tokens_out: int
    wire: Wire = field(repr=False)
    pruned: Pruned = field(repr=False)

    @property
    def tokens_saved(self) -> int:
        return self.tokens_in - self.tokens_out

    @property
    def plan(self) -> Plan:
        return self.pruned.plan

    @property
    def messages(self) -> list[Any]:
        """The body's `messages`, or in the Responses API its `input`."""
        body = jsonio.loads(self.body) if isinstance(self.body, bytes) else self.body
        history = body.get("messages") or body.get("input") or []
        return [{"role": "user", "content": history}] if isinstance(history, str) else history


def parse_body(body: bytes | Mapping[str, Any], api: str | None) -> tuple[Wire, Request]:
    data = body if isinstance(body, bytes) else _encoded(body)
    wires = {wire.name: wire for wire in WIRES}
    wire = choice(api, wires, "api") if api else guess_wire(data)
    return wire, wire.parse(data)


def _encoded(body: Mapping[str, Any]) -> bytes:
    """Leaves out any argument of an SDK that is not JSON, such as a timeout object or a class."""
    if not isinstance(body, Mapping):
        raise InvalidRequest("Expected a request as a dict or as bytes. For a list of messages, use winnow.prune.")
    fields = {}
    for name, value in body.items():
        try:
            fields[name] = jsonio.dumps(value, as_sent)
        except (TypeError, RecursionError) as error:
            if name in _HISTORY:
                raise InvalidRequest(f"Invalid '{name}': {error}.", name) from None
    return jsonio.join_object(fields)


def as_sent(value: object) -> object:
    """An SDK's own object, such as a reply that was appended to the history, as the SDK would send it."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")


def result_of(
    body: bytes | Mapping[str, Any], wire: Wire, pruned: Pruned, own_headers: Mapping[str, str] | None
) -> Result[Any]:
    request = pruned.request
    rendered = wire.render(request, pruned.rewrite, request.model, False)
    forwarded: Any = rendered if isinstance(body, bytes) else _merged(body, request, rendered)
    headers = {name.lower(): value for name, value in (own_headers or {}).items()}
    # Claude's thinking needs the same header whichever API carries it.
    needed = MESSAGES.headers(request, pruned.rewrite, request.model, headers)
    return Result(forwarded, needed, pruned.conversation.total, pruned.plan.tokens, wire, pruned)


def _merged(body: Mapping[str, Any], request: Request, rendered: bytes) -> Json:
    """The caller's own values, but for those that pruning changed."""
    merged = dict(body)
    for name in _HISTORY:
        if isinstance(body.get(name), list | tuple):
            merged[name] = list(body[name])
    if rendered is not request.body:
        for name, value in jsonio.split_object(rendered).items():
            if value != request.fields.get(name):
                merged[name] = jsonio.loads(value)
    return merged


def usage_of(wire: Wire, reply: object) -> Usage | None:
    if isinstance(reply, bytes):
        return wire.usage(reply)
    usage = reply.get("usage", reply) if isinstance(reply, Mapping) else getattr(reply, "usage", reply)
    data = jsonio.dumps({"usage": usage}, as_sent)
    # LiteLLM reports in the shape of chat completions, whatever the API.
    return CHAT.usage(data) or wire.usage(data)
