"""One reply in each API's form, streamed and whole, and what each official SDK makes of it.

A reply is a list of blocks: `Text`, `Thought` (signed), `Musing` (unsigned reasoning) and `Call`.
"""

import json
from dataclasses import dataclass

import anthropic
import httpx2
import openai

from gateway.apis import CHAT, MESSAGES, RESPONSES


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Musing:
    text: str


@dataclass(frozen=True)
class Call:
    text: str
    """The tool's name."""


@dataclass
class Heard:
    id: str
    blocks: list
    prompt_tokens: int

    @property
    def text(self):
        return "".join(block.text for block in self.blocks if isinstance(block, Text))


def event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    # As Go's encoder writes it, and so Ollama.
    return f"{name}data: {json.dumps(data)}\n\n".replace("<", "\\u003c").encode()


def data_of(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


def client_of(sdk, body):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=body))
    return sdk(api_key="none", base_url="http://127.0.0.1:9", http_client=httpx2.Client(transport=transport))


class ChatReplies:
    wire = CHAT

    def whole(self, blocks, call):
        message = {"role": "assistant", "content": "".join(b.text for b in blocks if isinstance(b, Text))}
        if calls := [self._call(block) for block in blocks if isinstance(block, Call)]:
            message["tool_calls"] = calls
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return {"id": f"id{call}", "object": "chat.completion", "choices": choices, "usage": self._usage(call)}

    def events(self, blocks, call, cut=list):
        deltas = [{"role": "assistant", "content": ""}]
        for block in blocks:
            match block:
                case Text(text):
                    deltas += [{"content": piece} for piece in cut(text)]
                case Musing(text):
                    deltas.append({"reasoning_content": text})
                case Thought(text):
                    deltas.append({"reasoning_content": text, "thinking_blocks": [{"index": 0, "thinking": text}]})
                case Call():
                    deltas.append({"tool_calls": [{"index": 0, **self._call(block)}]})
        head = {"id": f"id{call}", "object": "chat.completion.chunk", "created": call, "model": "m"}
        chunks = [{**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append({**head, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
        chunks.append({**head, "choices": [], "usage": self._usage(call)})
        return [*map(event, chunks), b"data: [DONE]\n\n"]

    def hear(self, stream):
        chunks = data_of(stream)
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
        assert len([choice for choice in choices if choice["finish_reason"]]) == 1
        assert stream.count(b"[DONE]") == stream.count(b'"role"') == 1
        with client_of(openai.OpenAI, stream).chat.completions.stream(model="m", messages=[]) as events:
            return self.read(events.get_final_completion().to_dict())

    def read(self, reply):
        message = reply["choices"][0]["message"]
        blocks = [Thought(block["thinking"]) for block in message.get("thinking_blocks", [])]
        if not blocks and message.get("reasoning_content"):
            blocks.append(Musing(message["reasoning_content"]))
        if message["content"]:
            blocks.append(Text(message["content"]))
        blocks += [Call(call["function"]["name"]) for call in message.get("tool_calls") or []]
        return Heard(reply["id"], blocks, reply["usage"]["prompt_tokens"])

    def _call(self, block):
        return {"id": "call_1", "type": "function", "function": {"name": block.text, "arguments": "{}"}}

    def _usage(self, call):
        return {"prompt_tokens": 100 * call, "completion_tokens": 7, "total_tokens": 100 * call + 7}


class MessagesReplies:
    wire = MESSAGES

    def whole(self, blocks, call):
        head = {"id": f"id{call}", "type": "message", "role": "assistant", "model": "m", "stop_reason": "end_turn"}
        usage = {"input_tokens": 100 * call, "output_tokens": 7}
        return {**head, "content": list(map(self._block, blocks)), "usage": usage}

    def events(self, blocks, call, cut=list):
        message = self.whole(blocks, call)
        events = [{"type": "message_start", "message": {**message, "content": [], "stop_reason": None}}]
        events.append({"type": "ping"})
        for index, block in enumerate(blocks):
            match block:
                case Text(text):
                    start = {"type": "text", "text": ""}
                    deltas = [{"type": "text_delta", "text": piece} for piece in cut(text)]
                case Thought(text):
                    start = {"type": "thinking", "thinking": "", "signature": ""}
                    deltas = [{"type": "thinking_delta", "thinking": text}]
                    deltas.append({"type": "signature_delta", "signature": "signed"})
                case Call():
                    start = self._block(block)
                    deltas = [{"type": "input_json_delta", "partial_json": "{}"}]
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}})
        return list(map(event, [*events, {"type": "message_stop"}]))

    def hear(self, stream):
        events = data_of(stream)
        kinds = [each["type"] for each in events]
        assert kinds[0] == "message_start"
        assert [kinds.count(f"message_{stage}") for stage in ("start", "delta", "stop")] == [1, 1, 1]
        with client_of(anthropic.Anthropic, stream).messages.stream(model="m", max_tokens=9, messages=[]) as heard:
            message = heard.get_final_message().to_dict()
        edges = [(e["type"], e["index"]) for e in events if e["type"] in ("content_block_start", "content_block_stop")]
        indexes = range(len(message["content"]))
        assert edges == [(f"content_block_{edge}", index) for index in indexes for edge in ("start", "stop")]
        return self.read(message)

    def read(self, reply):
        kinds = {"text": (Text, "text"), "thinking": (Thought, "thinking"), "tool_use": (Call, "name")}
        blocks = []
        for block in reply["content"]:
            kind, name = kinds[block["type"]]
            assert block[name].strip()
            blocks.append(kind(block[name]))
        return Heard(reply["id"], blocks, reply["usage"]["input_tokens"])

    def _block(self, block):
        match block:
            case Text(text):
                return {"type": "text", "text": text}
            case Thought(text):
                return {"type": "thinking", "thinking": text, "signature": "signed"}
        return {"type": "tool_use", "id": "call_1", "name": block.text, "input": {}}


class ResponsesReplies:
    wire = RESPONSES

    def whole(self, blocks, call):
        output = [{"id": f"item{call}_{index}", **self._item(block)} for index, block in enumerate(blocks)]
        usage = {"input_tokens": 100 * call, "output_tokens": 7}
        return {"id": f"id{call}", "object": "response", "status": "completed", "output": output, "usage": usage}

    def events(self, blocks, call, cut=list):
        response = self.whole(blocks, call)
        opening = {**response, "status": "in_progress", "output": [], "usage": None}
        events = [("created", {"response": opening}), ("in_progress", {"response": opening})]
        for index, item in enumerate(response["output"]):
            added = {**item, "content": []} if "content" in item else item
            events.append(("output_item.added", {"output_index": index, "item": added}))
            place = {"item_id": item["id"], "output_index": index, "content_index": 0}
            for part in item.get("content", []):
                events.append(("content_part.added", {**place, "part": {**part, "text": ""}}))
                events += [("output_text.delta", {**place, "delta": piece}) for piece in cut(part["text"])]
                events.append(("output_text.done", {**place, "text": part["text"]}))
                events.append(("content_part.done", {**place, "part": part}))
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append(("completed", {"response": response}))
        return [
            event({"type": f"response.{kind}", "sequence_number": number, **fields})
            for number, (kind, fields) in enumerate(events)
        ]

    def hear(self, stream):
        events = data_of(stream)

        def of(kind, name):
            return [each[name] for each in events if each["type"] == f"response.{kind}"]

        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        assert len(of("created", "response")) == len(of("in_progress", "response")) == 1
        with client_of(openai.OpenAI, stream).responses.stream(model="m", input="") as events_heard:
            heard = self.read(events_heard.get_final_response().to_dict(warnings=False))
        [response] = of("completed", "response")
        assert of("output_item.added", "output_index") == list(range(len(response["output"])))
        assert of("output_item.done", "item") == response["output"]
        assert "".join(of("output_text.done", "text")) == heard.text
        assert "".join(part["text"] for part in of("content_part.done", "part")) == heard.text
        assert "".join(of("output_text.delta", "delta")) in (heard.text, "")
        return heard

    def read(self, reply):
        blocks = []
        for item in reply["output"]:
            blocks += [Text(part["text"]) for part in item.get("content") or [] if part["text"]]
            blocks += [Thought(part["text"]) for part in item.get("summary", [])]
            blocks += [Call(item["name"])] if "name" in item else []
        return Heard(reply["id"], blocks, reply["usage"]["input_tokens"])

    def _item(self, block):
        match block:
            case Text(text):
                content = [{"type": "output_text", "text": text, "annotations": []}]
                return {"type": "message", "role": "assistant", "status": "completed", "content": content}
            case Thought(text):
                return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}
        return {"type": "function_call", "call_id": "call_1", "name": block.text, "arguments": "{}"}


APIS = {"chat": ChatReplies(), "messages": MessagesReplies(), "responses": ResponsesReplies()}
