"""Tool and response schemas, in one spelling for every API, so that they take the same room in each."""

from collections.abc import Sequence

from gateway import jsonio
from gateway.apis.base import Json, Mark
from gateway.apis.caching import FIELDS, marks_of
from gateway.apis.fields import decoded, expect, optional
from gateway.state.memory import Memo

_known: Memo[bytes, tuple[bytes, list[Mark]]] = Memo(2**22, lambda tools: 2 * len(tools[0]))


def read_schemas(fields: jsonio.Fields, *others: str) -> tuple[list[bytes], Sequence[Mark]]:
    """The tools and the fields named in `others`, and the cache marks on the tools."""
    schemas = [bytes(fields[name]) for name in others if name in fields]
    if "tools" not in fields:
        return schemas, ()
    source = bytes(fields["tools"])
    [(tools, marks)] = _known.fill([source], lambda _: [_read(source)])
    return [tools, *schemas], marks


def _read(source: bytes) -> tuple[bytes, list[Mark]]:
    listed = optional(decoded(jsonio.loads, source, "tools"), list, "tools") or []
    tools = [_flat(expect(tool, dict, f"tools[{place}]")) for place, tool in enumerate(listed)]
    # A deferred tool is not in the prompt until a search finds it.
    shown = [_as_in_chat(tool) for tool in tools if not tool.get("defer_loading")]
    return jsonio.dumps(shown), [mark for tool in tools for mark in marks_of(tool)]


def _flat(tool: Json) -> Json:
    return {**tool["function"], **tool} if isinstance(tool.get("function"), dict) else tool


def _as_in_chat(tool: Json) -> Json:
    if (parameters := tool.get("parameters", tool.get("input_schema"))) is None:
        return {name: value for name, value in tool.items() if name not in (*FIELDS, "function")}
    function = {"name": tool.get("name"), "description": tool.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": function}
