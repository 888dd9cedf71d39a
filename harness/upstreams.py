"""A chat completions upstream on loopback, which records what it is sent and answers as a test tells it to."""

import json
from collections import deque
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from aiohttp import web

from gateway.conversation import clean
from gateway.search.tokens import count
from harness.servers import serving

ANSWER = "Here is the answer."


@dataclass
class Received:
    method: str
    path: str
    """With its query."""
    headers: Mapping[str, str]
    body: bytes

    @cached_property
    def json(self):
        return json.loads(self.body)

    @property
    def messages(self):
        return self.json["messages"]

    @cached_property
    def text(self):
        """All that the messages say."""
        return "\n".join(map(text_of, self.messages))

    @cached_property
    def tokens(self):
        """The prompt's text, by OpenAI's rule of thumb. Tools and attachments are left out."""
        return 3 + sum(3 + count(clean(text_of(message))) for message in self.messages)


def text_of(message):
    content = message.get("content") or ""
    parts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    calls = [call["function"] for call in message.get("tool_calls") or [] if "function" in call]
    return "\n".join([*parts, *(f"{call['name']} {call['arguments']}" for call in calls)])


def event(value):
    return b"data: %b\n\n" % (value if isinstance(value, bytes) else json.dumps(value).encode())


def chunk(delta=None, finish_reason=None, **fields):
    """A server-sent event. Without `delta` it has no choices, as the usage chunk has none."""
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "upstream"}
    return event({**head, "choices": choices, **fields})


def streaming(*steps, headers=None):
    """A handler that sends each step that is bytes, and awaits `step(request)` for any other."""

    async def handle(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream", **(headers or {})})
        await response.prepare(request)
        for step in steps:
            await (response.write(step) if isinstance(step, bytes) else step(request))
        return response

    return handle


def answering(text=ANSWER, usage=None, headers=None):
    """A handler that says `text`, streamed if the request asks for that. `usage` adds to the counted one."""

    async def handle(request):
        asked = request["received"]
        counted = {"prompt_tokens": asked.tokens, "completion_tokens": count(text)}
        counted = {**counted, "total_tokens": sum(counted.values()), **(usage or {})}
        if not asked.json.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "upstream"}
            return web.json_response({**head, "choices": [choice], "usage": counted}, headers=headers)
        first, *rest = text.split(" ")
        events = [chunk({"role": "assistant", "content": first}), *(chunk({"content": f" {word}"}) for word in rest)]
        events.append(chunk({}, "stop"))
        if (asked.json.get("stream_options") or {}).get("include_usage"):
            events.append(chunk(usage=counted))
        return await streaming(*events, event(b"[DONE]"), headers=headers)(request)

    return handle


def failing(status, message="It went wrong.", code=None, headers=None):
    """A handler that gives OpenAI's error shape."""

    async def handle(request):
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        return web.json_response({"error": error}, status=status, headers=headers)

    return handle


class Upstream:
    """Any method and path is recorded, then answered by the next scripted handler, or else by `default`.

    A handler is an aiohttp one, and finds the recorded request at `request["received"]`. The gateway's own
    questions about a model's window are neither recorded nor answered.
    """

    def __init__(self, default):
        self.url = ""
        """A route's `base_url`."""
        self.default = default
        self.requests = []
        self._script = deque()

    @property
    def last(self):
        return self.requests[-1]

    def script(self, *handlers):
        """One for each of the next requests."""
        self._script.extend(handlers)

    def reset(self):
        self.requests.clear()
        self._script.clear()

    async def handle(self, request):
        if request.headers.get("user-agent") == "winnow-probe":
            raise web.HTTPNotFound
        request["received"] = Received(request.method, request.raw_path, request.headers, await request.read())
        self.requests.append(request["received"])
        return await (self._script.popleft() if self._script else self.default)(request)


@contextmanager
def chat_upstream(default=None):
    upstream, app = Upstream(default or answering()), web.Application(client_max_size=2**30)
    app.router.add_route("*", "/{path:.*}", upstream.handle)
    with serving(app) as url:
        upstream.url = f"{url}/v1"
        yield upstream
