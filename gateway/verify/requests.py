"""A saved request made fit to be sent again: to the chosen model, with a limit on its answer, and running no tool."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from gateway import jsonio
from gateway.apis import CHAT, MESSAGES, RESPONSES
from gateway.apis.base import Json, Wire
from gateway.apis.parsing import runs_upstream
from gateway.apis.thinking import BLOCKS as THINKING
from gateway.config.routes import Target
from gateway.conversation import Call, Message
from gateway.models.hosts import provider_of
from gateway.replay.transcripts import SavedRequest

# The fields that say what is asked. Any other could stream, store, multiply the answers or start a provider's tool.
_PROMPT_FIELDS = ("system", "instructions", "functions", "response_format", "text", "cache_control")
# These hold only for the model that they were sent to.
_SETTINGS = ("temperature", "top_p", "reasoning", "reasoning_effort", "output_config")
_OPENAI = ("openai", "azure")


def output_field(wire: Wire, target: Target) -> str:
    """OpenAI's reasoning models refuse `max_tokens`, and some other servers know nothing else."""
    if wire is RESPONSES:
        return "max_output_tokens"
    is_openai = provider_of(target) in _OPENAI or target.model.startswith(("gpt-", "o1", "o3", "o4"))
    return "max_completion_tokens" if wire is CHAT and is_openai else "max_tokens"


def resendable(requests: Sequence[SavedRequest], target: Target, max_output: int) -> Iterator[SavedRequest]:
    """The requests of one conversation. Those whose history the provider held are left out."""
    cleaned = cache(_cleaned)
    in_chat = cache(_in_chat)
    implied_tools = cache(partial(_implied_tools, requests[-1]))
    for saved in requests:
        request = saved.parse()
        if request.history_upstream:
            continue
        tools = _client_tools(jsonio.loads(saved.fields.get("tools", b"null")) or [])
        if _keeps_api(saved, target):
            wire = saved.wire
            kept = _PROMPT_FIELDS + _SETTINGS if saved.model == target.name else _PROMPT_FIELDS
            fields = {name: value for name, value in saved.fields.items() if name in kept}
            messages = list(map(cleaned, saved.messages))
            # Codex defines its tools in its first item.
            has_tools = bool(tools) or b'"additional_tools"' in saved.messages[0]
        else:
            wire = CHAT
            fields = {}
            messages = list(map(in_chat, request.messages))
            tools = [_chat_tool(tool) for tool in tools if "name" in tool]
            has_tools = bool(tools)
        if not has_tools:
            tools = implied_tools(wire.name)
        if tools:
            fields["tools"] = jsonio.dumps(tools)
        if wire is RESPONSES:
            fields["store"] = b"false"
        fields[output_field(wire, target)] = jsonio.dumps(max_output)
        yield replace(saved, api=wire.name, model=target.name, fields=fields, messages=list(filter(None, messages)))


def _keeps_api(saved: SavedRequest, target: Target) -> bool:
    """Every route takes chat completions. Another API is kept where it is known to work."""
    if saved.wire is CHAT or saved.model == target.name:
        return True
    if saved.wire is MESSAGES:
        return provider_of(target) == "anthropic"
    return provider_of(target) in _OPENAI


def _client_tools(tools: Iterable[Json]) -> list[Json]:
    """A provider runs its own tools, such as web search or an MCP server's, as soon as the model calls them."""
    return [tool for tool in tools if not runs_upstream(tool)]


def _cleaned(source: bytes) -> bytes:
    """Without reasoning, which is sealed for the account and the model that it came from. Empty if nothing is left."""
    message = jsonio.loads(source)
    if message.get("type") == "reasoning":
        return b""
    # With its id, an item would be refused for lack of the reasoning that came before it.
    if message.get("type") in ("message", "function_call", "custom_tool_call"):
        message.pop("id", None)
    message.pop("thinking_blocks", None)
    if isinstance(message.get("tools"), list):
        message["tools"] = _client_tools(message["tools"])
    content = message.get("content")
    if content and isinstance(content, list):
        message["content"] = [part for part in content if part["type"] not in THINKING]
        if not (message["content"] or message.get("tool_calls")):
            return b""
    return jsonio.dumps(message)


def _in_chat(message: Message) -> bytes:
    """Its text and calls. Empty if it has neither."""
    text = message.content or (message.unseen if message.role == "system" else "")
    if message.role == "tool":
        return jsonio.dumps({"role": "tool", "tool_call_id": message.call_id, "content": text})
    if message.calls:
        calls = list(map(_chat_call, message.calls))
        return jsonio.dumps({"role": "assistant", "content": text or None, "tool_calls": calls})
    return jsonio.dumps({"role": message.role, "content": text}) if text else b""


def _chat_call(call: Call) -> Json:
    given = _arguments(call)
    arguments = jsonio.dumps({"input": call.arguments} if given is None else given).decode()
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _arguments(call: Call) -> Json | None:
    """None for a tool that takes free text."""
    try:
        arguments = jsonio.loads(call.arguments.encode())
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _chat_tool(tool: Json) -> Json:
    free_text = {"type": "object", "properties": {"input": {"type": "string"}}}
    parameters = tool.get("parameters") or tool.get("input_schema") or free_text
    function = {"name": tool["name"], "description": tool.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _implied_tools(saved: SavedRequest, api: str) -> list[Json]:
    """A log may leave out the definitions. These have the names and arguments that the conversation's calls use."""
    examples: dict[str, Json | None] = {}
    for message in [*saved.parse().messages, *saved.parse_reply()]:
        for call in message.calls:
            arguments = _arguments(call)
            examples[call.name] = None if arguments is None else {**(examples.get(call.name) or {}), **arguments}
    return [_tool(api, name, example) for name, example in examples.items()]


def _tool(api: str, name: str, example: Json | None) -> Json:
    if example is None and api == RESPONSES.name:
        return {"type": "custom", "name": name}
    schema = _schema({"input": ""} if example is None else example)
    if api == MESSAGES.name:
        return {"name": name, "input_schema": schema}
    function = {"name": name, "parameters": schema}
    if api == RESPONSES.name:
        return {"type": "function", "strict": False, **function}
    return {"type": "function", "function": function}


def _schema(example: object) -> Json:
    match example:
        case dict():
            return {"type": "object", "properties": {name: _schema(value) for name, value in example.items()}}
        case list():
            return {"type": "array", "items": _schema(example[0] if example else "")}
        case bool():
            return {"type": "boolean"}
        case int() | float():
            return {"type": "number"}
    return {"type": "string"}
