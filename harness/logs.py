"""Chat completions messages, written out in the shapes in which Claude Code and Codex log a session."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate

from gateway.search.tokens import count
from harness.upstreams import text_of

START = 1.8e9
OUTPUT = 200


@dataclass(frozen=True)
class Session:
    """`messages` has no system message. The provider counts `fixed` tokens more, and `density` for each of theirs."""

    messages: list
    name: str = "one"
    model: str = "m"
    fixed: int = 20_000
    density: float = 1.0
    misses: tuple = ()
    """The replies, by index, before which the provider's cache had lost the conversation."""
    pause: float = 10

    def counts(self):
        """For each reply by its index, the prompt's tokens and how many of them were cached."""
        sizes = [0, *accumulate(3 + count(text_of(message)) for message in self.messages)]
        found = {}
        cached = 0
        for index, message in enumerate(self.messages):
            if message["role"] == "assistant":
                prompt = self.fixed + round(sizes[index] * self.density)
                found[index] = (prompt, 0 if index in self.misses else cached)
                cached = prompt
        return found

    def stamp(self, index):
        return datetime.fromtimestamp(START + index * self.pause, UTC).isoformat()


def claude_code(session):
    records = [{"type": "file-history-snapshot", "messageId": "0", "snapshot": {}}]
    counts = session.counts()
    parent = None
    for index, message in enumerate(session.messages):
        for place, inner in enumerate(_claude_messages(session, index, message, counts)):
            uuid = f"{session.name}-{index}-{place}"
            link = {"parentUuid": parent, "uuid": uuid, "isSidechain": False, "timestamp": session.stamp(index)}
            records.append({**link, "type": inner["role"], "message": inner})
            parent = uuid
    return records


def _claude_messages(session, index, message, counts):
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        return [{"role": "user", "content": [result]}]
    if message["role"] != "assistant":
        return [{"role": "user", "content": message["content"]}]
    blocks = [{"type": "text", "text": message["content"]}] if message.get("content") else []
    for call in message.get("tool_calls") or []:
        arguments = _arguments(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
    prompt, cached = counts[index]
    usage = {
        "input_tokens": 0,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": prompt - cached,
        "output_tokens": OUTPUT,
    }
    reply = {"id": f"msg_{session.name}_{index}", "model": session.model, "role": "assistant", "usage": usage}
    return [{**reply, "content": [block]} for block in blocks]


def _arguments(text):
    return json.loads(text) if text.startswith("{") else {"input": text}


def codex(session):
    records = []

    def add(index, kind, payload):
        records.append({"timestamp": session.stamp(index), "type": kind, "payload": payload})

    add(0, "session_meta", {"id": session.name, "base_instructions": {"text": "Work in the repository."}})
    add(0, "turn_context", {"model": session.model})
    add(0, "event_msg", {"type": "token_count", "info": None})
    counts = session.counts()
    total = 0
    for index, message in enumerate(session.messages):
        for item in _codex_items(message):
            add(index, "response_item", item)
        if index in counts:
            prompt, cached = counts[index]
            total += prompt
            last = {"input_tokens": prompt, "cached_input_tokens": cached, "output_tokens": OUTPUT}
            info = {"last_token_usage": last, "total_token_usage": {"input_tokens": total}}
            add(index, "event_msg", {"type": "token_count", "info": info})
            add(index, "event_msg", {"type": "token_count", "info": info})
    return records


def _codex_items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    kind = "output_text" if message["role"] == "assistant" else "input_text"
    text = {"type": "message", "role": message["role"], "content": [{"type": kind, "text": message.get("content")}]}
    calls = message.get("tool_calls") or []
    items = [text] if message.get("content") else []
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
