"""The built-in upstream. It is no model: it needs no key and no network, and says what it received."""

import asyncio
import re
import time
import uuid
from collections.abc import Callable, Iterator

from gateway import jsonio
from gateway.apis.base import Json, Request
from gateway.apis.fields import encode_event
from gateway.config.routes import Target
from gateway.conversation import Message
from gateway.errors import InvalidRequest
from gateway.proxy.transports.base import DONE, EVENTS, Outbound, WholeReply
from gateway.search import tokens

# The number of a message without which the demo model will not answer.
NEEDS_HEADER = "x-demo-needs"
_QUOTED_CHARACTERS = 70
_LISTED_MESSAGES = 12

Answer = tuple[Json, Iterator[Json]]
"""The same answer, whole and as a stream's events."""


async def send(target: Target, call: Outbound) -> WholeReply:
    if call.api not in _ANSWERS or call.method != "POST":
        raise InvalidRequest(f"The model {target.name!r} only holds conversations, and stores nothing.", "model")
    request = call.wire.parse(call.body)
    size = await asyncio.to_thread(prompt_size, request)
    text = _ask(request, call.headers.get(NEEDS_HEADER)) or _describe(request, size)
    whole, events = _ANSWERS[call.api](request, text, size, tokens.count(text))
    if not request.stream:
        return WholeReply(jsonio.dumps(whole))
    end = DONE if "choices" in whole else b""
    return WholeReply(b"".join(map(encode_event, events)) + end, headers=[EVENTS], streamed=True)


def prompt_size(request: Request) -> int:
    return tokens.PER_REPLY + sum(map(tokens.size, request.messages)) + sum(map(tokens.schema_size, request.schemas))


def _ask(request: Request, number: str | None) -> str:
    """For that message, if the prompt invites it and has only a label for it."""
    if not (number and number.isdigit()):
        return ""
    prompt = "\n".join(message.content for message in request.messages)
    entries = re.findall(rf"^#{number} .*", prompt, re.MULTILINE)
    is_abridged = entries and all(entry.endswith(" tokens]") for entry in entries)
    return f"<recall>{number}</recall>" if is_abridged and "<recall>" in prompt else ""


def _describe(request: Request, size: int) -> str:
    count = len(request.messages)
    half = _LISTED_MESSAGES // 2
    lines = list(map(_line, request.messages))
    if count > _LISTED_MESSAGES:
        lines[half:-half] = [f"- ({count - _LISTED_MESSAGES} more)"]
    noun = "message" if count == 1 else "messages"
    opening = f"This is Winnow's demo upstream, not a model. It received {count} {noun}"
    return "\n".join([f"{opening} of {size:,} tokens:", *lines])


def _line(message: Message) -> str:
    text = " ".join(message.text[: 4 * _QUOTED_CHARACTERS].split())
    if len(text) > _QUOTED_CHARACTERS:
        text = f"{text[:_QUOTED_CHARACTERS]}…"
    return f"- {message.role}: {text}"


def _words(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)


def _chat(request: Request, text: str, read: int, written: int) -> Answer:
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    message = {"role": "assistant", "content": text, "refusal": None}
    choice = {"index": 0, "logprobs": None, "finish_reason": "stop"}

    def events() -> Iterator[Json]:
        chunk = {**head, "object": "chat.completion.chunk"}
        for delta in [{"role": "assistant", "content": ""}, *({"content": word} for word in _words(text))]:
            yield {**chunk, "choices": [{**choice, "delta": delta, "finish_reason": None}]}
        yield {**chunk, "choices": [{**choice, "delta": {}}]}
        if not request.hides_usage:
            yield {**chunk, "choices": [], "usage": usage}

    return {**head, "object": "chat.completion", "choices": [{**choice, "message": message}], "usage": usage}, events()


def _messages(request: Request, text: str, read: int, written: int) -> Answer:
    stop = {"stop_reason": "end_turn", "stop_sequence": None}
    whole = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": request.model, **stop}
    usage = {"input_tokens": read, "output_tokens": written}

    def events() -> Iterator[Json]:
        opening: Json = {**whole, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 0}}
        yield {"type": "message_start", "message": opening}
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        for word in _words(text):
            yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}
        yield {"type": "content_block_stop", "index": 0}
        yield {"type": "message_delta", "delta": stop, "usage": usage}
        yield {"type": "message_stop"}

    return {**whole, "content": [{"type": "text", "text": text}], "usage": usage}, events()


def _responses(request: Request, text: str, read: int, written: int) -> Answer:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "status": "completed"}
    whole = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "completed",
        "output": [{**item, "content": [part]}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events: list[tuple[str, Json]] = [
        ("created", {"response": {**whole, "status": "in_progress", "output": [], "usage": None}}),
        ("output_item.added", {"output_index": 0, "item": {**item, "status": "in_progress", "content": []}}),
        ("content_part.added", {**place, "part": {**part, "text": ""}}),
        *(("output_text.delta", {**place, "delta": word, "logprobs": []}) for word in _words(text)),
        ("output_text.done", {**place, "text": text, "logprobs": []}),
        ("content_part.done", {**place, "part": part}),
        ("output_item.done", {"output_index": 0, "item": {**item, "content": [part]}}),
        ("completed", {"response": whole}),
    ]
    return whole, ({"type": f"response.{kind}", "sequence_number": n, **data} for n, (kind, data) in enumerate(events))


_ANSWERS: dict[str, Callable[[Request, str, int, int], Answer]] = {
    "/chat/completions": _chat,
    "/messages": _messages,
    "/responses": _responses,
}
