"""A middleware that prunes what a LangChain agent sends to its model. See docs/library.md."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from gateway import jsonio
from gateway.apis.base import Json
from gateway.apis.rendering import parts
from gateway.errors import described
from gateway.sdk import as_sent
from winnow import Pruner, Result

__all__ = ["WinnowMiddleware"]

logger = logging.getLogger("winnow")

_ROLES = ((ToolMessage, "tool"), (AIMessage, "assistant"), (HumanMessage, "user"), (SystemMessage, "system"))
# Content blocks that repeat a message's `tool_calls`.
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")


class WinnowMiddleware(AgentMiddleware):
    """The agent's state keeps every message. Only the model's call is pruned."""

    def __init__(self, pruner: Pruner | None = None, *, model: str | None = None) -> None:
        """`model` names the model for its window and prices, if the chat model's own name does not."""
        super().__init__()
        self.pruner = pruner or Pruner()
        self._model = model

    def wrap_model_call(self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]) -> ModelResponse:
        pruned, result = self._prune(request)
        response = handler(pruned)
        self._report(result, response)
        return response

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        pruned, result = await asyncio.to_thread(self._prune, request)
        response = await handler(pruned)
        self._report(result, response)
        return response

    def _prune(self, request: ModelRequest) -> tuple[ModelRequest, Result[Json] | None]:
        system = [request.system_message] if request.system_message else []
        messages = [*system, *request.messages]
        try:
            body = self._body(request, messages)
            result = self.pruner.prune(body, api="chat")
            kept: list[Any] = [_restored(sent, messages, body["messages"]) for sent in result.messages]
        except Exception as error:
            logger.warning("A request goes to the model unpruned: %s", described(error))
            return request, None
        system_message = kept.pop(0) if system else None
        pruned = request.override(system_message=system_message, messages=kept)
        return _overlooking_thinking(pruned, result), result

    def _body(self, request: ModelRequest, messages: Sequence[BaseMessage]) -> Json:
        chat_model = request.model
        return {
            "model": self._model or getattr(chat_model, "model_name", None) or getattr(chat_model, "model", ""),
            "max_tokens": getattr(chat_model, "max_tokens", None),
            "thinking": getattr(chat_model, "thinking", None),
            **request.model_settings,
            "messages": [_as_chat(message, index) for index, message in enumerate(messages)],
            "tools": [tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools],
        }

    def _report(self, result: Result[Json] | None, response: ModelResponse) -> None:
        usage = getattr(response.result[0], "usage_metadata", None)
        if result and usage:
            details = usage.get("input_token_details", {})
            cache = {"cached_tokens": details.get("cache_read"), "cache_write_tokens": details.get("cache_creation")}
            self.pruner.report(result, {"prompt_tokens": usage["input_tokens"], "prompt_tokens_details": cache})


def _as_chat(message: BaseMessage, index: int) -> Json:
    """LangChain's own converter may split a message, and its result cannot be turned back without loss."""
    role = next((role for kind, role in _ROLES if isinstance(message, kind)), getattr(message, "role", "user"))
    content = message.content
    if isinstance(content, list):
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    chat: Json = {"index": index, "role": role, "content": content}
    if isinstance(message, ToolMessage):
        chat["tool_call_id"] = message.tool_call_id
    if isinstance(message, AIMessage) and message.tool_calls:
        calls = message.tool_calls
        chat["tool_calls"] = [{"id": c["id"], "function": {"name": c["name"], "arguments": c["args"]}} for c in calls]
        if isinstance(content, list):
            chat["content"] = [part for part in content if not _is_call(part)]
    return chat


def _is_call(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _CALL_BLOCKS


def _restored(sent: Json, messages: Sequence[BaseMessage], chats: Sequence[Json]) -> BaseMessage:
    """The agent's own message, or a copy of it with the content that pruning gave it."""
    message = messages[sent["index"]]
    content = sent["content"]
    mark = sent.get("cache_control")
    if content and mark:
        *others, last = parts(content)
        content = [*others, {**last, "cache_control": mark}]
    if content == chats[sent["index"]]["content"]:
        return message
    if isinstance(message.content, list):
        # A part that passed through JSON may have changed its types, as bytes do.
        own = {jsonio.dumps(part, as_sent): part for part in message.content}
        content = [own.get(jsonio.dumps(part), part) for part in parts(content)]
        content += filter(_is_call, message.content)
    return message.model_copy(update={"content": content})


def _overlooking_thinking(request: ModelRequest, result: Result[Json]) -> ModelRequest:
    """After a cut, Claude must be told to overlook the thinking that it signed before."""
    beta = result.headers.get("anthropic-beta")
    if not beta:
        return request
    betas = request.model_settings.get("betas") or getattr(request.model, "betas", None) or []
    # ChatAnthropic prefers its own `thinking` to that of a call.
    model = request.model.model_copy(update={"thinking": result.body["thinking"]})
    return request.override(model=model, model_settings={**request.model_settings, "betas": [*betas, beta]})
