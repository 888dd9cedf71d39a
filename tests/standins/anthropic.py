"""Anthropic's Messages API, as strict as its documents say it is, with its prompt cache and signed thinking.

`Claude` works on plain bodies; `claude_upstream` puts one behind a socket.
"""

import hashlib
import json
from collections import deque
from contextlib import contextmanager
from functools import lru_cache

from aiohttp import web

from gateway.conversation import clean
from gateway.search.tokens import count
from tests.upstreams import ANSWER, chat_upstream, streaming

BINDING_BETA = "thinking-binding-controls-2026-08-01"
THINKING = ("thinking", "redacted_thinking")
MOST_MARKS = 4
LOOK_BACK = 20


class Refusal(Exception):
    """A 400."""


def require(condition, message):
    if not condition:
        raise Refusal(message)


def text(words):
    return {"type": "text", "text": words}


def thought(words):
    """For a scripted reply. It is signed when it is sent."""
    return {"type": "thinking", "thinking": words}


def tool_use(call_id, name, arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def blocks_of(content):
    return [text(content)] if isinstance(content, str) else content or []


def turns_of(body):
    """(role, blocks), with neighbours of one role merged as the API merges them."""
    turns = []
    for message in body["messages"]:
        if turns and turns[-1][0] == message["role"]:
            turns[-1][1].extend(blocks_of(message["content"]))
        else:
            turns.append((message["role"], list(blocks_of(message["content"]))))
    return turns


def prompt_of(body):
    """(role, block) in the order in which the model reads them."""
    head = [("tools", tool) for tool in body.get("tools") or []] + [
        ("system", b) for b in blocks_of(body.get("system"))
    ]
    return head + [(role, block) for role, blocks in turns_of(body) for block in blocks]


def _inner(block):
    return blocks_of(block.get("content")) if block.get("type") == "tool_result" else []


def marks_of(body):
    """(position in the prompt, mark). The request's own mark stands on the last block."""
    prompt = prompt_of(body)
    holders = [(place, each) for place, (_, block) in enumerate(prompt) for each in [*_inner(block), block]]
    return [
        (place, each["cache_control"])
        for place, each in [*holders, (len(prompt) - 1, body)]
        if each.get("cache_control")
    ]


def check(body):
    """Raises Refusal for a body that is not well formed. Signatures and size are `Claude`'s to judge."""
    require(body.get("messages"), "messages: at least one message is required")
    for place, message in enumerate(body["messages"]):
        require(message["role"] in ("user", "assistant", "system"), f"messages.{place}.role: unexpected role")
        require(set(message) == {"role", "content"}, f"messages.{place}: Extra inputs are not permitted")
        require(message["content"], f"messages.{place}: all messages must have non-empty content")
    for _, block in prompt_of(body):
        for each in [block, *(_inner(block) if isinstance(block.get("content"), list) else [])]:
            require(each.get("type") != "text" or each["text"].strip(), "text content blocks must be non-empty")
        require(
            block.get("type") not in THINKING or "cache_control" not in block,
            "thinking: cache_control is not permitted",
        )
    turns = [turn for turn in turns_of(body) if turn[0] != "system"]
    require(turns and turns[0][0] == "user", "messages: the first message must use the user role")
    _check_pairing(turns)
    lifetimes = [mark.get("ttl", "5m") for _, mark in marks_of(body)]
    require(
        len(lifetimes) <= MOST_MARKS,
        f"A maximum of 4 blocks with cache_control may be provided. Found {len(lifetimes)}.",
    )
    require(lifetimes == sorted(lifetimes), "a ttl='1h' cache_control block must not come after a ttl='5m' one")


def _check_pairing(turns):
    waiting = []
    for _, blocks in turns:
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(set(answered) <= set(waiting), "unexpected `tool_use_id` found in `tool_result` blocks")
        leading = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
        require(
            set(leading) == set(waiting), "`tool_use` ids were found without `tool_result` blocks immediately after"
        )
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
    require(not waiting, "`tool_use` ids were found without `tool_result` blocks immediately after")


def _bare(block):
    bare = {name: value for name, value in block.items() if name != "cache_control"}
    return {**bare, "content": list(map(_bare, _inner(block)))} if block.get("type") == "tool_result" else bare


def _hash(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


@lru_cache(100_000)
def _count(words):
    return count(clean(words))


def size_of(block):
    kind = block.get("type")
    if kind == "tool_result":
        return 2 + sum(map(size_of, _inner(block)))
    if kind == "tool_use":
        return _count(f"{block['name']} {json.dumps(block['input'], ensure_ascii=False)}")
    if kind in ("text", "thinking"):
        return _count(block[kind])
    return 85 if "source" in block else _count(json.dumps(_bare(block), separators=(",", ":"), ensure_ascii=False))


def tokens_of(body):
    return sum(size_of(block) for _, block in prompt_of(body)) + 3 * len(body["messages"])


class Claude:
    def __init__(self, window=1_000_000, minimum=1024, takes_drop_block=True):
        self.window, self.minimum, self.takes_drop_block = window, minimum, takes_drop_block
        self.replies = deque()
        """The content of each next reply, as a list of blocks. Without one it says ANSWER."""
        self.refusals = []
        self.usages = []
        self.cache = set()

    def answer(self, body, betas=""):
        """A message, or raises Refusal."""
        check(body)
        require(isinstance(body.get("max_tokens"), int), "max_tokens: Field required")
        prefix, last = self._verify(body, betas)
        size = tokens_of(body)
        require(size <= self.window, f"prompt is too long: {size} tokens > {self.window} maximum")
        content = []
        for block in self.replies.popleft() if self.replies else [text(ANSWER)]:
            if block["type"] == "thinking":
                block = {**block, "signature": f"{prefix}.{last}.{_hash(block['thinking'], prefix)}"}
                last = block["signature"].split(".")[2]
            else:
                prefix = _hash(prefix, "assistant", block)
            content.append(block)
        self.usages.append({**self.usage(body), "output_tokens": 5})
        stop = "tool_use" if content[-1]["type"] == "tool_use" else "end_turn"
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body.get("model", "claude")}
        return {**head, "content": content, "stop_reason": stop, "stop_sequence": None, "usage": self.usages[-1]}

    def _verify(self, body, betas):
        """Each thinking block is bound to all else before it, and to the block before it unless none is left."""
        setting = body.get("thinking") or {}
        if binding := setting.get("block_binding"):
            allowed = self.takes_drop_block and BINDING_BETA in betas and setting["type"] in ("enabled", "adaptive")
            require(allowed, "thinking.block_binding: Extra inputs are not permitted")
        drops = (binding or {}).get("prefix_mismatch_behavior") == "drop_block"
        prefix, last = "", ""
        for role, block in prompt_of(body):
            if block.get("type") not in THINKING:
                prefix = _hash(prefix, role, _bare(block))
            elif block["type"] == "thinking":
                bound, before, own = [*block["signature"].split("."), "", ""][:3]
                require(own == _hash(block["thinking"], bound), "Invalid `signature` in `thinking` block")
                if bound == prefix and last in ("", before):
                    last = own
                else:
                    require(
                        drops,
                        "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
                    )
        return prefix, last

    def usage(self, body):
        """Reads the longest cached prefix within reach of a mark, and writes the prefix at each mark."""
        prefixes, sizes = [_hash(body.get("model"))], [0]
        for role, block in prompt_of(body):
            prefixes.append(_hash(prefixes[-1], role, _bare(block)))
            sizes.append(sizes[-1] + size_of(block))
        ends = [place + 1 for place, _ in marks_of(body) if sizes[place + 1] >= self.minimum]
        reach = [end - back for end in ends for back in range(min(end, LOOK_BACK))]
        read = max((sizes[end] for end in reach if prefixes[end] in self.cache), default=0)
        written = max((sizes[end] for end in ends), default=0) - read
        self.cache.update(prefixes[end] for end in ends)
        plain = tokens_of(body) - read - written
        return {"input_tokens": plain, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}

    async def handle(self, request):
        if request.path not in ("/v1/messages", "/v1/messages/count_tokens"):
            return error(404, "not_found_error", "Not found")
        if not (request.headers.get("x-api-key") or request.headers.get("authorization")):
            return error(401, "authentication_error", "x-api-key header is required")
        body = request["received"].json
        try:
            require(request.headers.get("anthropic-version"), "anthropic-version: header is required")
            if request.path.endswith("count_tokens"):
                check(body)
                self._verify(body, request.headers.get("anthropic-beta", ""))
                return web.json_response({"input_tokens": tokens_of(body)})
            message = self.answer(body, request.headers.get("anthropic-beta", ""))
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return error(400, "invalid_request_error", str(refusal))
        return await streaming(*events_of(message))(request) if body.get("stream") else web.json_response(message)


def error(status, kind, message):
    return web.json_response({"type": "error", "error": {"type": kind, "message": message}}, status=status)


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def events_of(message):
    opening = {**message, "content": [], "stop_reason": None, "usage": {**message["usage"], "output_tokens": 1}}
    events = [event("message_start", message=opening), event("ping")]
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            names = [name for name in block if name != "type"]
            empty, deltas = dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
        events.append(event("content_block_start", index=index, content_block={**block, **empty}))
        events += [event("content_block_delta", index=index, delta=delta) for delta in deltas]
        events.append(event("content_block_stop", index=index))
    closing = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    usage = {"output_tokens": message["usage"]["output_tokens"]}
    return [*events, event("message_delta", delta=closing, usage=usage), event("message_stop")]


@contextmanager
def claude_upstream(**settings):
    """An `Upstream` whose `claude` answers it. Its `url` ends in /v1."""
    claude = Claude(**settings)
    with chat_upstream(claude.handle) as upstream:
        upstream.claude = claude
        yield upstream
