"""A message's content, which in every API is a string or a list of typed parts: reading it, and editing it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from gateway import jsonio
from gateway.apis import attachments
from gateway.apis.base import Json, Mark, WireMessage
from gateway.apis.caching import FIELDS, marks_of
from gateway.apis.fields import expect, optional
from gateway.apis.thinking import BLOCKS as THINKING
from gateway.conversation import Attachment, Call, Edit, Role
from gateway.state.memory import Allowance

P = TypeVar("P", bound=WireMessage)

# The APIs together remember about this much of the messages they have read, and read none of those again.
REMEMBERED = Allowance(24 * 2**20)

_TEXTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGES = {"image_url", "input_image", "image", "computer_screenshot"}
_AUDIO = {"input_audio", "audio_url"}
_FILES = {"file", "input_file", "document", "video_url", "input_video"}
# What an excerpt stands in for. Calls, thinking and the like have to stay.
_CONTENT = {*_TEXTS, *_IMAGES, *_AUDIO, *_FILES, "search_result"}
_LASTING = ("tool_reference", "tool_search_tool_result")
_LOCATIONS = ("data", "file_data", "url", "image_url", "file_url", "file_id")
_OPAQUE = {"type", "id", "call_id", "tool_use_id", "status", "signature", "data", "encrypted_content", *FIELDS}


@dataclass(slots=True)
class MessageBuilder:
    """A message as it is being read."""

    texts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    media: list[Attachment] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    signed: bool = False
    lasting: bool = False

    def read(self, content: object, param: str) -> "MessageBuilder":
        if isinstance(content, list):
            for place, part in enumerate(content):
                self.read_part(part, f"{param}[{place}]")
        elif text := optional(content, str, param):
            self.texts.append(text)
        return self

    def read_part(self, value: object, param: str) -> None:
        part, kind = typed(value, param)
        self.marks += marks_of(part)
        self.lasting |= kind in _LASTING or _may_be_cited(part)
        inner = part.get("source", part.get(kind))
        details = {**part, **inner} if isinstance(inner, dict) else {"url": inner, **part}
        if kind in _TEXTS:
            self.texts.append(expect(part.get(_TEXTS[kind]), str, f"{param}.{_TEXTS[kind]}"))
        elif kind in _IMAGES:
            self.media.append(attachments.image(_location(details), details.get("detail")))
        elif kind in _AUDIO:
            self.media.append(attachments.audio(_location(details)))
        elif kind == "search_result" or (kind == "document" and details["type"] in ("text", "content")):
            self.texts += prose([details.get(name) for name in ("title", "context", "data", "content")])
        elif kind in _FILES:
            name = details.get("filename") or details.get("title") or ""
            self.media.append(attachments.file(_location(details), str(name)))
        elif kind == "tool_use":
            self.call(expect(part.get("name"), str, f"{param}.name"), part.get("input"), part.get("id"))
        else:
            self.unseen += prose(part)
            self.signed |= kind in THINKING and bool(part.get("signature") or part.get("data"))

    def call(self, name: str, arguments: object, call_id: object) -> None:
        self.calls.append(Call(name, _spelled(arguments), str(call_id or "")))

    def build(self, cls: type[P], role: Role, source: bytes, name: str = "", **more: Any) -> P:
        # Calls open a round only in the assistant's own message. Elsewhere they merely take room.
        calls, others = (self.calls, []) if role == "assistant" else ([], self.calls)
        content = "\n".join(self.texts)
        unseen = "\n".join([*self.unseen, *(f"{call.name} {call.arguments}" for call in others)])
        made = cls.of(role, content, calls=calls, attachments=self.media, name=name, unseen=unseen, source=source)
        if self.lasting:
            more["lasting"] = True
        if self.marks or self.signed or more:
            more |= {"marks": tuple(self.marks), "signed": self.signed}
        return replace(cast("P", made), **more) if more else cast("P", made)


def typed(value: object, param: str) -> tuple[Json, str]:
    part = expect(value, dict, param)
    return part, expect(part.get("type"), str, f"{param}.type")


def prose(value: object) -> Iterator[str]:
    """The strings in some JSON that a model would read, without ids, signatures and encoded data."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += reversed([inner for name, inner in value.items() if name not in _OPAQUE])
        elif isinstance(value, list):
            pending += reversed(value)
        elif value and isinstance(value, str):
            yield value


def parts(content: Any, text_type: str = "text") -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": text_type, "text": content}] if content else []


def edited(content: Any, edit: Edit, text_type: str = "text") -> str | list[Json]:
    """A string stays one where it can, since some chat templates take nothing else."""
    if edit.content is not None:
        content = _replaced(content, edit.content, text_type) if isinstance(content, list) else edit.content
    content = _prefixed(content or "", edit.before, text_type)
    return [*parts(content, text_type), *parts(edit.after, text_type)] if edit.after else content


def _prefixed(content: str | list[Json], text: str, text_type: str) -> str | list[Json]:
    """Clients turn a string into a part to mark it, and back a turn later. Both must give the same prompt."""
    if isinstance(content, str):
        return text + content
    if content[0]["type"] == text_type:
        return [{**content[0], "text": text + content[0]["text"]}, *content[1:]]
    return [*parts(text, text_type), *content]


def _replaced(content: list[Json], text: str, text_type: str) -> list[Json]:
    """The text takes the place of the first part that it stands for, and the mark of the last."""
    gone = [part for part in content if part["type"] in _CONTENT]
    marks = {mark.field: mark.value for part in gone for mark in marks_of(part)}
    place = content.index(gone[0]) if gone else len(content)
    rest = [part for part in content[place:] if part["type"] not in _CONTENT]
    return [*content[:place], *({**part, **marks} for part in parts(text, text_type)), *rest]


def _may_be_cited(part: Json) -> bool:
    citations = part.get("citations")
    return isinstance(citations, dict) and bool(citations.get("enabled"))


def _location(details: Json) -> str:
    return next((details[name] for name in _LOCATIONS if isinstance(details.get(name), str)), "")


def _spelled(arguments: object) -> str:
    """One spelling for every API, which may send JSON or its text. Never shorter than what came, as that is counted."""
    try:
        value = jsonio.loads(arguments.encode()) if isinstance(arguments, str) else arguments
        text = json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError):
        text = ""
    return arguments if isinstance(arguments, str) and len(arguments) > len(text) else text
