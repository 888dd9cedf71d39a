"""OpenAI's Responses API: strict about the order of items, and keeping the responses that it has made."""

import json
import secrets
from collections import deque
from contextlib import contextmanager

from aiohttp import web

from gateway.conversation import clean
from gateway.search.tokens import count
from harness.standins.anthropic import Refusal, require
from harness.standins.breakpoints import MARK, BreakpointCache, check_mark, parts_of
from harness.upstreams import ANSWER, chat_upstream, failing, streaming


def said(words):
    content = [{"type": "output_text", "text": words, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content}


def reasoned(summary):
    return {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": summary}],
        "encrypted_content": "gAAA" * 200,
    }


def called(call_id, name, arguments):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}


def items_of(body):
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]


def check(body):
    """Raises Refusal. An item's id here is that of the reasoning before it plus a dash, where there was any."""
    items = items_of(body)
    made = set()
    waiting = set()
    both = body.get("previous_response_id") and body.get("conversation")
    require(not both, "'previous_response_id' cannot be used together with 'conversation'.")
    for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
        kind, own = item.get("type", "message"), item.get("id", "")
        require(kind != "compaction_trigger" or not after, "'compaction_trigger' must be the final input item.")
        _check_marks(item)
        if kind in ("local_shell_call_output", "apply_patch_call_output"):
            require(isinstance(item.get("output") or "", str), "Invalid type for 'output': expected a string.")
        if kind == "reasoning":
            require(after.get("id") == f"{own}-", f"Item '{own}' was provided without its required following item.")
        if own.endswith("-"):
            require(before.get("id") == own[:-1], f"Item '{own}' was provided without its required 'reasoning' item.")
        if kind == "message" and isinstance(item["content"], list):
            allowed = ("output_text", "refusal") if item["role"] == "assistant" else ("input_",)
            require(
                all(part["type"].startswith(allowed) for part in item["content"]), "Invalid value for a part's type."
            )
        elif kind.endswith("_output") and item.get("call_id") and not body.get("previous_response_id"):
            require(item["call_id"] in made, f"No tool call found for output with call_id {item['call_id']}.")
            waiting.discard(item["call_id"])
        elif kind.endswith("_call") and item.get("call_id"):
            made.add(item["call_id"])
            waiting.add(item["call_id"])
    require(not waiting, f"No tool output found for function call {waiting}.")


def _check_marks(item):
    require(MARK not in item, f"Unknown parameter: '{MARK}'.")
    for part in parts_of(item)[1:]:
        require(MARK not in part or item.get("role") != "assistant", f"Unknown parameter: '{MARK}'.")
        check_mark(part)


def _undeferred(tools):
    shown = [tool for tool in tools or [] if not tool.get("defer_loading")]
    return [{**tool, "tools": _undeferred(tool["tools"])} if "tools" in tool else tool for tool in shown]


def tools_of(body):
    """The tools in the prompt. A deferred one is there only while a search's output has it."""
    tools = _undeferred(body.get("tools"))
    for item in items_of(body):
        if item.get("type") == "additional_tools":
            tools += _undeferred(item["tools"])
        elif item.get("type") == "tool_search_output":
            tools += item["tools"]
    return tools


def tokens_of(body):
    texts = [body.get("instructions") or "", *(json.dumps(tool, separators=(",", ":")) for tool in tools_of(body))]
    for item in items_of(body):
        content = item.get("content") or item.get("output") or item.get("arguments") or item.get("input") or ""
        content = json.dumps(content) if isinstance(content, dict) else content
        texts += [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return sum(2 + count(clean(words)) for words in texts)


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, 'sequence_number': 0, **fields})}\n\n".encode()


def events_of(response):
    events = [event("response.created", response={**response, "status": "in_progress", "output": [], "usage": None})]
    for index, item in enumerate(response["output"]):
        is_message, where = (
            item["type"] == "message",
            {"output_index": index, "item_id": item["id"], "content_index": 0},
        )
        events.append(
            event(
                "response.output_item.added", output_index=index, item={**item, "content": []} if is_message else item
            )
        )
        for part in item["content"] if is_message else []:
            events.append(event("response.content_part.added", part={**part, "text": ""}, **where))
            events.append(event("response.output_text.delta", delta=part["text"], logprobs=[], **where))
        events.append(event("response.output_item.done", output_index=index, item=item))
    return [*events, event("response.completed", response=response)]


class Responder:
    def __init__(self, window=None):
        self.window = window
        self.cache = BreakpointCache()
        self.replies = deque()
        """The output of each next response. Without one it says ANSWER."""
        self.refusals = []
        self.stored = {}

    def answer(self, body):
        check(body)
        for_claude = any("cache_control" in part for item in items_of(body) for part in parts_of(item))
        require(not for_claude, "Unknown parameter: 'cache_control'.")
        body = self._fitted(body)
        output = []
        for item in self.replies.popleft() if self.replies else [said(ANSWER)]:
            follows = output and output[-1]["type"] == "reasoning"
            output.append({"id": f"{output[-1]['id']}-" if follows else f"item_{secrets.token_hex(6)}", **item})
        size = tokens_of(body)
        cached = self.cache.usage(body, items_of(body), size)
        details = {"input_tokens_details": cached, "output_tokens_details": {"reasoning_tokens": 0}}
        usage = {"input_tokens": size, "output_tokens": 5, "total_tokens": size + 5, **details}
        head = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": 1, "model": body["model"]}
        self.stored[head["id"]] = {**head, "status": "completed", "error": None, "output": output, "usage": usage}
        return self.stored[head["id"]]

    def _fitted(self, body):
        while self.window and tokens_of(body) > self.window:
            may_drop = body.get("truncation") == "auto" and len(items_of(body)) > 1
            require(may_drop, "Your input exceeds the context window of this model.")
            body = {**body, "input": body["input"][1:]}
        return body

    async def handle(self, request):
        if not request.path.startswith("/v1/responses"):
            return await failing(404)(request)
        name, _, action = request.path.removeprefix("/v1/responses").strip("/").partition("/")
        if name not in ("", "input_tokens"):
            return await self._handle_stored(request, name, action)
        body = request["received"].json
        try:
            if name:
                check(body)
                return web.json_response({"object": "response.input_tokens", "input_tokens": tokens_of(body)})
            response = self.answer(body)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return await failing(400, str(refusal))(request)
        return await streaming(*events_of(response))(request) if body.get("stream") else web.json_response(response)

    async def _handle_stored(self, request, name, action):
        if name not in self.stored:
            return await failing(404, f"Response with id '{name}' not found.")(request)
        if request.method == "DELETE":
            del self.stored[name]
            return web.json_response({"id": name, "object": "response", "deleted": True})
        if (request.method, action) == ("POST", "cancel"):
            self.stored[name]["status"] = "cancelled"
        if request.query.get("stream") == "true":
            return await streaming(*events_of(self.stored[name]))(request)
        return web.json_response(self.stored[name])


@contextmanager
def responses_upstream(**settings):
    """An `Upstream` whose `responder` answers it."""
    responder = Responder(**settings)
    with chat_upstream(responder.handle) as upstream:
        upstream.responder = responder
        yield upstream
