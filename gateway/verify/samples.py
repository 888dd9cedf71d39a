"""The turns that are put to the model: a random few that the policy would have pruned, made fit to be sent again."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from gateway import jsonio
from gateway.apis import CHAT, MESSAGES, RESPONSES
from gateway.apis.base import THINKING, Json, Wire
from gateway.apis.parsing import runs_upstream
from gateway.config.policy import Policy
from gateway.config.routes import Target, provider_of
from gateway.conversation import Call, Message, digest
from gateway.engine import Engine, Pruned
from gateway.errors import ContextOverflow
from gateway.proxy.admission import ANONYMOUS, scope_of
from gateway.replay.engine import Destination, Turn, turns
from gateway.replay.files import Corpus
from gateway.replay.transcripts import SavedRequest, Transcript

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


@dataclass(frozen=True)
class Sample:
    request: SavedRequest
    turn: int
    """Its number among its conversation's requests, from 1."""
    pruned: Pruned
    """What the gateway is expected to forward."""
    earlier: Pruned | None
    """The turn before, whose plan a running gateway would hold."""
    lot: bytes
    """Random, but the same in every run. The lowest are drawn, so a larger sample includes a smaller one."""


@dataclass
class Population:
    """The turns that samples are drawn from."""

    requests: int = 0
    pruned: int = 0
    too_long: int = 0
    """The model cannot take them whole, or they cannot be cut to the budget: there is nothing to compare."""


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    destination: Destination
    policy: Policy
    max_output: int
    advance: Callable[[], object]

    def draw(self, corpus: Corpus, size: int) -> tuple[list[Sample], Population]:
        population = Population()
        samples = heapq.nsmallest(size, self._candidates(corpus, population), key=lambda sample: sample.lot)
        return samples, population

    def _candidates(self, corpus: Corpus, population: Population) -> Iterator[Sample]:
        """A request that is in the files twice counts once, since its two samples would not be independent."""
        capacity = self.destination.model.capacity(self.max_output)
        seen = set()
        for transcript in corpus.transcripts:
            earlier = None
            for number, (turn, pruned) in enumerate(self._planned(transcript), 1):
                lot = digest(*(message.key for message in turn.request.messages))
                if lot not in seen:
                    seen.add(lot)
                    population.requests += 1
                    if pruned is None or (capacity is not None and pruned.conversation.total > capacity):
                        population.too_long += 1
                    elif pruned.plan.changes(pruned.conversation):
                        population.pruned += 1
                        yield Sample(turn.saved, number, pruned, earlier, lot)
                earlier = pruned

    def _planned(self, transcript: Transcript) -> Iterator[tuple[Turn, Pruned | None]]:
        """Every turn in order and at its own time, since each plan depends on those before. None if it is refused."""
        destination = self.destination
        requests = list(resendable(transcript.requests, destination.target, self.max_output))
        scope = scope_of(ANONYMOUS, destination.target.name)
        for turn in turns(self.engine, Transcript(requests), lambda _: destination, gap=None):
            options = replace(destination.options(self.policy, turn.time), scope=scope)
            try:
                pruned = self.engine.plan(turn.request, options)
            except ContextOverflow:
                yield turn, None
            else:
                self.engine.settle(pruned, None)
                yield turn, pruned
            self.advance()
