"""OpenAI's chat completions, with Claude's cache marks and thinking as litellm spells them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gateway import jsonio
from gateway.apis import thinking
from gateway.apis.asks import can_ask
from gateway.apis.base import Json, Mark, Progress, Request, Wire, WireMessage
from gateway.apis.caching import ANTHROPIC, client_marks, marked, marks_of
from gateway.apis.content import REMEMBERED, MessageBuilder, edited, parts
from gateway.apis.fields import (
    choice,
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
from gateway.apis.openai import ROLES, error_details, read_usage
from gateway.apis.rendering import Change, rendered
from gateway.apis.schemas import read_schemas
from gateway.conversation import Rewrite, Role
from gateway.errors import WinnowError
from gateway.models.model import Usage
from gateway.state.memory import Memo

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
        messages = self._known.fill(sources, lambda gaps: [_message(sources[i], f"messages[{i}]") for i in gaps])
        schemas = read_schemas(fields, "functions", "response_format")
        stream, options = bool(setting(fields, "stream", bool)), setting(fields, "stream_options", dict) or {}
        output = output_limit(fields, "max_completion_tokens", "max_tokens")
        marks, hides_usage = client_marks(fields, messages, schemas.marks), stream and not options.get("include_usage")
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
            hides_usage=hides_usage,
        )

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        if not ask_usage:
            return rendered(request, rewrite, model, _write)
        options = {**(setting(request.fields, "stream_options", dict) or {}), "include_usage": True}
        return rendered(request, rewrite, model, _write, stream_options=jsonio.dumps(options))

    def mend(self, request: Request, rewrite: Rewrite | None, refusal: bytes) -> Request | None:
        if request.hides_usage and rewrite and b"stream_options" in refusal:
            return replace(request, hides_usage=False)
        return thinking.mend(request, rewrite, refusal)

    def usage(self, reply: bytes) -> Usage | None:
        return read_usage(reply_data(reply).get("usage"), "prompt_tokens")

    def follow(self, event: bytes, progress: Progress) -> bool:
        if _DONE.search(event):
            progress.ended = True
        elif not progress.started or _NOTABLE.search(event):
            chunk = event_data(event)
            listed = chunk.get("choices")
            choices = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
            progress.started |= any(_has_token(each.get("delta")) for each in choices)
            progress.complete |= any(each.get("finish_reason") for each in choices)
            progress.failed |= bool(chunk.get("error"))
            progress.usage = read_usage(chunk.get("usage"), "prompt_tokens") or progress.usage
            return bool(chunk.get("usage")) and not choices
        return False

    def error(self, error: WinnowError) -> bytes:
        return jsonio.dumps({"error": error_details(error)})

    def error_event(self, error: WinnowError) -> bytes:
        return b"data: %b\n\n" % self.error(error)


def _message(source: bytes, param: str) -> WireMessage:
    value = read_object(source, param)
    role, builder = choice(value.get("role"), _ROLES, f"{param}.role"), MessageBuilder()
    if "thinking_blocks" in value:
        builder.read(optional(value["thinking_blocks"], list, f"{param}.thinking_blocks"), f"{param}.thinking_blocks")
    builder.read(value.get("content"), f"{param}.content")
    if role == "assistant":
        # litellm gives the text of the thinking blocks here too.
        builder.unseen = builder.unseen or [value[name] for name in _REASONING if isinstance(value.get(name), str)][:1]
        for place, call in enumerate(optional(value.get("tool_calls"), list, f"{param}.tool_calls") or []):
            _read_call(builder, call, f"{param}.tool_calls[{place}]")
        if value.get("function_call"):
            _read_call(builder, {"function": value["function_call"]}, f"{param}.function_call")
    builder.marks += marks_of(value)
    name = optional(value.get("name"), str, f"{param}.name") or ""
    if role == "tool":
        return builder.build(WireMessage, role, source, name, call_id=str(value.get("tool_call_id") or ""))
    return builder.build(WireMessage, role, source, name)


def _read_call(builder: MessageBuilder, value: object, param: str) -> None:
    call = expect(value, dict, param)
    kind = "custom" if call.get("custom") else "function"
    inner = expect(call.get(kind), dict, f"{param}.{kind}")
    name = expect(inner.get("name"), str, f"{param}.{kind}.name")
    builder.call(name, inner.get("arguments", inner.get("input", "")), call.get("id"))
    builder.marks += marks_of(call)


def _write(request: Request, kept: Sequence[int], changes: Mapping[int, Change]) -> dict[str, bytes]:
    messages = request.messages
    sources = [_changed(messages[i], changes[i]) if i in changes else messages[i].source for i in kept]
    return {"messages": jsonio.join_array(sources)}


def _changed(piece: WireMessage, change: Change) -> bytes:
    message = jsonio.loads(piece.source)
    if change.strip_thinking:
        message.pop("thinking_blocks", None)
        if isinstance(message.get("content"), list):
            message["content"] = thinking.stripped(message["content"]) or ""
    if change.edit:
        message["content"] = edited(message.get("content"), change.edit)
    return jsonio.dumps(message | _marking(piece, message, change.mark) if change.mark else message)


def _marking(piece: WireMessage, message: Json, mark: Mark) -> Json:
    """On whatever becomes the message's last block at the provider."""
    if mark.field == ANTHROPIC and piece.role == "tool":
        return {mark.field: mark.value}
    if mark.field == ANTHROPIC and piece.calls and message.get("tool_calls"):
        return {"tool_calls": marked(message["tool_calls"], mark)}
    return {"content": marked(parts(message.get("content")), mark) or message.get("content")}


def _has_token(delta: Any) -> bool:
    return isinstance(delta, dict) and any(value for name, value in delta.items() if name != "role")
