"""A callback that prunes inside the LiteLLM proxy and SDK. See docs/library.md."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

import litellm
from litellm.integrations.custom_logger import CustomLogger
from litellm.types.utils import all_litellm_params

from gateway.errors import described
from gateway.state.memory import Recent
from winnow import Pruner, Result

__all__ = ["WinnowCallback", "callback"]

logger = logging.getLogger("winnow")

_APIS: dict[object, Literal["chat", "responses", "messages"]] = {
    "acompletion": "chat",
    "aresponses": "responses",
    "responses": "responses",
    "anthropic_messages": "messages",
}
# These are not sent to the model, and some hold a second copy of the whole request.
_LITELLMS_OWN = frozenset(all_litellm_params)
# Bytes of requests whose usage is awaited. A stream that is abandoned never reports any.
_AWAITED_BYTES = 2**26


class WinnowCallback(CustomLogger):  # type: ignore[misc]
    def __init__(self, pruner: Pruner | None = None) -> None:
        super().__init__()
        self.pruner = pruner or Pruner()
        self._awaited: Recent[str, Result[Any]] = Recent(_AWAITED_BYTES, lambda result: len(result.pruned.request.body))

    async def async_pre_call_deployment_hook(self, kwargs: dict[str, Any], call_type: Any) -> dict[str, Any] | None:
        """LiteLLM calls this once its router has chosen a model, and again for each retry and fallback."""
        api = _APIS.get(getattr(call_type, "value", None))
        if api is None or self._is_pruned(kwargs, api):
            return None
        body = _body(kwargs)
        try:
            result = await self.pruner.aprune(body, api=api, user=_user(kwargs), headers=kwargs.get("extra_headers"))
        except Exception as error:
            logger.warning("A request goes to the model unpruned: %s", described(error))
            return None
        self._awaited.put(kwargs.get("litellm_call_id", ""), result)
        return _with_result(kwargs, result)

    async def async_log_success_event(
        self, kwargs: dict[str, Any], response_obj: object, start_time: object, end_time: object
    ) -> None:
        result = self._awaited.pop(kwargs.get("litellm_call_id", ""))
        if result and not kwargs.get("cache_hit"):
            self.pruner.report(result, response_obj)

    def completion(self, **kwargs: Any) -> Any:
        """In place of `litellm.completion`, which offers a callback no way to change the request."""
        result = self.pruner.prune(_body(kwargs), api="chat", headers=kwargs.get("extra_headers"))
        response = litellm.completion(**_with_result(kwargs, result))
        if not kwargs.get("stream"):
            self.pruner.report(result, response)
        return response

    def _is_pruned(self, kwargs: Mapping[str, Any], api: str) -> bool:
        """To translate between APIs, and for the SDK's `fallbacks`, LiteLLM calls itself with what we gave it."""
        earlier = self._awaited.get(kwargs.get("litellm_call_id", ""))
        if earlier is None:
            return False
        if earlier.wire.name != api:
            return True
        return earlier.tokens_saved > 0 and earlier.messages == kwargs.get("messages", kwargs.get("input"))


def _body(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _LITELLMS_OWN and value is not None}


def _with_result(kwargs: Mapping[str, Any], result: Result[Any]) -> dict[str, Any]:
    headers = {"extra_headers": dict(result.headers)} if result.headers else {}
    return {**kwargs, **result.body, **headers}


def _user(kwargs: Mapping[str, Any]) -> str:
    """The proxy's virtual key, as a hash."""
    metadata = kwargs.get("litellm_metadata") or kwargs.get("metadata") or {}
    return str(metadata.get("user_api_key_hash", ""))


callback = WinnowCallback()
"""With the default settings, for `callbacks: winnow.litellm.callback` in the proxy's configuration."""
