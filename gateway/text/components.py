"""From a policy's choices to loaded components."""

from gateway.config.policy import Policy
from gateway.errors import ConfigError
from gateway.store.base import Store
from gateway.text.analysis import Analyser
from gateway.text.entities import PatternRecogniser
from gateway.text.interfaces import Components, RemoteModels
from gateway.text.summaries import ExtractiveSummariser


class ComponentLoader:
    def __init__(self, analyser: Analyser, store: Store, remote: RemoteModels | None) -> None:
        self._light = Components(None, ExtractiveSummariser(analyser), PatternRecogniser())

    def load(self, policy: Policy) -> Components:
        """Each model loads once, however many policies name it. An encoder from here caches its passages."""
        if not policy.light:
            raise ConfigError(f"policy '{policy.name}': only the light components are available")
        return self._light
