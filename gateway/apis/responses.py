"""OpenAI's Responses: the API around the items of `input`."""

import re
from collections.abc import Mapping, Sequence
from typing import cast

from gateway import jsonio
from gateway.apis import thinking
from gateway.apis.base import Progress, Request, Wire
from gateway.apis.chat import error_details, read_usage
from gateway.apis.fields import event_data, field, history, output_limit, read_body, reply_data
from gateway.apis.items import Item, ItemReader, edited_items
from gateway.apis.parsing import read_request
from gateway.apis.rendering import WireEdit, rendered
from gateway.conversation import Rewrite
from gateway.errors import WinnowError
from gateway.models.model import Usage

_ENDINGS = ("response.completed", "response.incomplete")
_FAILURES = ("response.failed", "error")
# Pruning speaks of messages, whatever the API.
_PARAMS: dict[str | None, str] = {"messages": "input"}
_NOTABLE = re.compile(rb'"(?:response\.(?:completed|incomplete|failed)|error)"')
_BLANK_LINE = re.compile(rb"\n\r?\n")


class Responses(Wire):
    name = "responses"
    path = "/responses"

    def __init__(self) -> None:
        self._reader = ItemReader()

    def parse(self, body: bytes) -> Request:
        fields, model = read_body(body)
        upstream = bool(field(fields, "previous_response_id") or field(fields, "conversation"))
        listed, references = self._reader.read(_input(fields))
        messages = [*self._reader.instructions(_instructions(fields)), *listed]
        # With no input at all, it comes from a prompt that the provider stores.
        upstream = upstream or references or not listed
        output = output_limit(fields, "max_output_tokens")
        compacts = bool(listed) and listed[-1].type == "compaction_trigger"
        stored = field(fields, "store") is not False and not compacts
        return read_request(
            body, fields, model, messages, output, ["text"], history_upstream=upstream, stored=stored, compacts=compacts
        )

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        return rendered(request, rewrite, model, _write)

    def mend(self, request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
        return thinking.mend(request, rewrite, refusal)

    def usage(self, reply: bytes) -> Usage | None:
        return read_usage(reply_data(reply), "input_tokens")

    def follow(self, event: bytes, progress: Progress) -> bool:
        if progress.started and not _NOTABLE.search(event):
            return False
        data = event_data(event)
        kind = str(data.get("type"))
        progress.started |= kind.endswith((".delta", ".output_item.done"))
        progress.ended |= kind in _ENDINGS
        progress.failed |= kind in _FAILURES or bool(data.get("error"))
        response = data.get("response")
        if isinstance(response, dict):
            progress.usage = read_usage(response, "input_tokens") or progress.usage
        return False

    def error(self, error: WinnowError) -> bytes:
        return jsonio.dumps({"error": {**error_details(error), "param": _PARAMS.get(error.param, error.param)}})

    def error_event(self, error: WinnowError) -> bytes:
        """The API's own error event is flat, but the SDK raises only for one with an `error` object."""
        details = error_details(error)
        return b"event: error\ndata: %b\n\n" % jsonio.dumps({**details, "type": "error", "error": details})


def response_id(reply: bytes) -> str | None:
    """From a whole reply, or from some whole events of a stream."""
    whole = [reply_data(reply)] if reply.lstrip().startswith(b"{") else []
    responses = whole or (event_data(event).get("response") for event in _BLANK_LINE.split(reply))
    ids = (response.get("id") for response in responses if isinstance(response, dict))
    return next((each for each in ids if isinstance(each, str)), None)


def _input(fields: jsonio.Fields) -> list[bytes]:
    opening = memoryview(fields.get("input", b"null"))[:4].tobytes()
    if opening.startswith(b'"'):
        return [b'{"role":"user","content":%b}' % bytes(fields["input"])]
    return [] if opening == b"null" else history(fields, "input", may_be_empty=True)


def _instructions(fields: jsonio.Fields) -> list[bytes]:
    source = bytes(fields.get("instructions", b"null"))
    return [] if source in (b"null", b'""') else [source]


def _write(request: Request, kept: Sequence[int], edits: Mapping[int, WireEdit]) -> dict[str, bytes]:
    items = cast("Sequence[Item]", request.messages)
    listed = kept[1:] if _instructions(request.fields) else kept
    sources = [edited_items(items[i], edits[i]) if i in edits else items[i].source for i in listed]
    return {"input": jsonio.join_array(filter(None, sources))}
