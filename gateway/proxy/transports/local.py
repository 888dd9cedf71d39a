"""Asking a self-hosted server for its window: vLLM, llama.cpp or Ollama."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from gateway import jsonio
from gateway.apis import CHAT, WIRES
from gateway.apis.base import Request, Wire
from gateway.apis.fields import count_at, objects_in
from gateway.config.routes import Target, is_cloud_name, root
from gateway.errors import ContextOverflow
from gateway.models.known import OLLAMA_WINDOW, Served
from gateway.proxy.transports.base import Outbound, Reply, WholeReply
from gateway.proxy.transports.http import HttpUpstream

PROBE_TIMEOUT = 10.0

# The request that has a model loaded arrived a moment earlier, and its prompt is in the new cache. Seconds.
_ARRIVAL_SLACK = 10.0

_CANARY = "winnow-canary"
# The canary is padded by the requested output, up to this share of the window, so that room for an answer is left.
_PADDING = 1 / 16


class LocalServers:
    def __init__(self, http: HttpUpstream) -> None:
        self._http = http
        self._ollamas: dict[tuple[str, str], Served] = {}
        """By URL and model, those that a local Ollama has loaded."""
        self._cannot_render: set[str] = set()
        """The URLs of Ollamas so old that they run a prompt when asked to render it."""

    async def ask(self, target: Target, url: str) -> Served | None:
        """None if the server does not say. Raises UpstreamError if it cannot be reached."""
        quick = target.model_copy(update={"timeout": PROBE_TIMEOUT})
        model = quote(target.model, "", errors="replace")
        answers = await asyncio.gather(
            self._http.ask(quick, root(url), "/api/ps"),
            self._http.ask(quick, url, "/models"),
            self._http.ask(quick, root(url), f"/props?model={model}"),
            return_exceptions=True,
        )
        if isinstance(answers[0], BaseException) and not any(isinstance(answer, dict) for answer in answers):
            raise answers[0]
        running, listed, props = (answer if isinstance(answer, dict) else {} for answer in answers)
        window = _vllm_window(listed, target.model) or count_at(props, "default_generation_settings", "n_ctx")
        if window:
            return Served(window)
        return await self._ask_ollama(target, url, running) if "models" in running else None

    async def _ask_ollama(self, target: Target, url: str, running: dict[str, Any]) -> Served:
        before = _running_model(running, target.model)
        if not before:
            shown = await self._http.ask(target, root(url), "/api/show", {"model": target.model})
            if shown.get("remote_host") or is_cloud_name(target.model):
                return Served(_trained_window(shown), relayed=True)
        began = time.time()
        # Even a model that is running is loaded: another client may have given it a window that /v1 will not get.
        if not await self._http.ask(target, root(url), "/api/generate", {"model": target.model, "stream": False}):
            return Served(OLLAMA_WINDOW, truncates=True)
        after = _running_model(await self._http.ask(target, root(url), "/api/ps"), target.model)
        window = count_at(after, "context_length")
        served = Served(window or OLLAMA_WINDOW, truncates=True)
        earlier = self._ollamas.get((url, target.model))
        if not before or count_at(before, "context_length") != window:
            served = replace(served, loaded_at=began - _ARRIVAL_SLACK)
        elif earlier:
            served = replace(served, loaded_at=earlier.loaded_at)
        self._ollamas[url, target.model] = served
        self._cannot_render.discard(url)
        return served

    async def refusal(self, target: Target, url: str, call: Outbound) -> Reply | None:
        """The overflow error that Ollama does not give, if it would cut this prompt.

        No estimate holds for every tokenizer and script, so Ollama is asked to render the prompt without running it.
        It drops the oldest messages first: if a canary ahead of them survives, all of them do.
        """
        served = self._ollamas.get((url, target.model))
        window = served.window if served else None
        if not window or url in self._cannot_render or target.shadow:
            return None
        if len(call.body) < window / 2 or all(call.api != wire.path for wire in WIRES):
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
            self._cannot_render.add(url)
        return "_debug_info" not in answer or _CANARY in str(answer["_debug_info"])


def _vllm_window(listed: dict[str, Any], model: str) -> int | None:
    own = next((entry for entry in objects_in(listed.get("data")) if entry.get("id") == model), {})
    return count_at(own, "max_model_len")


def _running_model(running: dict[str, Any], model: str) -> dict[str, Any]:
    """Its entry in the answer of /api/ps, which is empty if it is not loaded."""
    names = (model.lower(), f"{model.lower()}:latest")
    return next((entry for entry in objects_in(running.get("models")) if str(entry.get("name")).lower() in names), {})


def _trained_window(shown: dict[str, Any]) -> int | None:
    """From the answer of /api/show. Only a cloud model is sure to run with all of it."""
    match shown:
        case {"model_info": {"general.architecture": str(architecture)}}:
            return count_at(shown, "model_info", f"{architecture}.context_length")
    return None


def _as_chat(wire: Wire, request: Request) -> tuple[Sequence[Any], object]:
    """Messages and tools. Only chat completions can be rendered, so the other APIs' text stands in for them."""
    if wire is CHAT:
        body = jsonio.loads(request.body)
        return body["messages"], body.get("tools")
    schemas = [{"role": "system", "content": schema.decode(errors="replace")} for schema in request.schemas]
    return [*schemas, *({"role": message.role, "content": message.text} for message in request.messages)], None
