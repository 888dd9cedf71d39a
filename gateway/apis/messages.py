"""Anthropic's Messages."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, cast

from gateway import jsonio
from gateway.apis import thinking
from gateway.apis.asks import can_ask
from gateway.apis.base import Json, Progress, Request, Wire, WireMessage
from gateway.apis.caching import client_marks, marked, marks_of
from gateway.apis.content import REMEMBERED, MessageBuilder, edited, parts, typed
from gateway.apis.fields import (
    choice,
    counted,
    decoded,
    event_data,
    expect,
    field,
    history,
    output_limit,
    read_body,
    read_object,
    reply_data,
    setting,
)
from gateway.apis.rendering import Change, rendered
from gateway.apis.schemas import read_schemas
from gateway.conversation import Rewrite, Role
from gateway.errors import ContextOverflow, WinnowError
from gateway.models.model import Usage
from gateway.state.memory import Memo

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
# Blocks that stand for history or tools that are no longer in the request. They are kept as system messages are.
_STANDING = ("compaction", "mcp_tool_listing")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_NOTABLE = re.compile(rb'"(?:message_(?:start|delta|stop)|error)"')


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class BlockGroup(WireMessage):
    """Some of a message's blocks: in chat each tool result is a message of its own. `source` is the whole message."""

    place: int = 0
    count: int = 1
    blocks: Sequence[int] | None = None
    """None for all of them."""


class Messages(Wire):
    name = "messages"
    path = "/messages"

    def __init__(self) -> None:
        self._known: Memo[bytes, list[BlockGroup]] = Memo(REMEMBERED, lambda shares: 2 * len(shares[0].source))
        self._systems: Memo[bytes, BlockGroup] = Memo(REMEMBERED, lambda system: 2 * len(system.source))

    def parse(self, body: bytes) -> Request:
        fields, model = read_body(body)
        sources = history(fields, "messages")
        shares = self._known.fill(sources, lambda gaps: [_shares(sources[i], f"messages[{i}]") for i in gaps])
        system = _system_source(fields)
        messages = [*self._systems.fill(system, lambda _: [_system(system[0])]), *chain.from_iterable(shares)]
        schemas = read_schemas(fields, "output_config")
        stream, output = bool(setting(fields, "stream", bool)), output_limit(fields, "max_tokens")
        # A thread or a compaction made from a pruned history would lose the rest of it for good.
        upstream = bool(field(fields, "thread") or field(fields, "compaction"))
        marks = client_marks(fields, messages, schemas.marks)
        return Request(
            body=body,
            fields=fields,
            model=model,
            messages=messages,
            schemas=schemas.shown,
            server_tools=schemas.server_tools,
            stream=stream,
            output=output,
            marks=marks,
            can_ask=can_ask(fields, messages, output, schemas.server_tools),
            history_upstream=upstream,
        )

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        return rendered(request, rewrite, model, _write)

    def headers(
        self, request: Request, rewrite: Rewrite | None, model: str, own: Mapping[str, str]
    ) -> Mapping[str, str]:
        betas = own.get("anthropic-beta", "")
        if thinking.BETA in betas or not thinking.treatment(request, rewrite, model).setting:
            return own
        return {**own, "anthropic-beta": f"{betas},{thinking.BETA}" if betas else thinking.BETA}

    def mend(self, request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
        return thinking.mend(request, rewrite, refusal)

    def usage(self, reply: bytes) -> Usage | None:
        return _usage(reply_data(reply).get("usage"))

    def follow(self, event: bytes, progress: Progress) -> bool:
        if progress.started and not _NOTABLE.search(event):
            return False
        data = event_data(event)
        kind, holder = data.get("type"), data.get("message", data)
        progress.started |= kind == "content_block_delta" or (kind == "content_block_start" and b"tool_use" in event)
        progress.ended |= kind == "message_stop"
        progress.failed |= kind == "error"
        if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
            # The closing counts are running totals, and may leave out those of the prompt or give them as zero.
            known = progress.usage.reported if progress.usage else {}
            totals = known | {name: value for name, value in usage.items() if value is not None}
            progress.usage = _usage(totals) or progress.usage
        return False

    def error(self, error: WinnowError) -> bytes:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        # Anthropic's errors have no code, so its clients know an overflow by these words.
        message = f"prompt is too long: {error}" if error.code == ContextOverflow.code else str(error)
        return jsonio.dumps({"type": "error", "error": {"type": kind, "message": message}})

    def error_event(self, error: WinnowError) -> bytes:
        return b"event: error\ndata: %b\n\n" % self.error(error)


def _system_source(fields: jsonio.Fields) -> list[bytes]:
    source = bytes(fields.get("system", b"null"))
    return [] if source in (b"null", b'""', b"[]") else [source]


def _system(source: bytes) -> BlockGroup:
    return MessageBuilder().read(decoded(jsonio.loads, source, "system"), "system").build(BlockGroup, "system", source)


def _shares(source: bytes, param: str) -> list[BlockGroup]:
    value = read_object(source, param)
    role, content = choice(value.get("role"), _ROLES, f"{param}.role"), value.get("content")
    if not isinstance(content, list):
        return [MessageBuilder([expect(content, str, f"{param}.content")]).build(BlockGroup, role, source)]
    apart: list[tuple[Role, MessageBuilder, list[int], Json]] = []
    rest, others = MessageBuilder(), []
    for place, each in enumerate(content):
        where = f"{param}.content[{place}]"
        block, kind = typed(each, where)
        if kind == "tool_result":
            result = MessageBuilder().read(block.get("content"), f"{where}.content")
            result.marks += marks_of(block)
            apart.append(("tool", result, [place], _result_fields(block, result)))
        elif kind in _STANDING:
            apart.append(("system", MessageBuilder().read([block], where), [place], {"editable": False}))
        else:
            rest.read_part(block, where)
            others.append(place)
    if others or not apart:
        resumes = role == "assistant" and _resumes(content)
        apart.append(("tool" if resumes else role, rest, others, {"editable": not resumes}))
    if len(apart) == 1:
        return [apart[0][1].build(BlockGroup, apart[0][0], source, **apart[0][3])]
    return [
        builder.build(BlockGroup, own, source, place=place, count=len(apart), blocks=blocks, **more)
        for place, (own, builder, blocks, more) in enumerate(apart)
    ]


def _result_fields(block: Json, result: MessageBuilder) -> Json:
    call_id = str(block.get("tool_use_id") or "")
    return {"call_id": call_id, "running": block.get("status") == "running", "editable": not result.lasting}


def _resumes(blocks: list[Json]) -> bool:
    """It has the result of a server's tool that an earlier message called, and so cannot be parted from that one."""
    called = {str(block.get("id")) for block in blocks}
    return any("tool_use_id" in block and str(block["tool_use_id"]) not in called for block in blocks)


def _write(request: Request, kept: Sequence[int], changes: Mapping[int, Change]) -> dict[str, bytes]:
    shares, fields, sources = cast("Sequence[BlockGroup]", request.messages), {}, []
    if _system_source(request.fields):
        kept = kept[1:]
        if 0 in changes:
            fields["system"] = jsonio.dumps(_changed(jsonio.loads(shares[0].source), changes[0]))
    for first, group in groupby(kept, lambda index: index - shares[index].place):
        together = list(group)
        if len(together) == shares[first].count and changes.keys().isdisjoint(together):
            sources.append(shares[first].source)
        elif (message := _rebuilt([(shares[index], changes.get(index)) for index in together]))["content"]:
            sources.append(jsonio.dumps(message))
    return {**fields, "messages": jsonio.join_array(sources)}


def _rebuilt(shares: list[tuple[BlockGroup, Change | None]]) -> Json:
    message = jsonio.loads(shares[0][0].source)
    content, contents = message["content"], []
    for share, change in shares:
        own = content if share.blocks is None else [content[place] for place in share.blocks]
        contents.append(_changed(own, change) if change else own)
    return {**message, "content": contents[0] if len(contents) == 1 else list(chain.from_iterable(contents))}


def _changed(content: Any, change: Change) -> Any:
    if change.strip_thinking:
        content = thinking.stripped(content)
    if change.edit and content and isinstance(content, list) and content[0]["type"] == "tool_result":
        content = [{**content[0], "content": edited(content[0].get("content"), change.edit)}]
    elif change.edit:
        content = edited(content, change.edit)
    return (marked(parts(content), change.mark) or content) if change.mark else content


def _usage(usage: Any) -> Usage | None:
    cached, written = counted(usage, "cache_read_input_tokens"), counted(usage, "cache_creation_input_tokens")
    prompt = (counted(usage, "input_tokens") or 0) + (cached or 0) + (written or 0)
    return Usage(prompt, cached, written, usage) if prompt else None
