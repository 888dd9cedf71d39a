"""What stitching needs to know of each API's replies."""

from collections.abc import Iterator
from typing import Any

from gateway.apis.asks import split_asks
from gateway.apis.base import Json, Wire
from gateway.apis.fields import count_at, objects_in
from gateway.apis.stitching import UNANSWERED, Event, EventKind, Slot, Stitcher


def _object(value: Any) -> Json:
    """An upstream's reply is relayed whatever it holds, so a field of the wrong type is merely empty."""
    return value if isinstance(value, dict) else {}


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _slots(holders: list[Json], name: str) -> list[Slot]:
    return [(holder, name) for holder in holders if _string(holder.get(name))]


class ChatStitcher(Stitcher):
    """All the calls' text goes into the one message."""

    def __init__(self) -> None:
        self._identity: Json = {}
        self._other_choices: dict[int, ChatStitcher] = {}

    def begin(self, tag: str, may_ask: bool) -> None:
        super().begin(tag, may_ask)
        self._continues = bool(self._identity)
        self._signed = False
        self._index = 0
        self._latest: Json = {}

    def _take(self, event: Event) -> list[bytes]:
        """With `n` above 1 no further call is made, but each choice's text must still be scanned by itself."""
        choices = objects_in(event.data.get("choices"))
        if len(choices) > 1:
            apart = [self._read({**event.data, "choices": [choice]}) for choice in choices]
            return [shown for each in apart for shown in self._take(each)]
        index = count_at(choices[0], "index") if choices else None
        if not index or index == self._index:
            return super()._take(event)
        if index not in self._other_choices:
            self._other_choices[index] = ChatStitcher()
            self._other_choices[index].begin(self._tag, may_ask=False)
            self._other_choices[index]._index = index
        return self._other_choices[index]._take(event)

    def _read(self, data: Json) -> Event:
        choices = objects_in(data.get("choices"))
        if not choices:
            return Event(data, EventKind.FAILS if data.get("error") else EventKind.FOLLOWS)
        self._latest = data
        delta = _object(choices[0].get("delta"))
        event = self._message(data, delta)
        signed = _is_signed(delta)
        self._signed = self._signed or signed
        if delta.get("tool_calls") or delta.get("function_call"):
            event.kind = EventKind.CALLS
        elif choices[0].get("finish_reason") or delta.get("refusal"):
            event.kind = EventKind.FAILS if data.get("error") else EventKind.ENDS
        elif event.reasoning or signed:
            event.kind = EventKind.WAITS if self._signed else EventKind.REASONS
        return event

    def _message(self, data: Json, message: Json) -> Event:
        parts = objects_in(message.get("content"))
        thoughts = [thought for part in parts for thought in objects_in(part.get("thinking"))]
        reasoning = _string(message.get("reasoning_content") or message.get("reasoning"))
        reasoning += "".join(_string(thought.get("text")) for thought in thoughts)
        return Event(data, slots=_slots([message], "content") or _slots(parts, "text"), reasoning=reasoning)

    def _parts(self, reply: Json) -> Iterator[Event]:
        for choice in objects_in(reply.get("choices")):
            message = _object(choice.get("message"))
            yield self._message(reply, message)
            if message.get("tool_calls") or message.get("function_call"):
                yield Event(reply, EventKind.CALLS)

    def _delta(self, text: str) -> Event:
        head: Json = {name: self._latest[name] for name in ("id", "object", "created", "model") if name in self._latest}
        return Event({**head, "choices": [{"index": self._index, "delta": {"content": text}, "finish_reason": None}]})

    def _closing(self, text: str) -> list[Event]:
        return []

    def _relay(self, event: Event) -> bool:
        data = event.data
        if not self._identity and data.get("id"):
            self._identity = {name: data[name] for name in ("id", "created") if name in data}
        if self._continues and "choices" in data:
            for name, value in self._identity.items():
                event.set(data, name, value)
            for choice in objects_in(data["choices"]):
                # Some clients join a repeated role as they join text.
                if _object(choice.get("delta")).pop("role", None):
                    event.source = b""
        return True

    def _drop_logprobs(self, event: Event) -> None:
        self._tidy(event.data)

    def _tidy(self, reply: Json) -> None:
        for choice in objects_in(reply.get("choices")):
            if choice.get("logprobs"):
                choice["logprobs"] = None


def _is_signed(delta: Json) -> bool:
    """litellm has fields for Claude's and OpenAI's reasoning. OpenRouter names the format of any but plain text."""
    if delta.get("thinking_blocks") or delta.get("reasoning_items"):
        return True
    return any(detail.get("format") not in (None, "unknown") for detail in objects_in(delta.get("reasoning_details")))


class MessagesStitcher(Stitcher):
    """A later call's blocks follow those that the client has."""

    _NOT_CALLS = ("text", "thinking", "redacted_thinking", "compaction")
    _PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")

    def __init__(self) -> None:
        self._opened = False
        self._blocks = 0

    def begin(self, tag: str, may_ask: bool) -> None:
        super().begin(tag, may_ask)
        self._continues = self._opened
        self._usage: Json = {}
        self._text_index: int | None = None
        self._dropped: set[int | None] = set()
        self._open_blocks: dict[int | None, int] = {}
        """The client's index for each of the upstream's."""

    def _read(self, data: Json) -> Event:
        match data.get("type"):
            case "content_block_delta":
                return self._block(data, _object(data.get("delta")), EventKind.FOLLOWS)
            case "content_block_start":
                block = _object(data.get("content_block"))
                if block.get("type") == "text":
                    self._text_index = count_at(data, "index")
                kind = EventKind.WAITS if block.get("type") in self._NOT_CALLS else EventKind.CALLS
                return self._block(data, block, kind)
            case "content_block_stop" if data.get("index") == self._text_index:
                return Event(data, EventKind.CLOSES)
            case "message_start":
                self._usage = _object(_object(data.get("message")).get("usage"))
                return Event(data, EventKind.WAITS)
            case "message_delta" | "message_stop":
                return Event(data, EventKind.ENDS)
            case "error":
                return Event(data, EventKind.FAILS)
        return Event(data)

    def _block(self, data: Json, block: Json, kind: EventKind) -> Event:
        return Event(data, kind, _slots([block], "text"), _string(block.get("thinking")))

    def _parts(self, reply: Json) -> Iterator[Event]:
        for block in objects_in(reply.get("content")):
            kind = EventKind.FOLLOWS if block.get("type") in self._NOT_CALLS else EventKind.CALLS
            yield self._block(reply, block, kind)

    def _delta(self, text: str) -> Event:
        delta = {"type": "text_delta", "text": text}
        return Event({"type": "content_block_delta", "index": self._text_index, "delta": delta})

    def _closing(self, text: str) -> list[Event]:
        return [Event({"type": "content_block_stop", "index": index}) for index in self._open_blocks]

    def _relay(self, event: Event) -> bool:
        data = event.data
        kind = data.get("type")
        index = count_at(data, "index")
        if kind == "message_start":
            self._opened = True
            return not self._continues
        if kind == "message_delta" and self._continues:
            # The client has an earlier call's counts from `message_start`. Those given here replace them.
            closing = _object(data.get("usage"))
            prompt = {name: closing.get(name) or self._usage.get(name) or 0 for name in self._PROMPT_COUNTS}
            event.set(data, "usage", closing | prompt)
        if index in self._dropped:
            return False
        if kind == "content_block_start":
            self._open_blocks[index] = self._blocks
            self._blocks += 1
        if index in self._open_blocks and (self._continues or self._dropped):
            event.set(data, "index", self._open_blocks[index])
        if kind == "content_block_stop":
            self._open_blocks.pop(index, None)
        return True

    def _drop_block(self) -> None:
        if self._text_index is not None:
            self._dropped.add(self._text_index)

    def _tidy(self, reply: Json) -> None:
        def is_blank(block: Json) -> bool:
            return block.get("type") == "text" and not _string(block.get("text")).strip()

        reply["content"] = [block for block in objects_in(reply.get("content")) if not is_blank(block)]


class ResponsesStitcher(Stitcher):
    """A later call's items follow those that the client has. The events that end a part repeat all its text."""

    _NOT_CALLS = ("message", "reasoning", "compaction")
    _OPENINGS = ("response.created", "response.queued", "response.in_progress")

    def __init__(self) -> None:
        self._id: object = None
        self._sequence_number = 0
        self._items: dict[int, Json] = {}
        """By the client's index, each item that it has been given, as complete as it is."""

    def begin(self, tag: str, may_ask: bool) -> None:
        super().begin(tag, may_ask)
        self._continues = self._id is not None
        self._earlier = list(self._items.values())
        self._scanned: set[tuple[int, ...]] = set()
        """The parts whose text has come, and the items and the response that hold them, each by its indexes."""
        self._open_items: set[int] = set()
        self._open_part: Json = {}
        self._place: Json = {}
        """The fields that say which part the latest text belongs to."""

    def _read(self, data: Json) -> Event:
        kind = data.get("type")
        match kind:
            case "response.output_text.delta":
                self._note_text(data)
                self._place = {name: data.get(name) for name in ("item_id", "output_index", "content_index")}
                return Event(data, slots=_slots([data], "delta"))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                return Event(data, reasoning=_string(data.get("delta")))
            case "response.output_item.added":
                item = _object(data.get("item"))
                return Event(data, EventKind.WAITS if item.get("type") in self._NOT_CALLS else EventKind.CALLS)
            case "response.content_part.added":
                return Event(data, EventKind.WAITS)
            case "response.refusal.delta":
                return Event(data, EventKind.ENDS)
            case "response.failed" | "error":
                return Event(data, EventKind.FAILS)
        # Some servers send no deltas, and the text first comes in an event that would otherwise repeat it.
        repeated = _repeated(data)
        slots = repeated if repeated and self._note_text(data) else []
        if kind in ("response.completed", "response.incomplete"):
            return Event(data, EventKind.ENDS, slots)
        return Event(data, EventKind.CLOSES if repeated else EventKind.FOLLOWS, slots)

    def _note_text(self, data: Json) -> bool:
        """False if some text has come before for the part, the item or the response that the event is about."""
        path = tuple(count_at(data, name) or 0 for name in ("output_index", "content_index") if name in data)
        if path in self._scanned:
            return False
        self._scanned.update([(), path[:1], path])
        return True

    def _parts(self, reply: Json) -> Iterator[Event]:
        for item in objects_in(reply.get("output")):
            if item.get("type") not in self._NOT_CALLS:
                yield Event(reply, EventKind.CALLS)
            for slot in _texts([item]):
                yield Event(reply, slots=[slot])

    def _delta(self, text: str) -> Event:
        return Event({"type": "response.output_text.delta", **self._place, "delta": text, "logprobs": []})

    def _closing(self, text: str) -> list[Event]:
        events: list[Json] = []
        opening = self._open_part
        if opening:
            place = {name: opening.get(name) for name in ("item_id", "output_index", "content_index")}
            part = {"type": "output_text", "text": text, "annotations": []}
            events.append({"type": "response.output_text.done", **place, "text": text, "logprobs": []})
            events.append({"type": "response.content_part.done", **place, "part": part})
        for index in sorted(self._open_items):
            item = {**self._items[index + len(self._earlier)], "status": "completed"}
            if text and item.get("type") == "message":
                part = {"type": "output_text", "text": text, "annotations": []}
                item["content"] = [*objects_in(item.get("content")), part]
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        return [Event(data) for data in events]

    def _relay(self, event: Event) -> bool:
        data = event.data
        if self._continues and data.get("type") in self._OPENINGS:
            return False
        if self._edited:
            self._remove_tags(event)
        self._follow_items(data)
        response = _object(data.get("response"))
        self._id = self._id or response.get("id")
        if self._continues and response:
            event.set(response, "id", self._id)
            event.set(response, "output", [*self._earlier, *objects_in(response.get("output"))])
        index = count_at(data, "output_index")
        if index is not None:
            event.set(data, "output_index", index + len(self._earlier))
        if self._continues or self._edited or self.ask:
            event.set(data, "sequence_number", self._sequence_number)
        self._sequence_number = (count_at(data, "sequence_number") or 0) + 1
        return True

    def _remove_tags(self, event: Event) -> None:
        for holder, name in _repeated(event.data):
            text, _ = split_asks(holder[name], self._tag)
            if text != holder[name]:
                event.set(holder, name, UNANSWERED if self._unanswered and not text.strip() else text)
                event.set(holder, "logprobs", [])

    def _follow_items(self, data: Json) -> None:
        index = count_at(data, "output_index") or 0
        place = index + len(self._earlier)
        match data.get("type"):
            case "response.output_item.added":
                self._open_items.add(index)
                self._items[place] = dict(_object(data.get("item")))
            case "response.output_item.done":
                self._open_items.discard(index)
                self._open_part = {}
                self._items[place] = _object(data.get("item"))
            case "response.content_part.added":
                self._open_part = dict(data)
            case "response.content_part.done" if place in self._items:
                self._open_part = {}
                self._items[place]["content"] = [*objects_in(self._items[place].get("content")), data.get("part")]

    def _drop_logprobs(self, event: Event) -> None:
        if event.data.get("logprobs"):
            event.data["logprobs"] = []

    def _tidy(self, reply: Json) -> None:
        slots = _texts(objects_in(reply.get("output")))
        for item in objects_in(reply.get("output")):
            for part in objects_in(item.get("content")):
                if part.get("logprobs"):
                    part["logprobs"] = []
        if reply.get("output_text"):
            reply["output_text"] = "".join(holder[name] for holder, name in slots)


def _texts(items: list[Json]) -> list[Slot]:
    messages = [item for item in items if item.get("type") == "message"]
    return _slots([part for item in messages for part in objects_in(item.get("content"))], "text")


def _repeated(data: Json) -> list[Slot]:
    """Where an event of the Responses API gives the whole of some text."""
    match data:
        case {"type": "response.output_text.done"}:
            return _slots([data], "text")
        case {"type": "response.content_part.done", "part": {"type": "output_text"} as part}:
            return _slots([_object(part)], "text")
        case {"type": "response.output_item.done", "item": item}:
            return _texts([_object(item)])
    return _texts(objects_in(_object(data.get("response")).get("output")))


_STITCHERS: dict[str, type[Stitcher]] = {
    "chat": ChatStitcher,
    "messages": MessagesStitcher,
    "responses": ResponsesStitcher,
}


def stitcher_for(wire: Wire) -> Stitcher:
    return _STITCHERS[wire.name]()
