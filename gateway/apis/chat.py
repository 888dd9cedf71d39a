"""OpenAI's chat completions, with Claude's cache marks and thinking as litellm spells them.

Responses has the same roles, errors and usage, and takes them from here.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gateway import jsonio
from gateway.apis.base import ANTHROPIC, MARK_FIELDS, Json, Mark, Progress, Request, Wire, WireMessage
from gateway.apis.caching import marked, marks_of
from gateway.apis.content import REMEMBERED, MessageBuilder
from gateway.apis.fields import (
    choice,
    count_at,
    event_data,
    expect,
    history,
    optional,
    output_limit,
    read_body,
    read_object,
    reply_data,
    setting,
)
from gateway.apis.parsing import read_request
from gateway.apis.rendering import (
    WireEdit,
    edited,
    mend_thinking,
    parts,
    rendered,
    without_thinking,
)
from gateway.conversation import MarkField, Rewrite, Role
from gateway.errors import WinnowError
from gateway.models.model import Usage
from gateway.state.memory import Memo

ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

_ROLES: dict[str, Role] = {**ROLES, "tool": "tool", "function": "tool"}
_REASONING = ("reasoning_content", "reasoning")
# Once the first token has come, only such events are worth parsing.
_NOTABLE = re.compile(rb'"(?:usage|error)"\s*:\s*[{"]|"finish_reason"\s*:\s*"')
_DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)


class Chat(Wire):
    name = "chat"
    path = "/chat/completions"

    def __init__(self) -> None:
        self._known: Memo[bytes, WireMessage] = Memo(REMEMBERED, lambda message: 2 * len(message.source))

    def parse(self, body: bytes) -> Request:
        fields, model = read_body(body)
        sources = history(fields, "messages")
        messages = self._known.fill(sources, lambda gaps: (_message(sources[i], f"messages[{i}]") for i in gaps))
        output = output_limit(fields, "max_completion_tokens", "max_tokens")
        stream_options = setting(fields, "stream_options", dict) or {}
        hides_usage = bool(setting(fields, "stream", bool)) and not stream_options.get("include_usage")
        formats = ("functions", "response_format")
        return read_request(body, fields, model, messages, output, formats, hides_usage=hides_usage)

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        if not ask_usage:
            return rendered(request, rewrite, model, _write)
        options = {**(setting(request.fields, "stream_options", dict) or {}), "include_usage": True}
        return rendered(request, rewrite, model, _write, stream_options=jsonio.dumps(options))

    def mend(self, request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
        if request.hides_usage and rewrite and b"stream_options" in refusal:
            return replace(request, hides_usage=False)
        return mend_thinking(request, rewrite, refusal)

    def usage(self, reply: bytes) -> Usage | None:
        return read_usage(reply_data(reply), "prompt_tokens")

    def follow(self, event: bytes, progress: Progress) -> bool:
        if _DONE.search(event):
            progress.ended = True
            return False
        if progress.started and not _NOTABLE.search(event):
            return False
        chunk = event_data(event)
        listed = chunk.get("choices")
        choices = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        progress.started |= any(_has_token(each.get("delta")) for each in choices)
        progress.complete |= any(each.get("finish_reason") for each in choices)
        progress.failed |= bool(chunk.get("error"))
        progress.usage = read_usage(chunk, "prompt_tokens") or progress.usage
        return bool(chunk.get("usage")) and not choices

    def error(self, error: WinnowError) -> bytes:
        return jsonio.dumps({"error": error_details(error)})

    def error_event(self, error: WinnowError) -> bytes:
        return b"data: %b\n\n" % self.error(error)


def error_details(error: WinnowError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def read_usage(reply: Json, total: str) -> Usage | None:
    """`total` names the prompt's count. DeepSeek and litellm have fields of their own for the cache."""
    usage: Any = reply.get("usage")
    prompt = count_at(usage, total)
    if not prompt:
        return None
    details = f"{total}_details"
    cached = count_at(usage, details, "cached_tokens")
    if cached is None:
        cached = count_at(usage, "prompt_cache_hit_tokens")
    written = count_at(usage, details, "cache_write_tokens")
    if written is None:
        written = count_at(usage, "cache_creation_input_tokens")
    written_long = count_at(usage, details, "cache_creation_token_details", "ephemeral_1h_input_tokens")
    tier = reply.get("service_tier")
    return Usage(prompt, cached, written, usage, written_long, tier if isinstance(tier, str) else None)


def _message(source: bytes, param: str) -> WireMessage:
    value = read_object(source, param)
    role = choice(value.get("role"), _ROLES, f"{param}.role")
    name = optional(value.get("name"), str, f"{param}.name") or ""
    builder = MessageBuilder()
    if "thinking_blocks" in value:
        where = f"{param}.thinking_blocks"
        builder.read(optional(value["thinking_blocks"], list, where), where)
    builder.read(value.get("content"), f"{param}.content")
    if role == "assistant":
        _read_reply(builder, value, param)
    builder.marks += marks_of(value)

    more: Json = {}
    if role == "tool":
        more["call_id"] = str(value.get("tool_call_id") or "")
        more["editable"] = not builder.loads
    markable = _markable(value)
    if markable != MARK_FIELDS:
        more["markable"] = markable
    return builder.build(WireMessage, role, source, name, **more)


def _read_reply(builder: MessageBuilder, message: Json, param: str) -> None:
    # litellm gives the text of the thinking blocks under these names too.
    if not builder.unseen:
        builder.unseen = [message[name] for name in _REASONING if isinstance(message.get(name), str)][:1]
    for place, call in enumerate(optional(message.get("tool_calls"), list, f"{param}.tool_calls") or []):
        _read_call(builder, call, f"{param}.tool_calls[{place}]")
    if message.get("function_call"):
        _read_call(builder, {"function": message["function_call"]}, f"{param}.function_call")


def _read_call(builder: MessageBuilder, value: object, param: str) -> None:
    call = expect(value, dict, param)
    kind = "custom" if call.get("custom") else "function"
    inner = expect(call.get(kind), dict, f"{param}.{kind}")
    name = expect(inner.get("name"), str, f"{param}.{kind}.name")
    builder.call(name, inner.get("arguments", inner.get("input", "")), call.get("id"))
    builder.marks += marks_of(call)


def _markable(message: Json) -> tuple[MarkField, ...]:
    """OpenAI takes a mark only on a part of the content. litellm reads Anthropic's from a call or a result too."""
    if message.get("clear_at"):
        return ()
    if message.get("content") and message["role"] != "function":
        return MARK_FIELDS
    return (ANTHROPIC,) if message.get("tool_calls") or message["role"] in ("tool", "function") else ()


def _write(request: Request, kept: Sequence[int], edits: Mapping[int, WireEdit]) -> dict[str, bytes]:
    messages = request.messages
    sources = [_edited(messages[i], edits[i]) if i in edits else messages[i].source for i in kept]
    return {"messages": jsonio.join_array(sources)}


def _edited(message: WireMessage, edit: WireEdit) -> bytes:
    value = jsonio.loads(message.source)
    is_result = message.role == "tool"
    if edit.strip_thinking:
        value.pop("thinking_blocks", None)
        if isinstance(value.get("content"), list):
            value["content"] = without_thinking(value["content"]) or ""
    if edit.changes_text:
        value["content"] = edited(value.get("content"), edit, is_result=is_result)
    if edit.mark:
        _mark(value, edit.mark, is_result)
    return jsonio.dumps(value)


def _mark(message: Json, mark: Mark, is_result: bool) -> None:
    """On whatever becomes the message's last block at the provider."""
    if mark.field == ANTHROPIC and is_result:
        message[mark.field] = mark.value
    elif mark.field == ANTHROPIC and message["role"] == "assistant" and message.get("tool_calls"):
        message["tool_calls"] = marked(message["tool_calls"], mark)
    elif message.get("content"):
        message["content"] = marked(parts(message["content"]), mark)


def _has_token(delta: Any) -> bool:
    return isinstance(delta, dict) and any(value for name, value in delta.items() if name != "role")
