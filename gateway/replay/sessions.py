"""The session logs of coding agents, read as the requests that the agent sent."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from gateway import jsonio
from gateway.apis import MESSAGES, RESPONSES
from gateway.apis.base import Json, Wire
from gateway.replay.chats import logged_usage
from gateway.replay.transcripts import SavedRequest, Transcript, is_from_model

_OPENING_ITEMS = 3


class SessionReader(Protocol):
    def read(self, record: Any, place: str) -> None:
        """Raises ValueError or InvalidRequest for a record that makes no sense, and then stands as it did before."""

    def transcripts(self) -> Iterable[Transcript]:
        """One for each context window: a subagent has its own, and a compaction starts a new one."""


def session_folders() -> list[Path]:
    claude = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
    codex = Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()
    return [claude / "projects", codex / "sessions", codex / "archived_sessions"]


def session_reader(records: Iterable[Any]) -> SessionReader | None:
    """The reader for the agent that wrote these records, if one did."""
    for record in records:
        if not isinstance(record, dict):
            continue
        if "payload" in record and record.get("type") in ("session_meta", "response_item"):
            return Codex()
        # A session in which nothing was said has only the client's bookkeeping.
        bookkeeping = "type" in record and not record.keys().isdisjoint(("sessionId", "leafUuid", "snapshot"))
        if "parentUuid" in record or bookkeeping:
            return ClaudeCode()
    return None


def _checked(wire: Wire, message: Json) -> bytes:
    """Checked alone, so that a bad record does not spoil every request after it."""
    source = jsonio.dumps(message)
    SavedRequest("", wire.name, None, {}, [source]).parse()
    return source


class _ClaudeMessage(Struct):
    content: str | list[Json]
    id: str | None = None
    model: str | None = None
    usage: Json | None = None


class _ClaudeRecord(Struct, rename="camel"):
    type: str
    uuid: str
    parent_uuid: str | None = None
    timestamp: datetime | None = None
    is_sidechain: bool | None = False
    message: Any = None
    rendered: list[_ClaudeMessage] | None = None
    """What the model was shown of an attachment, such as a reminder or a folder's rules."""
    rendered_role: str | None = None


class _ClaudeShape(Struct):
    system: list[Json] | None = None
    tools: list[Json] | None = None


@dataclass(eq=False)
class _Step:
    """A message, and for a reply the results of its calls. Steps form a tree, since a user can rewind."""

    parent: "_Step | None"
    role: str
    place: str
    time: float | None
    blocks: list[Json] = field(default_factory=list)
    results: dict[str, Json] = field(default_factory=dict)
    """By the id of the call."""
    model: str | None = None
    usage: Json | None = None
    fields: jsonio.Fields = field(default_factory=dict)

    def messages(self) -> list[bytes]:
        messages = [{"role": self.role, "content": self.blocks}]
        if self.results:
            messages.append({"role": "user", "content": list(self.results.values())})
        return list(map(jsonio.dumps, messages))


@dataclass(frozen=True)
class _Position:
    """Where a conversation stands after some record."""

    step: _Step | None = None
    time: float | None = None


class ClaudeCode:
    """Its records are linked by `parentUuid`. A reply takes a record for each block, all with one `message.id`."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._positions: dict[str, _Position] = {}
        self._replies: dict[str, _Step] = {}
        self._callers: dict[str, _Step] = {}
        self._newest: dict[bool, _Position] = {}
        self._shapes: dict[str, jsonio.Fields] = {}
        self._shape: jsonio.Fields = {}

    def read(self, record: Any, place: str) -> None:
        if isinstance(record, dict) and "parentUuid" not in record:
            self._read_shape(record)
            return
        entry = msgspec.convert(record, _ClaudeRecord)
        if entry.uuid in self._positions:
            return
        sidechain = bool(entry.is_sidechain)
        before = _Position()
        if entry.parent_uuid:
            # An unknown parent was unreadable, and most likely came just before.
            before = self._positions.get(entry.parent_uuid) or self._newest.get(sidechain, before)
        time = entry.timestamp.timestamp() if entry.timestamp else before.time
        step = before.step
        if entry.type == "assistant":
            step = self._read_reply(msgspec.convert(entry.message, _ClaudeMessage), before, place) or step
        elif entry.type == "user":
            step = self._read_user(msgspec.convert(entry.message, _ClaudeMessage), before, place) or step
        elif isinstance(entry.message, dict) and "role" in entry.message:
            raise ValueError(f"a message's `type` must be user or assistant, not {entry.type[:40]!r}")
        elif entry.rendered:
            role = "system" if entry.rendered_role == "system" else "user"
            blocks = [block for part in entry.rendered for block in _blocks(part, "user")]
            step = self._add(_Step(step, role, place, time, blocks)) if blocks else step
        self._positions[entry.uuid] = _Position(step, time)
        self._newest[sidechain] = self._positions[entry.uuid]

    def _read_shape(self, record: Json) -> None:
        """Newer versions log the system prompt and the tools, and which of those each request had."""
        key = str(record.get("shapeHash"))
        if record.get("type") == "api-request-shape":
            shape = msgspec.structs.asdict(msgspec.convert(record.get("shape"), _ClaudeShape))
            fields = {name: jsonio.dumps(value) for name, value in shape.items() if value}
            SavedRequest("", MESSAGES.name, None, fields, [b'{"role":"user","content":""}']).parse()
            self._shapes[key] = fields
        self._shape = self._shapes.get(key, self._shape)

    def _read_reply(self, message: _ClaudeMessage, before: _Position, place: str) -> _Step | None:
        """Gives the step if the record begins one."""
        # The client words errors and interruptions as replies, which no model wrote.
        if message.model == "<synthetic>":
            return None
        blocks = _blocks(message, "assistant")
        known = self._replies.get(message.id or "")
        step = known or _Step(before.step, "assistant", place, before.time, model=message.model, fields=self._shape)
        if message.id:
            self._replies[message.id] = step
        step.blocks += blocks
        step.usage = message.usage or step.usage
        for block in blocks:
            if block["type"] == "tool_use":
                call_id = str(block.get("id"))
                self._callers[call_id] = step
                step.results[call_id] = {"type": "tool_result", "tool_use_id": call_id, "content": "Interrupted."}
        return None if known else self._add(step)

    def _read_user(self, message: _ClaudeMessage, before: _Position, place: str) -> _Step | None:
        """Results go to their calls by id, because those of parallel calls lie on branches of their own."""
        own = []
        for block in _blocks(message, "user"):
            call_id = str(block.get("tool_use_id"))
            if block["type"] != "tool_result":
                own.append(block)
            elif call_id in self._callers:
                self._callers[call_id].results[call_id] = block
        return self._add(_Step(before.step, "user", place, before.time, own)) if own else None

    def _add(self, step: _Step) -> _Step:
        self._steps.append(step)
        return step

    def transcripts(self) -> Iterator[Transcript]:
        histories: dict[_Step | None, list[bytes]] = {None: []}
        reminders: dict[_Step | None, list[Json]] = {None: []}
        owners: dict[_Step, Transcript] = {}
        marks = {"cache_control": jsonio.dumps({"type": "ephemeral", "ttl": self._cache_lifetime()})}
        for step in self._steps:
            owners[step] = owners[step.parent] if step.parent else Transcript(agent="Claude Code")
            history = histories[step.parent]
            # What the client says as the system waits for the next reply, the only place where the API allows it.
            waiting = reminders[step.parent]
            if step.role == "system":
                histories[step] = history
                reminders[step] = [*waiting, *step.blocks]
                continue
            own = step.messages()
            if step.role == "assistant" and history:
                if waiting:
                    history = [*history, jsonio.dumps({"role": "system", "content": waiting})]
                    waiting = []
                usage, output = logged_usage(step.usage)
                fields = {**step.fields, **marks}
                saved = SavedRequest(
                    step.place, MESSAGES.name, step.model, fields, history, own[:1], step.time, usage, output
                )
                owners[step].requests.append(saved)
            histories[step] = [*history, *own]
            reminders[step] = waiting
        roots = [step for step in self._steps if step.parent is None]
        return (owners[root] for root in roots if owners[root].requests)

    def _cache_lifetime(self) -> str:
        writes = [step.usage.get("cache_creation") for step in self._steps if step.usage]
        for_an_hour = any(isinstance(each, dict) and each.get("ephemeral_1h_input_tokens") for each in writes)
        return "1h" if for_an_hour else "5m"


def _blocks(message: _ClaudeMessage, role: str) -> list[Json]:
    blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    _checked(MESSAGES, {"role": role, "content": blocks})
    # The API refuses an empty text, and the client leaves it out.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


class _CodexRecord(Struct):
    type: str
    payload: Any = None
    timestamp: datetime | None = None


class _CodexInstructions(Struct):
    text: str


class _CodexContext(Struct):
    model: str | None = None
    base_instructions: _CodexInstructions | str | None = None


class _CodexCounts(Struct):
    input_tokens: int
    output_tokens: int = 0
    cached_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None


class _CodexUsage(Struct):
    last_token_usage: _CodexCounts
    total_token_usage: _CodexCounts | None = None


class _CodexEvent(Struct):
    type: str
    info: Any = None
    num_turns: int = 0


class _CodexCompaction(Struct):
    message: str | None = None
    replacement_history: list[Json] | None = None


class Codex:
    """Its log is the items of the Responses API in order, among events that report usage or change the history."""

    def __init__(self) -> None:
        self._transcripts = [Transcript(agent="Codex")]
        self._history: list[bytes] = []
        self._prompts: list[int] = []
        """Where the user's messages are in the history."""
        self._model: str | None = None
        self._instructions = b""
        self._time: float | None = None
        self._replying = False
        self._usage: _CodexUsage | None = None

    def read(self, record: Any, place: str) -> None:
        entry = msgspec.convert(record, _CodexRecord)
        if entry.type in ("session_meta", "turn_context"):
            self._read_context(msgspec.convert(entry.payload, _CodexContext))
        elif entry.type == "response_item":
            self._read_item(msgspec.convert(entry.payload, Json), place)
            self._time = entry.timestamp.timestamp() if entry.timestamp else self._time
        elif entry.type == "compacted":
            self._compact(msgspec.convert(entry.payload, _CodexCompaction))
        elif entry.type == "event_msg":
            self._read_event(msgspec.convert(entry.payload, _CodexEvent))

    def transcripts(self) -> Iterator[Transcript]:
        return (transcript for transcript in self._transcripts if transcript.requests)

    def _read_context(self, context: _CodexContext) -> None:
        self._model = context.model or self._model
        instructions = context.base_instructions
        if instructions:
            text = instructions if isinstance(instructions, str) else instructions.text
            self._instructions = jsonio.dumps(text)

    def _read_item(self, item: Json, place: str) -> None:
        # A snapshot of the working tree, which the client keeps for its undo and never sends.
        if item.get("type") == "ghost_snapshot":
            return
        source = _checked(RESPONSES, item)
        requests = self._transcripts[-1].requests
        if is_from_model(item) and self._replying:
            requests[-1] = replace(requests[-1], reply=[*requests[-1].reply, source])
        elif is_from_model(item) and self._history:
            history = list(self._history)
            requests.append(
                SavedRequest(place, RESPONSES.name, self._model, self._fields(), history, [source], self._time)
            )
        self._replying = is_from_model(item) and bool(requests)
        self._append(item, source)

    def _fields(self) -> jsonio.Fields:
        """Newer versions send their instructions as one of the first items."""
        if not self._instructions or any(self._instructions in source for source in self._history[:_OPENING_ITEMS]):
            return {}
        return {"instructions": self._instructions}

    def _append(self, item: Json, source: bytes) -> None:
        if item.get("role") == "user":
            self._prompts.append(len(self._history))
        self._history.append(source)

    def _read_event(self, event: _CodexEvent) -> None:
        if event.type == "token_count" and event.info:
            self._read_usage(msgspec.convert(event.info, _CodexUsage))
        elif event.type == "thread_rolled_back" and event.num_turns > 0 and self._prompts:
            undone = self._prompts[-event.num_turns :]
            del self._history[undone[0] :]
            del self._prompts[-event.num_turns :]
            self._replying = False

    def _read_usage(self, reported: _CodexUsage) -> None:
        """It follows its reply, and is repeated until the next one."""
        requests = self._transcripts[-1].requests
        is_new = reported != self._usage
        self._usage = reported
        if not (is_new and requests) or requests[-1].usage:
            return
        counts = reported.last_token_usage
        details = {"cached_tokens": counts.cached_input_tokens, "cache_write_tokens": counts.cache_write_input_tokens}
        usage, _ = logged_usage({"input_tokens": counts.input_tokens, "input_tokens_details": details})
        requests[-1] = replace(requests[-1], usage=usage, output_tokens=counts.output_tokens)

    def _compact(self, compaction: _CodexCompaction) -> None:
        """An older log has only the summary, which followed the user's own messages."""
        items = compaction.replacement_history
        if items is None:
            items = [jsonio.loads(self._history[index]) for index in self._prompts]
            items.append({"role": "user", "content": compaction.message or ""})
        sources = [_checked(RESPONSES, item) for item in items]
        self._transcripts.append(Transcript(agent="Codex"))
        self._history = []
        self._prompts = []
        self._replying = False
        for item, source in zip(items, sources, strict=True):
            self._append(item, source)
