"""Requests, request logs and the exports of chat applications, each read as a snapshot of a conversation."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from gateway import jsonio
from gateway.apis import CHAT, MESSAGES, RESPONSES, guess_wire
from gateway.apis.base import Json, Wire
from gateway.models.model import Usage
from gateway.replay.transcripts import NO_MODEL, SavedRequest, Snapshot, find_replies

EXPECTED = "expected a request with `messages` or `input`, a list of messages, a chat's export or an agent's session"

# Where logs and batch files keep the request, and its time.
_WRAPPERS = ("proxy_server_request", "request", "body", "request_body")
_TIMES = ("startTime", "time", "timestamp", "created_at", "created")
# A count of seconds this large would be a date in the year 5138, so it is of milliseconds.
_MILLISECONDS = 1e11
# What exports call the speakers. ShareGPT's tool calls and results have no ids, so they are read as plain text.
_SPEAKERS = {
    **dict.fromkeys(("human", "user", "observation", "tool"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
    "system": "system",
}


class NoConversation(ValueError):
    """The value is in none of the known formats."""


@dataclass(frozen=True)
class _Said:
    """A message of an export."""

    speaker: str
    text: str
    time: object = None


def read_snapshot(value: Any, place: str, timed: bool) -> Snapshot | None:
    """None for a chat or an event with nothing in it. Without `timed`, times are left aside. Raises ValueError."""
    if isinstance(value, list) or is_message(value):
        messages = value if isinstance(value, list) else [value]
        return replace(_snapshot({"messages": messages}, place), original=messages)
    if not isinstance(value, dict):
        raise NoConversation(EXPECTED)
    for key, read in _EXPORTS.items():
        if key in value:
            return _exported(list(read(value)), _model_of_export(value), place, timed)
    if str(value.get("type")).endswith(("-create", "-update")) and "body" in value:
        return _langfuse_event(value, place, timed)
    return _logged(value, place, timed)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def seconds(stamp: object) -> float | None:
    """Only the gaps between times matter, so one with no zone is taken for UTC."""
    text = "" if stamp is None else str(stamp).strip()
    if not text:
        return None
    if text.replace(".", "", 1).isdecimal():
        number = float(text)
        return number / 1000 if number > _MILLISECONDS else number
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"the time {text[:40]!r} is neither Unix seconds nor like 2027-01-04T09:30:00Z. "
            "Give --gap to leave the file's times aside."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _snapshot(body: Json, place: str) -> Snapshot:
    data = jsonio.dumps({**body, "model": body.get("model") or NO_MODEL})
    wire = guess_wire(data)
    request = wire.parse(data)
    key = "input" if wire is RESPONSES else "messages"
    messages = body[key] if isinstance(body[key], list) else [{"role": "user", "content": body[key] or ""}]
    if not request.messages:
        raise ValueError("the request has no messages")
    fields = {name: bytes(value) for name, value in request.fields.items() if name not in ("model", key)}
    whole = SavedRequest(place, wire.name, body.get("model") or None, fields, list(map(jsonio.dumps, messages)))
    return Snapshot(whole, find_replies(messages), original=body)


def _logged(entry: Json, place: str, timed: bool) -> Snapshot:
    """A request, or a log's entry that holds one."""
    snapshot = _snapshot(_request_in(entry), place)
    stamp = next(filter(None, map(entry.get, _TIMES)), None)
    response = _decoded(entry.get("response"))
    reported = response.get("usage") if isinstance(response, dict) else None
    if not reported and "prompt_tokens" in entry:
        reported = {name: entry.get(name) for name in ("prompt_tokens", "completion_tokens")}
    usage, output_tokens = logged_usage(reported)
    time = seconds(stamp) if timed else None
    return replace(snapshot, whole=replace(snapshot.whole, time=time, usage=usage, output_tokens=output_tokens))


def _request_in(entry: Json) -> Json:
    for key in _WRAPPERS:
        inner = _decoded(entry.get(key))
        if isinstance(inner, dict) and isinstance(inner.get("body"), dict):
            inner = inner["body"]
        if _is_request(inner):
            return dict(inner)
    if not _is_request(entry):
        keys = ", ".join(map(ascii, list(entry)[:8])) or "no keys"
        raise NoConversation(f"{EXPECTED}; this has {keys}")
    if "startTime" not in entry:
        return entry
    # LiteLLM's payload has the messages among fields that are no part of the request.
    parameters = entry.get("model_parameters")
    tools = parameters.get("tools") if isinstance(parameters, dict) else None
    request = {"model": entry.get("model"), "messages": _decoded(entry.get("messages"))}
    if not request["messages"] or isinstance(request["messages"], dict):
        raise ValueError("LiteLLM logged no messages; set `store_prompts_in_spend_logs: true` in its configuration")
    return {**request, "tools": tools} if tools else request


def _is_request(value: object) -> bool:
    return isinstance(value, dict) and ("messages" in value or "input" in value)


def _decoded(value: Any) -> Any:
    """Databases export a JSON column as a string."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        return json.loads(value)
    return value


def logged_usage(reported: object) -> tuple[Usage | None, int | None]:
    """The prompt's usage and the output tokens, in the words of whichever API."""
    if not isinstance(reported, dict):
        return None, None
    reported = _with_whole_counts(reported)
    if "prompt_tokens" in reported:
        wire: Wire = CHAT
    else:
        wire = RESPONSES if "input_tokens_details" in reported else MESSAGES
    output = reported.get("completion_tokens", reported.get("output_tokens"))
    return wire.usage(jsonio.dumps({"usage": reported})), output if isinstance(output, int) else None


def _with_whole_counts(usage: Json) -> Json:
    """A database or a data frame may export a count as 12.0 or as "12"."""
    counts = dict(usage)
    for name, value in usage.items():
        if isinstance(value, dict):
            counts[name] = _with_whole_counts(value)
        elif name.endswith("_tokens"):
            with suppress(msgspec.ValidationError):
                counts[name] = msgspec.convert(value, int, strict=False)
    return counts


def _langfuse_event(event: Json, place: str, timed: bool) -> Snapshot | None:
    """Of its events, only a generation is a call to a model."""
    body = event["body"]
    if not (event["type"].startswith("generation") and isinstance(body, dict) and body.get("input")):
        return None
    prompt = _decoded(body["input"])
    if not isinstance(prompt, dict):
        prompt = {"messages": prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]}
    request = {"model": body.get("model"), **prompt}
    return _logged({"time": body.get("startTime") or event.get("timestamp"), "request": request}, place, timed)


def _exported(said: Sequence[_Said], model: str | None, place: str, timed: bool) -> Snapshot | None:
    said = [each for each in said if each.text]
    if not said:
        return None
    messages = [{"role": _role(each.speaker), "content": each.text} for each in said]
    times = [seconds(each.time) for each in said] if timed else []
    return replace(_snapshot({"model": model, "messages": messages}, place), times=times, original=messages)


def _role(speaker: str) -> str:
    if speaker.strip().lower() not in _SPEAKERS:
        raise ValueError(f"the speaker {speaker[:40]!r} is none of {', '.join(_SPEAKERS)}")
    return _SPEAKERS[speaker.strip().lower()]


def _model_of_export(export: Json) -> str | None:
    chat = export.get("chat")
    names = chat.get("models") if isinstance(chat, dict) else [export.get("model")]
    return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else None


def _text(parts: Sequence[object]) -> str:
    """A part is text, an object that has some, or something else such as a pointer to an image."""
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return "\n".join(text for text in texts if text and isinstance(text, str))


def _branch(parents: dict[str, str | None], leaf: str | None) -> list[str]:
    """From the root of a tree of messages to the leaf. An edit or a retry leaves other branches behind."""
    branch = []
    while leaf is not None and leaf in parents:
        branch.append(leaf)
        leaf = parents.pop(leaf)
    return branch[::-1]


class _ChatGPTAuthor(Struct):
    role: str


class _ChatGPTContent(Struct):
    parts: list[Any] | None = None


class _ChatGPTMessage(Struct):
    author: _ChatGPTAuthor
    content: _ChatGPTContent
    create_time: float | None = None
    recipient: str | None = None


class _ChatGPTNode(Struct):
    message: _ChatGPTMessage | None = None
    parent: str | None = None


def _chatgpt(export: Json) -> Iterator[_Said]:
    """Reasoning and the traffic of ChatGPT's own tools are left out: no API client would send them."""
    nodes = msgspec.convert(export["mapping"], dict[str, _ChatGPTNode])
    leaf = str(export.get("current_node") or next(reversed(nodes), None))
    for key in _branch({key: node.parent for key, node in nodes.items()}, leaf):
        message = nodes[key].message
        if message and message.author.role != "tool" and message.recipient in (None, "all"):
            yield _Said(message.author.role, _text(message.content.parts or []), message.create_time)


class _ClaudeChatMessage(Struct):
    sender: str
    uuid: str | None = None
    parent_message_uuid: str | None = None
    text: str | None = None
    content: list[Any] | None = None
    attachments: list[Json] | None = None
    created_at: str | None = None


def _claude(export: Json) -> Iterator[_Said]:
    """Claude.ai. The model was sent the text of attachments too."""
    messages = msgspec.convert(export["chat_messages"], list[_ClaudeChatMessage])
    if messages and all(message.uuid and message.parent_message_uuid for message in messages[1:]):
        nodes = {str(message.uuid): message for message in messages}
        parents = {key: node.parent_message_uuid for key, node in nodes.items()}
        messages = [nodes[key] for key in _branch(parents, str(messages[-1].uuid))]
    for message in messages:
        attached = [attachment.get("extracted_content") for attachment in message.attachments or []]
        own = _text(message.content or []) or message.text
        yield _Said(message.sender, _text([*attached, own]), message.created_at)


class _WebUIMessage(Struct, rename="camel"):
    role: str
    content: str | list[Any] | None = None
    parent_id: str | None = None
    timestamp: float | None = None


class _WebUIHistory(Struct, rename="camel"):
    messages: dict[str, _WebUIMessage] = {}
    current_id: str | None = None


class _WebUIChat(Struct):
    messages: list[_WebUIMessage] = []
    history: _WebUIHistory | None = None


def _open_webui(export: Json) -> Iterator[_Said]:
    """The tree is complete, and the list beside it may be out of date."""
    chat = msgspec.convert(export["chat"], _WebUIChat)
    tree = chat.history or _WebUIHistory()
    branch = _branch({key: node.parent_id for key, node in tree.messages.items()}, tree.current_id)
    for message in [tree.messages[key] for key in branch] or chat.messages:
        parts = message.content if isinstance(message.content, list) else [message.content]
        yield _Said(message.role, _text(parts), message.timestamp)


class _ShareGPTMessage(Struct, rename={"speaker": "from"}):
    speaker: str
    value: str | None


def _sharegpt(export: Json) -> Iterator[_Said]:
    yield _Said("system", _text([export.get("system")]))
    for message in msgspec.convert(export["conversations"], list[_ShareGPTMessage]):
        yield _Said(message.speaker, message.value or "")


# Each export, under the key that it is known by.
_EXPORTS = {"mapping": _chatgpt, "chat_messages": _claude, "chat": _open_webui, "conversations": _sharegpt}
