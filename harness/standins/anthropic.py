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
from harness.upstreams import ANSWER, chat_upstream, streaming

BINDING_BETA = "thinking-binding-controls-2026-08-01"
THINKING = ("thinking", "redacted_thinking")
MOST_MARKS = 4
LOOK_BACK = 20
BILLING = "x-anthropic-billing-header:"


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
            turns[-1][1].extend(blocks_of(message.get("content")))
        else:
            turns.append((message["role"], list(blocks_of(message.get("content")))))
    return turns


def prompt_of(body):
    """(role, block) in the order in which the model reads them."""
    tools = body.get("tools") or []
    deferred = {tool.get("name"): tool for tool in tools if tool.get("defer_loading")}
    prompt = [("tools", tool) for tool in tools if not tool.get("defer_loading")]
    prompt += [("system", block) for block in blocks_of(body.get("system"))]
    for role, blocks in turns_of(body):
        for block in blocks:
            prompt += [("tools", deferred.pop(name)) for name in _references(block) if name in deferred]
            prompt.append((role, block))
    return prompt


def _references(block):
    """The names of the deferred tools that a block loads."""
    if block["type"] == "tool_addition":
        return [block["tool"]["name"]] if block["tool"]["type"] == "tool_reference" else []
    found = block["content"].get("tool_references", []) if block["type"] == "tool_search_tool_result" else _inner(block)
    return [each["tool_name"] for each in found if each["type"] == "tool_reference"]


def tools_of(body):
    """The names of the tools that the model can call."""
    return [block.get("name") for role, block in prompt_of(body) if role == "tools"]


def _is_billing(role, block):
    return role == "system" and block.get("text", "").startswith(BILLING)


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
        allowed = {"role", "content", *(["output_config", "clear_at"] if message["role"] == "system" else [])}
        require(set(message) <= allowed, f"messages.{place}: Extra inputs are not permitted")
        said = message.get("content") or message.get("output_config")
        require(said, f"messages.{place}: all messages must have non-empty content")
        marked = any("cache_control" in block for block in blocks_of(message.get("content")))
        require(not (marked and message.get("clear_at")), f"messages.{place}: clear_at does not take cache_control")
    for _, block in prompt_of(body):
        for each in [block, *(_inner(block) if isinstance(block.get("content"), list) else [])]:
            require(each.get("type") != "text" or each["text"].strip(), "text content blocks must be non-empty")
        require(
            block.get("type") not in THINKING or "cache_control" not in block,
            "thinking: cache_control is not permitted",
        )
    turns = [turn for turn in turns_of(body) if turn[0] != "system"]
    opens_well = turns and (turns[0][0] == "user" or turns[0][1][0]["type"] == "compaction")
    require(opens_well, "messages: the first message must use the user role")
    _check_system_messages(body)
    _check_pairing(turns)
    _check_citations(turns)
    declared = {tool.get("name") for tool in body.get("tools") or []}
    for name in (name for _, blocks in turns for block in blocks for name in _references(block)):
        require(name in declared, f"Tool reference '{name}' not found in available tools")
    lifetimes = [mark.get("ttl", "5m") for _, mark in marks_of(body)]
    require(
        len(lifetimes) <= MOST_MARKS,
        f"A maximum of 4 blocks with cache_control may be provided. Found {len(lifetimes)}.",
    )
    require(lifetimes == sorted(lifetimes), "a ttl='1h' cache_control block must not come after a ttl='5m' one")


def _check_system_messages(body):
    roles = "".join(role[0] for role, _ in turns_of(body))
    misplaced = roles.startswith("s") or "as" in roles or "su" in roles
    require(not misplaced, "role 'system' must follow a 'user' message, and precede an 'assistant' message or the end")


def _check_pairing(turns):
    """A call is answered in the next turn. While its newest result says `running`, more may come in any later one."""
    unanswered = "`tool_use` ids were found without `tool_result` blocks immediately after"
    waiting = set()
    running = set()
    server_calls = set()
    for _, blocks in turns:
        results = [block for block in blocks if block["type"] == "tool_result"]
        require(blocks[: len(results)] == results, "`tool_result` blocks must come before any other")
        for result in results:
            call_id = result["tool_use_id"]
            require(call_id in waiting | running, "unexpected `tool_use_id` found in `tool_result` blocks")
            waiting.discard(call_id)
            running.discard(call_id)
            if result.get("status") == "running":
                running.add(call_id)
        require(not waiting, unanswered)
        waiting = {block["id"] for block in blocks if block["type"] == "tool_use"}
        server_calls |= {block["id"] for block in blocks if block["type"].endswith("_tool_use")}
        for block in blocks:
            is_server_result = block["type"].endswith("_tool_result")
            require(not is_server_result or block["tool_use_id"] in server_calls, "a server tool's result has no call")
    require(not waiting, unanswered)


def _check_citations(turns):
    """A citation names its source by its position among those of the whole request, and repeats the source's title."""
    titles = {"document": [], "search_result": []}
    for block in (each for _, blocks in turns for outer in blocks for each in [outer, *_inner(outer)]):
        if block["type"] in titles:
            titles[block["type"]].append(block.get("title"))
        for citation in block.get("citations") or [] if block["type"] == "text" else []:
            for kind, title in (("document", "document_title"), ("search_result", "title")):
                index = citation.get(f"{kind}_index")
                found = index is None or titles[kind][index : index + 1] == [citation.get(title)]
                require(found, f"citations: {kind}_index {index} does not name the cited source")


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
    def __init__(self, window=1_000_000, minimum=1024, takes_drop_block=True, ignores_billing=True):
        self.ignores_billing = ignores_billing
        """Whether its cache leaves out Claude Code's billing block, as Anthropic's is reported to."""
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
        # Claude Code joins the replies that share an id.
        name = f"msg_{len(self.usages)}"
        head = {"id": name, "type": "message", "role": "assistant", "model": body.get("model", "claude")}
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
            if _is_billing(role, block):
                continue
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
            ignored = self.ignores_billing and _is_billing(role, block)
            prefixes.append(prefixes[-1] if ignored else _hash(prefixes[-1], role, _bare(block)))
            sizes.append(sizes[-1] + size_of(block))
        ends = [place + 1 for place, _ in marks_of(body) if sizes[place + 1] >= self.minimum]
        reach = [end - back for end in ends for back in range(min(end, LOOK_BACK))]
        read = max((sizes[end] for end in reach if prefixes[end] in self.cache), default=0)
        written = max((sizes[end] for end in ends), default=0) - read
        self.cache.update(prefixes[end] for end in ends)
        plain = tokens_of(body) - read - written
        long_ends = [place + 1 for place, mark in marks_of(body) if mark.get("ttl") == "1h" and place + 1 in ends]
        long = max([read, *(sizes[end] for end in long_ends)]) - read
        return {
            "input_tokens": plain,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": {"ephemeral_5m_input_tokens": written - long, "ephemeral_1h_input_tokens": long},
        }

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
