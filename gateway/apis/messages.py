"""Anthropic's Messages."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, cast

from gateway import jsonio
from gateway.apis.base import Json, Progress, Request, Wire, WireMessage
from gateway.apis.caching import marked, marks_of
from gateway.apis.content import REMEMBERED, MessageBuilder, typed
from gateway.apis.fields import (
    choice,
    count_at,
    decoded,
    event_data,
    expect,
    field,
    history,
    optional,
    output_limit,
    read_body,
    read_object,
    reply_data,
)
from gateway.apis.parsing import read_request
from gateway.apis.rendering import (
    THINKING_BETA,
    WireEdit,
    edited,
    mend_thinking,
    parts,
    rendered,
    thinking_treatment,
    without_thinking,
)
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
    """Those of a message's blocks that chat would have as a message, such as one tool result.

    Its `source` is the whole message.
    """

    place: int = 0
    """Among the message's groups."""
    count: int = 1
    """How many groups the message has."""
    blocks: Sequence[int] | None = None
    """Their places in the message's content. None for all of them."""


@dataclass(frozen=True, slots=True)
class _PendingGroup:
    role: Role
    builder: MessageBuilder
    blocks: list[int]
    more: Json
    """Further fields of the group."""


class Messages(Wire):
    name = "messages"
    path = "/messages"

    def __init__(self) -> None:
        self._known: Memo[bytes, list[BlockGroup]] = Memo(REMEMBERED, lambda groups: 2 * len(groups[0].source))
        self._systems: Memo[bytes, BlockGroup] = Memo(REMEMBERED, lambda system: 2 * len(system.source))

    def parse(self, body: bytes) -> Request:
        fields, model = read_body(body)
        sources = history(fields, "messages")
        groups = self._known.fill(sources, lambda gaps: (_groups(sources[i], f"messages[{i}]") for i in gaps))
        system = _system_source(fields)
        messages = [*self._systems.fill(system, lambda _: [_system(system[0])]), *chain.from_iterable(groups)]
        output = output_limit(fields, "max_tokens")
        # A thread or a compaction made from a pruned history would lose the rest of it for good.
        upstream = bool(field(fields, "thread") or field(fields, "compaction"))
        return read_request(body, fields, model, messages, output, ["output_config"], history_upstream=upstream)

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        return rendered(request, rewrite, model, _write)

    def headers(
        self, request: Request, rewrite: Rewrite | None, model: str, own: Mapping[str, str]
    ) -> Mapping[str, str]:
        betas = own.get("anthropic-beta", "")
        if THINKING_BETA in betas or not thinking_treatment(request, rewrite, model).setting:
            return own
        return {**own, "anthropic-beta": f"{betas},{THINKING_BETA}" if betas else THINKING_BETA}

    def mend(self, request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
        return mend_thinking(request, rewrite, refusal)

    def usage(self, reply: bytes) -> Usage | None:
        return _usage(reply_data(reply).get("usage"))

    def follow(self, event: bytes, progress: Progress) -> bool:
        if progress.started and not _NOTABLE.search(event):
            return False
        data = event_data(event)
        kind = data.get("type")
        starts_call = kind == "content_block_start" and b"tool_use" in event
        progress.started |= kind == "content_block_delta" or starts_call
        progress.ended |= kind == "message_stop"
        progress.failed |= kind == "error"
        holder = data.get("message", data)
        usage = holder.get("usage") if isinstance(holder, dict) else None
        if isinstance(usage, dict):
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
    builder = MessageBuilder().read(decoded(jsonio.loads, source, "system"), "system")
    return builder.build(BlockGroup, "system", source)


def _groups(source: bytes, param: str) -> list[BlockGroup]:
    message = read_object(source, param)
    role = choice(message.get("role"), _ROLES, f"{param}.role")
    content = message.get("content")
    if role == "system":
        return [_system_message(message, source, param)]
    if not isinstance(content, list):
        builder = MessageBuilder([expect(content, str, f"{param}.content")])
        return [builder.build(BlockGroup, role, source)]

    pending = _split(role, content, f"{param}.content")
    groups = []
    for place, each in enumerate(pending):
        position: Json = {"place": place, "count": len(pending), "blocks": each.blocks} if len(pending) > 1 else {}
        groups.append(each.builder.build(BlockGroup, each.role, source, **each.more, **position))
    return groups


def _system_message(message: Json, source: bytes, param: str) -> BlockGroup:
    """One in mid-list. It may have an `output_config` and no content."""
    content = message.get("content")
    if optional(message.get("output_config"), dict, f"{param}.output_config") is None and content is None:
        expect(content, str, f"{param}.content")
    builder = MessageBuilder().read(content, f"{param}.content")
    if content and not message.get("clear_at"):
        return builder.build(BlockGroup, "system", source)
    return builder.build(BlockGroup, "system", source, markable=())


def _split(role: Role, content: list[Json], param: str) -> list[_PendingGroup]:
    """Each tool result and each standing block by itself, and then all the other blocks together."""
    groups = []
    rest = MessageBuilder()
    rest_places = []
    for place, each in enumerate(content):
        where = f"{param}[{place}]"
        block, kind = typed(each, where)
        if kind == "tool_result":
            groups.append(_result(block, place, where))
        elif kind in _STANDING:
            builder = MessageBuilder()
            builder.read_part(block, where)
            groups.append(_PendingGroup("system", builder, [place], {"editable": False}))
        else:
            rest.read_part(block, where)
            rest_places.append(place)
    if groups and not rest_places:
        return groups
    if role == "assistant" and _resumes(content):
        return [*groups, _PendingGroup("tool", rest, rest_places, {"editable": False})]
    return [*groups, _PendingGroup(role, rest, rest_places, {})]


def _result(block: Json, place: int, param: str) -> _PendingGroup:
    builder = MessageBuilder().read(block.get("content"), f"{param}.content")
    builder.marks += marks_of(block)
    more = {
        "call_id": str(block.get("tool_use_id") or ""),
        "running": block.get("status") == "running",
        # One that loads tools holds nothing but their references.
        "editable": not builder.loads,
    }
    return _PendingGroup("tool", builder, [place], more)


def _resumes(blocks: list[Json]) -> bool:
    """Whether they go on with a server's tool that an earlier message called, and so cannot be parted from that one.

    They do if they have its result, or a call that it made, as code execution does.
    """
    own_ids = {str(block.get("id")) for block in blocks}
    for block in blocks:
        caller = block.get("caller")
        server_call = caller.get("tool_id") if isinstance(caller, dict) else None
        server_call = block.get("tool_use_id", server_call)
        if server_call is not None and str(server_call) not in own_ids:
            return True
    return False


def _write(request: Request, kept: Sequence[int], edits: Mapping[int, WireEdit]) -> dict[str, bytes]:
    groups = cast("Sequence[BlockGroup]", request.messages)
    fields = {}
    if _system_source(request.fields):
        kept = kept[1:]
        if 0 in edits:
            fields["system"] = jsonio.dumps(_edited(jsonio.loads(groups[0].source), edits[0]))
    sources = []
    follows_system = False
    for first, of_one_message in groupby(kept, lambda index: index - groups[index].place):
        indexes = list(of_one_message)
        if len(indexes) == groups[first].count and edits.keys().isdisjoint(indexes):
            sources.append(groups[first].source)
        else:
            message = _rebuilt([(groups[index], edits.get(index)) for index in indexes])
            # A reply of nothing but stripped thinking is left out, unless a system message needs a reply after it.
            if message["content"] or follows_system:
                sources.append(jsonio.dumps({**message, "content": message["content"] or "…"}))
        follows_system = groups[first].role == "system"
    return {**fields, "messages": jsonio.join_array(sources)}


def _rebuilt(groups: list[tuple[BlockGroup, WireEdit | None]]) -> Json:
    message = jsonio.loads(groups[0][0].source)
    whole = message.get("content")
    contents = []
    for group, edit in groups:
        content = whole if group.blocks is None else [whole[place] for place in group.blocks]
        contents.append(_edited(content, edit) if edit else content)
    if len(contents) == 1:
        return {**message, "content": contents[0]}
    return {**message, "content": [block for content in contents for block in parts(content)]}


def _edited(content: Any, edit: WireEdit) -> Any:
    if edit.strip_thinking:
        content = without_thinking(content)
    is_result = isinstance(content, list) and content and content[0]["type"] == "tool_result"
    if edit.changes_text and is_result:
        [result] = content
        content = [{**result, "content": edited(result.get("content"), edit, is_result=True)}]
    elif edit.changes_text:
        content = edited(content, edit)
    if edit.mark and content:
        content = marked(parts(content), edit.mark)
    return content


def _usage(usage: Any) -> Usage | None:
    cached = count_at(usage, "cache_read_input_tokens")
    written = count_at(usage, "cache_creation_input_tokens")
    prompt = (count_at(usage, "input_tokens") or 0) + (cached or 0) + (written or 0)
    if not prompt:
        return None
    return Usage(prompt, cached, written, usage, count_at(usage, "cache_creation", "ephemeral_1h_input_tokens"))
