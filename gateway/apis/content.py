"""Reading a message's content, which in every API is a string or a list of typed parts."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gateway import jsonio
from gateway.apis import attachments
from gateway.apis.base import MARK_FIELDS, THINKING, Json, Mark, WireMessage
from gateway.apis.caching import marks_of
from gateway.apis.fields import expect, optional
from gateway.conversation import Attachment, Call, Role
from gateway.state.memory import Allowance

M = TypeVar("M", bound=WireMessage)

# The APIs together remember about this much of the messages they have read, and read none of those again.
REMEMBERED = Allowance(24 * 2**20)

# Types of parts. Those with text give the field that holds it.
_TEXTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGES = {"image_url", "input_image", "image", "computer_screenshot"}
_AUDIO = {"input_audio", "audio_url"}
_FILES = {"file", "input_file", "document", "video_url", "input_video"}
_CITABLE = {"document", "search_result"}
# What an edit's text stands in for. Calls, thinking and the like have to stay.
REPLACEABLE = {*_TEXTS, *_IMAGES, *_AUDIO, *_FILES, *_CITABLE}

_LOCATIONS = ("data", "file_data", "url", "image_url", "file_url", "file_id")
_POSITIONS = {"document_index", "search_result_index"}
_OPAQUE = {"type", "id", "call_id", "tool_use_id", "status", "signature", "data", "encrypted_content", *MARK_FIELDS}
# Claude Code opens its system prompt with this, and may change it on every request. Anthropic's cache is reported to
# ignore it. Where a provider's does not, the ledger learns that from the usage.
_BILLING = re.compile(r"x-anthropic-billing-header:(?: ?[\w-]+=[^;\s]*;?)*\s*")


@dataclass(slots=True)
class MessageBuilder:
    """A message as it is being read."""

    texts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    media: list[Attachment] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    loads: list[str] = field(default_factory=list)
    signed: bool = False
    lasting: bool = False
    citable: bool = False
    cites: bool = False

    def read(self, content: object, param: str) -> "MessageBuilder":
        if isinstance(content, list):
            for place, part in enumerate(content):
                self.read_part(part, f"{param}[{place}]")
            return self
        text = optional(content, str, param)
        if text:
            self.texts.append(text)
        return self

    def read_part(self, value: object, param: str) -> None:
        part, kind = typed(value, param)
        self.marks += marks_of(part)
        if kind in _TEXTS:
            name = _TEXTS[kind]
            self.texts.append(expect(part.get(name), str, f"{param}.{name}"))
            self.cites |= "citations" in part and _cites_by_position(part["citations"])
        elif kind in REPLACEABLE:
            self._read_attached(part, kind)
        elif kind == "tool_use":
            name = expect(part.get("name"), str, f"{param}.name")
            self.call(name, part.get("input"), part.get("id"))
        else:
            self._read_other(part, kind)

    def call(self, name: str, arguments: object, call_id: object) -> None:
        self.calls.append(Call(name, _spelled(arguments), str(call_id or "")))

    def build(self, cls: type[M], role: Role, source: bytes, name: str = "", **more: Any) -> M:
        """`more` has further fields of `cls`."""
        texts = _without_billing(self.texts) if role == "system" else self.texts
        calls = self.calls
        unseen = self.unseen
        if calls and role != "assistant":
            # Calls open a round only in the assistant's own message. Elsewhere they merely take room.
            unseen = [*unseen, *(f"{call.name} {call.arguments}" for call in calls)]
            calls = []
        return cls.of(
            role,
            "\n".join(texts),
            calls=calls,
            attachments=self.media,
            name=name,
            unseen="\n".join(unseen),
            source=source,
            marks=tuple(self.marks),
            loads=tuple(self.loads),
            signed=self.signed,
            lasting=self.lasting or bool(self.loads),
            citable=self.citable,
            cites=self.cites,
            **more,
        )

    def _read_attached(self, part: Json, kind: str) -> None:
        # Anthropic describes it under `source`, chat under the name of its type, and Responses in the part itself.
        inner = part.get("source", part.get(kind))
        details = {**part, **inner} if isinstance(inner, dict) else {"url": inner, **part}
        if kind in _CITABLE:
            self._note_citable(part)
        if kind in _IMAGES:
            self.media.append(attachments.image(_location(details), details.get("detail")))
        elif kind in _AUDIO:
            self.media.append(attachments.audio(_location(details)))
        elif kind == "search_result" or (kind == "document" and details["type"] in ("text", "content")):
            self.texts += prose([details.get(name) for name in ("title", "context", "data", "content")])
        else:
            name = details.get("filename") or details.get("title") or ""
            self.media.append(attachments.file(_location(details), str(name)))

    def _read_other(self, part: Json, kind: str) -> None:
        self.unseen += prose(part)
        if kind in THINKING:
            self.signed |= bool(part.get("signature") or part.get("data"))
            return
        for inner in _objects(part):
            if inner.get("type") == "tool_reference" and kind != "tool_removal":
                self.loads.append(str(inner.get("tool_name") or inner.get("name")))
            elif inner.get("type") == "document":  # One that the provider fetched.
                self._note_citable(inner)

    def _note_citable(self, document: Json) -> None:
        """The next reply may cite it, by a position that the client will look up in its own list of documents."""
        citations = document.get("citations")
        self.citable = True
        if isinstance(citations, dict) and citations.get("enabled"):
            self.lasting = True
            self.cites = True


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


def _objects(value: object) -> Iterator[Json]:
    """Every object in some JSON, however deep."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += reversed(value.values())
        elif isinstance(value, list):
            pending += reversed(value)


def _cites_by_position(citations: object) -> bool:
    return any(_POSITIONS & citation.keys() for citation in _objects(citations))


def _without_billing(texts: list[str]) -> list[str]:
    billing = _BILLING.match(texts[0]) if texts else None
    if not billing:
        return texts
    rest = texts[0][billing.end() :]
    return [rest, *texts[1:]] if rest else texts[1:]


def _location(details: Json) -> str:
    return next((details[name] for name in _LOCATIONS if isinstance(details.get(name), str)), "")


def _spelled(arguments: object) -> str:
    """One spelling for every API, which may send JSON or its text. Never shorter than what came, as that is counted."""
    try:
        value = jsonio.loads(arguments.encode()) if isinstance(arguments, str) else arguments
        text = json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError):
        text = ""
    if isinstance(arguments, str) and len(arguments) > len(text):
        return arguments
    return text
