"""A conversation written for chat, as each API's own clients would send it; and any API's body, read back plainly.

This shares no code with gateway/apis, so that each is a check on the other.
"""

import json
from dataclasses import dataclass, field

from gateway.apis import WIRES
from harness.standins.anthropic import blocks_of, text, tool_use

APIS = {wire.name: wire for wire in WIRES}
TOOL = {
    "name": "read_file",
    "description": "Gives the text of a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


def encoded(body):
    return json.dumps(body).encode()


def as_api(api, messages, tools=(), model="m", **fields):
    return {"model": model, **_WRITERS[api](messages, tools), **fields}


def _chat(messages, tools):
    return {"messages": messages, **({"tools": [{"type": "function", "function": t} for t in tools]} if tools else {})}


def _opening(messages):
    first = messages[0]
    return (first["content"], messages[1:]) if first["role"] == "system" else (None, messages)


def _responses(messages, tools):
    instructions, messages = _opening(messages)
    items = []
    for place, message in enumerate(messages):
        content, own = message.get("content"), []
        if isinstance(content, list):
            content = [_input_part(part, message["role"]) for part in content]
        if message["role"] == "tool":
            own.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content})
        elif content:
            own.append({"role": message["role"], "content": content})
        own += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message.get("tool_calls", [])]
        if reasoning := message.get("reasoning_content"):
            summary = [{"type": "summary_text", "text": reasoning}]
            thought = {"type": "reasoning", "id": f"rs_{place}", "summary": summary, "encrypted_content": "gAAA" * 300}
            own = [thought, {**own[0], "id": f"rs_{place}-"}, *own[1:]]
        items += own
    body = {"input": items, "store": False, **({"instructions": instructions} if instructions else {})}
    return {**body, **({"tools": [{"type": "function", **tool} for tool in tools]} if tools else {})}


def _input_part(part, role):
    if part["type"] == "text":
        return {**part, "type": "output_text" if role == "assistant" else "input_text"}
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"]}
    return {"type": "input_file", **part["file"]} if part["type"] == "file" else part


def _messages(messages, tools):
    system, messages = _opening(messages)
    written, before = [], None
    for message in messages:
        role, content = message["role"], message.get("content")
        content = list(map(_block, content)) if isinstance(content, list) else content
        if role == "tool":
            content = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}]
        elif message.get("tool_calls") or message.get("reasoning_content"):
            calls = [(call["id"], call["function"]) for call in message.get("tool_calls", [])]
            uses = [tool_use(own, call["name"], json.loads(call["arguments"])) for own, call in calls]
            thought = {"type": "thinking", "thinking": message.get("reasoning_content"), "signature": "c2ln"}
            content = [thought] * bool(thought["thinking"]) + blocks_of(content or None) + uses
        if before == "tool" and role in ("tool", "user"):
            written[-1]["content"] += blocks_of(content)
        else:
            written.append({"role": {"tool": "user", "developer": "system"}.get(role, role), "content": content})
        before = role
    listed = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in tools]
    body = {"max_tokens": 256, "messages": written, **({"system": system} if system else {})}
    return {**body, **({"tools": listed} if tools else {})}


def _block(part):
    if part["type"] not in ("image_url", "file"):
        return part
    kind, url = ("image", part["image_url"]["url"]) if "image_url" in part else ("document", part["file"]["file_data"])
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}


_WRITERS = {"chat": _chat, "responses": _responses, "messages": _messages}


@dataclass
class Said:
    """A message as a provider understands it."""

    role: str
    texts: list = field(default_factory=list)
    media: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    """(id, name, arguments)."""
    reasoning: str = ""
    answers: str = ""
    name: str = ""

    @property
    def text(self):
        return "\n".join(self.texts)

    def add(self, content):
        for part in blocks_of(content or None):
            if part["type"] == "tool_use":
                self.calls.append((part["id"], part["name"], json.dumps(part["input"], ensure_ascii=False)))
            elif part["type"] == "thinking":
                self.reasoning += part["thinking"]
            elif "text" in part:
                self.texts.append(part["text"])
            else:
                self.media.append({name: value for name, value in part.items() if name != "cache_control"})
        return self


def read_back(api, body):
    system = body.get("system") or body.get("instructions")
    said = [Said("system").add(system)] if system else []
    for each in body["input" if api == "responses" else "messages"]:
        _READERS[api](said, {**each, "role": "system"} if each.get("role") == "developer" else each)
    return said


def _read_chat(said, message):
    calls = [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", [])]
    others = [message.get(name, "") for name in ("reasoning_content", "tool_call_id", "name")]
    said.append(Said(message["role"], [], [], calls, *others).add(message.get("content")))


def _read_responses(said, item):
    kind, last = item.get("type", "message"), said[-1] if said else Said("")
    if kind == "function_call_output":
        said.append(Said("tool", answers=item["call_id"]).add(item["output"]))
    elif kind == "reasoning":
        said.append(Said("assistant", reasoning=item["summary"][0]["text"]))
    elif kind == "function_call":
        said += [] if last.role == "assistant" else [Said("assistant")]
        said[-1].calls.append((item["call_id"], item["name"], item["arguments"]))
    elif item.get("id", "").endswith("-"):
        last.add(item["content"])
    else:
        said.append(Said(item["role"]).add(item["content"]))


def _read_messages(said, message):
    blocks = blocks_of(message["content"]) or [text("")]
    results = [block for block in blocks if block["type"] == "tool_result"]
    said += [Said("tool", answers=block["tool_use_id"]).add(block.get("content")) for block in results]
    if rest := blocks[len(results) :]:
        said.append(Said(message["role"]).add(rest))


_READERS = {"chat": _read_chat, "responses": _read_responses, "messages": _read_messages}
