"""What reading a request involves in every API, once its messages are read: its settings, tools and response formats.

Tools get one spelling, so that they take the same room in each API.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gateway import jsonio
from gateway.apis.asks import can_ask
from gateway.apis.base import MARK_FIELDS, Json, Mark, Request, WireMessage
from gateway.apis.caching import client_marks, marks_of
from gateway.apis.fields import decoded, expect, optional, setting
from gateway.conversation import digest
from gateway.state.memory import Memo

# How the types of the tools that a client runs begin. The provider is taken to run any other, as new ones keep coming.
_CLIENT_TOOLS = (
    "function",
    "custom",
    "namespace",
    "apply_patch",
    "bash",
    "computer",
    "local_shell",
    "memory",
    "text_editor",
    "wait",
)
_SERVER_TOOL_FIELDS = ("web_search_options", "mcp_servers")
_EMPTY = (b"null", b"[]")


@dataclass(frozen=True, slots=True)
class Schemas:
    shown: Sequence[bytes] = ()
    """The JSON that takes room in the prompt from its start."""
    deferred: Mapping[str, str] = field(default_factory=dict)
    """By name, the JSON of each tool that takes room only once a message has loaded it."""
    marks: Sequence[Mark] = ()
    server_tools: bool = False


def read_request(
    body: bytes,
    fields: jsonio.Fields,
    model: str,
    messages: Sequence[WireMessage],
    output: int | None,
    formats: Sequence[str],
    **more: Any,
) -> Request:
    """`formats` names the fields beside `tools` that take room in the prompt. `more` has further fields of Request."""
    schemas = _read_schemas(fields, formats)
    messages = _with_loaded_tools(_with_cited_sources(messages), schemas.deferred)
    return Request(
        body=body,
        fields=fields,
        model=model,
        messages=messages,
        schemas=schemas.shown,
        server_tools=schemas.server_tools,
        service_tier=setting(fields, "service_tier", str) or "",
        stream=bool(setting(fields, "stream", bool)),
        output=output,
        marks=client_marks(fields, messages, schemas.marks),
        can_ask=can_ask(fields, messages, output, schemas.server_tools),
        **more,
    )


def _with_cited_sources(messages: Sequence[WireMessage]) -> Sequence[WireMessage]:
    """Once one document has been or may be cited by its position, every document must stay to be counted."""
    if not any(message.cites for message in messages):
        return messages
    return [replace(each, lasting=True) if each.citable and not each.lasting else each for each in messages]


def _with_loaded_tools(messages: Sequence[WireMessage], deferred: Mapping[str, str]) -> Sequence[WireMessage]:
    """Each deferred tool is counted in the first message that loads it, which is where it takes room."""
    if not deferred:
        return messages
    waiting = dict(deferred)
    return [_loading(message, waiting) if message.loads else message for message in messages]


def _loading(message: WireMessage, waiting: dict[str, str]) -> WireMessage:
    tools = "".join(waiting.pop(name, "") for name in message.loads)
    return replace(message, unseen=message.unseen + tools, key=digest(message.key, tools.encode()))


def spelled_tools(tools: list[object], loaded: bool) -> str:
    """Of tools that a message defines. `loaded` says that the message brings in even those marked as deferred."""
    return jsonio.dumps(tools if loaded else _undeferred(tools)).decode()


def _weight(tools: Schemas) -> int:
    return 2 * (sum(map(len, tools.shown)) + sum(map(len, tools.deferred.values())))


_known: Memo[bytes, Schemas] = Memo(2**22, _weight)


def _read_schemas(fields: jsonio.Fields, others: Sequence[str]) -> Schemas:
    """The request's tools, and the fields named in `others`."""
    tools = Schemas()
    if "tools" in fields:
        source = bytes(fields["tools"])
        [tools] = _known.fill([source], lambda _: [_read_tools(source)])
    formats = [bytes(fields[name]) for name in others if name in fields]
    switched_on = any(bytes(fields[name]) not in _EMPTY for name in _SERVER_TOOL_FIELDS if name in fields)
    return replace(tools, shown=[*tools.shown, *formats], server_tools=tools.server_tools or switched_on)


def _read_tools(source: bytes) -> Schemas:
    listed = optional(decoded(jsonio.loads, source, "tools"), list, "tools") or []
    tools = [_flat(expect(tool, dict, f"tools[{place}]")) for place, tool in enumerate(listed)]
    shown = [_as_in_chat(tool) for tool in tools if not _is_deferred(tool)]
    deferred = {str(tool.get("name")): jsonio.dumps(_as_in_chat(tool)).decode() for tool in tools if _is_deferred(tool)}
    marks = [mark for tool in tools for mark in marks_of(tool)]
    return Schemas([jsonio.dumps(shown)], deferred, marks, any(map(runs_upstream, tools)))


def _flat(tool: Json) -> Json:
    function = tool.get("function")
    return {**function, **tool} if isinstance(function, dict) else tool


def _is_deferred(tool: object) -> bool:
    return isinstance(tool, dict) and bool(tool.get("defer_loading"))


def runs_upstream(tool: Json) -> bool:
    if "type" not in tool:
        return "name" not in tool  # Anthropic's own tools may leave out their type. Gemini's search has neither.
    return tool.get("execution") != "client" and not str(tool["type"] or "custom").startswith(_CLIENT_TOOLS)


def _as_in_chat(tool: Json) -> Json:
    parameters = tool.get("parameters", tool.get("input_schema"))
    if parameters is not None:
        function = {"name": tool.get("name"), "description": tool.get("description") or "", "parameters": parameters}
        return {"type": "function", "function": function}
    shown = {name: value for name, value in tool.items() if name not in (*MARK_FIELDS, "function")}
    return _without_deferred_members(shown)


def _undeferred(tools: list[object]) -> list[object]:
    shown = [tool for tool in tools if not _is_deferred(tool)]
    return [_without_deferred_members(tool) if isinstance(tool, dict) else tool for tool in shown]


def _without_deferred_members(tool: Json) -> Json:
    members = tool.get("tools")  # A namespace has them.
    if not isinstance(members, list):
        return tool
    return {**tool, "tools": [member for member in members if not _is_deferred(member)]}
