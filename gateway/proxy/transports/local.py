"""Asking a self-hosted server for its window: vLLM, llama.cpp or Ollama."""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from gateway import jsonio
from gateway.apis import CHAT, WIRES
from gateway.apis.base import Request, Wire
from gateway.apis.fields import counted
from gateway.config.routes import Target
from gateway.errors import ContextOverflow
from gateway.models.hosts import root
from gateway.models.known import OLLAMA_WINDOW, Served
from gateway.proxy.transports.base import Outbound, Reply, WholeReply
from gateway.proxy.transports.http import HttpUpstream

PROBE_TIMEOUT = 10.0

_CANARY = "winnow-canary"
# The canary is padded by the requested output, up to this share of the window, so that room for an answer is left.
_PADDING = 1 / 16


def entries(answer: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """The objects in one of an answer's lists."""
    listed = answer.get(name)
    return [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []


class LocalServers:
    def __init__(self, http: HttpUpstream) -> None:
        self._http = http
        self._ollamas: dict[tuple[str, str], int] = {}

    async def ask(self, target: Target, url: str) -> Served | None:
        """None if the server does not say. Raises UpstreamError if it cannot be reached."""
        quick, model = target.model_copy(update={"timeout": PROBE_TIMEOUT}), quote(target.model, "", errors="replace")
        answers = await asyncio.gather(
            self._http.ask(quick, root(url), "/api/ps"),
            self._http.ask(quick, url, "/models"),
            self._http.ask(quick, root(url), f"/props?model={model}"),
            return_exceptions=True,
        )
        if isinstance(answers[0], BaseException) and not any(isinstance(answer, dict) for answer in answers):
            raise answers[0]
        running, listed, props = (answer if isinstance(answer, dict) else {} for answer in answers)
        vllm = [counted(entry, "max_model_len") for entry in entries(listed, "data") if entry.get("id") == target.model]
        if window := next(filter(None, vllm), None) or counted(props, "default_generation_settings", "n_ctx"):
            return Served(window)
        return Served(await self._load(target, url), truncates=True) if "models" in running else None

    async def _load(self, target: Target, url: str) -> int:
        """Even a model that is running is loaded: another client may have given it a window that /v1 will not get."""
        if not await self._http.ask(target, root(url), "/api/generate", {"model": target.model, "stream": False}):
            return OLLAMA_WINDOW
        names = (target.model.lower(), f"{target.model.lower()}:latest")
        running = entries(await self._http.ask(target, root(url), "/api/ps"), "models")
        windows = [counted(entry, "context_length") for entry in running if str(entry.get("name")).lower() in names]
        window = self._ollamas[url, target.model] = next(filter(None, windows), OLLAMA_WINDOW)
        return window

    async def refusal(self, target: Target, url: str, call: Outbound) -> Reply | None:
        """The overflow error that Ollama does not give, if it would cut this prompt.

        No estimate holds for every tokenizer and script, so Ollama is asked to render the prompt without running it.
        It drops the oldest messages first: if a canary ahead of them survives, all of them do.
        """
        window = self._ollamas.get((url, target.model))
        if not window or target.shadow or len(call.body) < window / 2 or all(call.api != w.path for w in WIRES):
            return None
        request = call.wire.parse(call.body)
        padding = min(request.output or window, int(window * _PADDING))
        if await self._fits(target, url, padding, *_as_chat(call.wire, request)):
            return None
        if not await self._fits(target, url, 0, [{"role": "user", "content": "."}]):
            return None  # This template does not show the canary at all.
        error = ContextOverflow(f"This prompt exceeds the context window of {target.name!r}: Ollama would cut it.")
        return WholeReply(call.wire.error(error), error.status)

    async def _fits(
        self, target: Target, url: str, padding: int, messages: Sequence[Any], tools: object = None
    ) -> bool:
        head = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
        canary = [{"role": "user", "content": _CANARY + " a" * padding}, {"role": "assistant", "content": "."}]
        body = {"model": target.model, "messages": [*messages[:head], *canary, *messages[head:]], "tools": tools}
        answer = await self._http.ask(target, url, CHAT.path, {**body, "max_tokens": 1, "_debug_render_only": True})
        if answer and "_debug_info" not in answer:
            self._ollamas.pop((url, target.model), None)  # An older Ollama, which ran the prompt.
        return "_debug_info" not in answer or _CANARY in str(answer["_debug_info"])


def _as_chat(wire: Wire, request: Request) -> tuple[Sequence[Any], object]:
    """Messages and tools. Only chat completions can be rendered, so the other APIs' text stands in for them."""
    if wire is CHAT:
        body = jsonio.loads(request.body)
        return body["messages"], body.get("tools")
    schemas = [{"role": "system", "content": schema.decode(errors="replace")} for schema in request.schemas]
    return [*schemas, *({"role": message.role, "content": message.text} for message in request.messages)], None
