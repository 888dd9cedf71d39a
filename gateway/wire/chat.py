"""OpenAI's chat completions."""

import re
from typing import Any

from gateway import jsonio
from gateway.conversation import Attachment, Call, Edit, Message, Rewrite, Role
from gateway.errors import InvalidRequest, WinnowError
from gateway.model import Usage
from gateway.store.memory import Memo
from gateway.wire import attachments
from gateway.wire.base import Progress, Request
from gateway.wire.fields import counted, decoded, event_data, expect, field, optional, reply_data

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_SCHEMAS = ("tools", "functions", "response_format")
_REASONING = ("reasoning_content", "reasoning")
# Once the first token has come, only such events are worth parsing.
_NOTABLE = re.compile(rb'"(?:usage|error)"\s*:\s*[{"]|"finish_reason"\s*:\s*"')
_DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)


class Chat:
    name = "chat"
    path = "/chat/completions"

    def __init__(self) -> None:
        self._known: Memo[bytes, Message] = Memo(2**25, lambda message: 2 * len(message.source))

    def parse(self, body: bytes) -> Request:
        fields = decoded(jsonio.split_object, body, None)
        model = expect(field(fields, "model"), str, "model")
        sources = decoded(jsonio.split_array, fields.get("messages", b"null"), "messages")
        if not sources:
            raise InvalidRequest("Invalid 'messages': expected at least one message.", "messages")
        messages = self._known.fill(sources, lambda gaps: [_message(sources[i], f"messages[{i}]") for i in gaps])
        stream = bool(optional(field(fields, "stream"), bool, "stream"))
        options = optional(field(fields, "stream_options"), dict, "stream_options") or {}
        limits = [optional(field(fields, name), int, name) for name in ("max_completion_tokens", "max_tokens")]
        return Request(
            body,
            fields,
            model,
            messages,
            [bytes(fields[name]) for name in _SCHEMAS if name in fields],
            stream,
            next((limit for limit in limits if limit and limit > 0), None),
            86_400 if field(fields, "prompt_cache_retention") == "24h" else None,
            hides_usage=stream and not options.get("include_usage"),
        )

    def render(self, request: Request, rewrite: Rewrite | None, model: str, ask_usage: bool) -> bytes:
        changed = {}
        if rewrite:
            sources = ((request.messages[index].source, rewrite.edits.get(index)) for index in rewrite.kept)
            changed["messages"] = jsonio.join_array(_edited(*pair) for pair in sources)
        if model != request.model:
            changed["model"] = jsonio.dumps(model)
        if ask_usage:
            options = field(request.fields, "stream_options") or {}
            changed["stream_options"] = jsonio.dumps({**options, "include_usage": True})
        return jsonio.join_object({**request.fields, **changed}) if changed else request.body

    def usage(self, reply: bytes) -> Usage | None:
        return _usage(reply_data(reply).get("usage"))

    def follow(self, event: bytes, progress: Progress) -> bool:
        if _DONE.search(event):
            progress.ended = True
        elif not progress.started or _NOTABLE.search(event):
            chunk = event_data(event)
            choices = chunk.get("choices")
            progress.started |= isinstance(choices, list) and any(map(_has_token, choices))
            progress.failed |= bool(chunk.get("error"))
            progress.usage = _usage(chunk.get("usage")) or progress.usage
            return bool(chunk.get("usage")) and not choices
        return False

    def error(self, error: WinnowError) -> bytes:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        return jsonio.dumps({"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}})

    def error_event(self, error: WinnowError) -> bytes:
        return b"data: %b\n\n" % self.error(error)


def _message(source: bytes, param: str) -> Message:
    value = expect(decoded(jsonio.loads, source, param), dict, param)
    role = _ROLES.get(expect(value.get("role"), str, f"{param}.role"))
    if role is None:
        raise InvalidRequest(f"Invalid value for '{param}.role': expected one of {', '.join(_ROLES)}.", f"{param}.role")
    content, media = value.get("content"), []
    if isinstance(content, list):
        parts = [_part(part, f"{param}.content[{place}]") for place, part in enumerate(content)]
        content = "\n".join(part for part in parts if isinstance(part, str))
        media = [part for part in parts if isinstance(part, Attachment)]
    listed = optional(value.get("tool_calls"), list, f"{param}.tool_calls") or []
    calls = [_call(call, f"{param}.tool_calls[{place}]") for place, call in enumerate(listed)]
    if value.get("function_call"):
        calls.append(_call({"function": value["function_call"]}, f"{param}.function_call"))
    return Message.of(
        role,
        optional(content, str, f"{param}.content") or "",
        calls=calls,
        attachments=media,
        name=optional(value.get("name"), str, f"{param}.name") or "",
        unseen=next((value[name] for name in _REASONING if isinstance(value.get(name), str)), ""),
        source=source,
    )


def _part(value: object, param: str) -> str | Attachment:
    part = expect(value, dict, param)
    kind = expect(part.get("type"), str, f"{param}.type")
    if kind in ("text", "refusal"):
        return expect(part.get(kind), str, f"{param}.{kind}")
    inner = part.get(kind)
    details = inner if isinstance(inner, dict) else {"url": inner}
    data = str(details.get("url") or details.get("data") or details.get("file_data") or details)
    if kind == "image_url":
        return attachments.image(data, details.get("detail") == "low")
    if kind == "input_audio":
        return attachments.audio(data)
    return attachments.file(data, str(details.get("filename") or ""))


def _call(value: object, param: str) -> Call:
    call = expect(value, dict, param)
    kind = "custom" if "custom" in call else "function"
    inner = expect(call.get(kind), dict, f"{param}.{kind}")
    arguments = inner.get("arguments", inner.get("input", ""))
    text = arguments if isinstance(arguments, str) else jsonio.dumps(arguments).decode()
    return Call(expect(inner.get("name"), str, f"{param}.{kind}.name"), text)


def _edited(source: bytes, edit: Edit | None) -> bytes:
    if edit is None:
        return source
    message = jsonio.loads(source)
    content = (message.get("content") or "") if edit.content is None else edit.content
    if isinstance(content, str):
        content = edit.before + content
    elif edit.before:
        content = [_text(edit.before), *content]
    if edit.after:
        own = content if isinstance(content, list) else [_text(content)] if content else []
        content = [*own, _text(edit.after)]
    return jsonio.dumps({**message, "content": content})


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _has_token(choice: Any) -> bool:
    delta = choice.get("delta") if isinstance(choice, dict) else None
    return isinstance(delta, dict) and any(value for name, value in delta.items() if name != "role")


def _usage(usage: Any) -> Usage | None:
    if not (prompt := counted(usage, "prompt_tokens")):
        return None
    cached = counted(usage, "prompt_tokens_details", "cached_tokens")
    written = counted(usage, "prompt_tokens_details", "cache_write_tokens")
    cached = counted(usage, "prompt_cache_hit_tokens") if cached is None else cached
    return Usage(prompt, cached, counted(usage, "cache_creation_input_tokens") if written is None else written, usage)
