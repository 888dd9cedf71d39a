"""From a policy's choices to loaded components. Their methods are called from worker threads, and may block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from gateway.config.policy import Component, EncoderChoice, EntitiesChoice, Policy, SummariserChoice
from gateway.conversation import Conversation, Message, Span, Summary, digest
from gateway.errors import ConfigError
from gateway.search.analysis import Analyser
from gateway.search.entities import PatternRecogniser, Recogniser, SpacyRecogniser, entity_list
from gateway.search.features import Encoder
from gateway.search.summaries import Abstracts, Condenser, ExtractiveSummariser, ModelSummariser, Summariser
from gateway.state.memory import Cached, Locks, Memo
from gateway.state.store import Store

# A history is stored this many passages at a time, so the request after one that ran out of time takes up its work.
_STRETCH = 128


class RemoteModels(Protocol):
    """Models reached through the gateway's own routes."""

    def encoder(self, model: str, query_prefix: str, passage_prefix: str) -> Encoder: ...

    def condenser(self, model: str) -> Condenser: ...


@dataclass(frozen=True)
class Components:
    encoder: Encoder | None
    """None stands for the static embeddings, which come with a message's analysis."""
    summariser: Summariser
    recogniser: Recogniser


class CachedEncoder:
    def __init__(self, encoder: Encoder, store: Store) -> None:
        self.name = encoder.name
        self._encoder = encoder
        self._vectors = Cached(store, "vector1")
        self._computing = Locks()

    def passages(self, texts: Sequence[str]) -> NDArray[np.float32]:
        rows = [row for at in range(0, len(texts), _STRETCH) for row in self._stretch(texts[at : at + _STRETCH])]
        return np.frombuffer(b"".join(rows), "<f4").reshape(len(texts), -1)

    def query(self, text: str) -> NDArray[np.float32]:
        return self._encoder.query(text)

    def _stretch(self, texts: Sequence[str]) -> list[bytes]:
        def compute(gaps: list[int]) -> list[bytes]:
            return [row.tobytes() for row in self._encoder.passages([texts[i] for i in gaps]).astype("<f4")]

        keys = tuple(digest(self.name.encode(), text.encode()) for text in texts)
        with self._computing[keys]:
            return self._vectors.fill(keys, compute)


# A summary is sent as user text, so a tool's output has no place in it.
_SPOKEN = "uac"

C = TypeVar("C", bound=Component)
M = TypeVar("M")

_INSTALL = "pip install 'winnow-gateway[neural]' (in a checkout: scripts/setup neural)"


class ComponentLoader:
    def __init__(self, analyser: Analyser, store: Store, remote: RemoteModels | None) -> None:
        self._store = store
        self._remote = remote
        self._light = Components(None, ExtractiveSummariser(analyser), PatternRecogniser())
        self._loaded: dict[Component, Any] = {}
        self._loading = Locks()

    def load(self, policy: Policy, scope: bytes = b"") -> Components:
        """Each model loads once, however many policies name it. Stored summaries are not shared between scopes."""
        light = self._light
        if policy.light:
            return light
        # spaCy's pipeline comes first: it is the likeliest to be missing, and the others take long to download.
        recogniser = self._once(policy, policy.entities, _recogniser)
        encoder = self._once(policy, policy.encoder, self._encoder)
        abstracts = self._once(policy, policy.summariser, self._abstracts)
        summariser = ModelSummariser(abstracts, scope) if abstracts else light.summariser
        return Components(encoder, summariser, recogniser or light.recogniser)

    def use_remote(self, remote: RemoteModels) -> None:
        """Remote models are made anew, since their routes may have changed. Local ones stay loaded."""
        self._remote = remote
        self._loaded = {choice: model for choice, model in list(self._loaded.items()) if choice.kind != "remote"}

    def _once(self, policy: Policy, choice: C, build: Callable[[C], M]) -> M | None:
        if choice.light:
            return None
        with self._loading[choice]:
            loaded = self._loaded
            if choice not in loaded:
                try:
                    loaded[choice] = build(choice)
                except Exception as error:
                    raise ConfigError(f"policy '{policy.name}': {_remedy(choice, error)}") from None
        return cast("M", loaded[choice])

    def _encoder(self, choice: EncoderChoice) -> Encoder:
        if choice.kind == "remote":
            remote = self._routes().encoder(choice.model, choice.query_prefix or "", choice.passage_prefix or "")
            return CachedEncoder(remote, self._store)
        from gateway.search.neural import BiEncoder

        return CachedEncoder(BiEncoder(choice.model, choice.query_prefix, choice.passage_prefix), self._store)

    def _abstracts(self, choice: SummariserChoice) -> Abstracts:
        if choice.kind == "remote":
            return Abstracts(self._routes().condenser(choice.model), self._store)
        from gateway.search.neural import Seq2SeqCondenser

        return Abstracts(Seq2SeqCondenser(choice.model), self._store)

    def _routes(self) -> RemoteModels:
        if self._remote is None:
            raise ConfigError("a remote model is reached through the server's routes; use `winnow serve`")
        return self._remote


def _recogniser(choice: EntitiesChoice) -> Recogniser:
    return SpacyRecogniser(choice.model)


def _remedy(choice: Component, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, ConfigError):
        return str(error)
    if isinstance(error, ImportError):
        return f"kind '{choice.kind}' needs the `neural` extra ({cause}). Install it: {_INSTALL}"
    fetch = "python -m spacy download" if choice.kind == "spacy" else "hf download"
    return f"cannot load '{choice.model}'. Check the name or folder, and fetch it with: {fetch} {choice.model}\n{cause}"


class SummaryWriter:
    """Writes what a plan's `Summary` calls for. The texts are remembered by the messages that they come from."""

    def __init__(self) -> None:
        self._written: Memo[tuple[object, ...], Summary] = Memo(2**21, lambda each: len(each.entities + each.text))

    def write(self, components: Components, conversation: Conversation, summary: Summary) -> Summary:
        sources = [digest(*conversation.keys[start:stop]) for start, stop in (summary.listed, summary.summarised)]
        key = (summary, *sources, components.recogniser, components.summariser)
        written = self._written.get(key)
        if written is None:
            listed = _among(conversation, summary.listed, "uact")
            found = components.recogniser.entities(listed) if listed else ()
            spoken = _among(conversation, summary.summarised, _SPOKEN)
            is_wanted = spoken and summary.summary_tokens
            text = components.summariser.summarise(spoken, summary.summary_tokens) if is_wanted else ""
            written = replace(summary, entities=entity_list(listed, found, summary.entity_tokens), text=text)
            self._written.put(key, written)
        return written

    def prepare(self, components: Components, conversation: Conversation, summary: Summary) -> None:
        components.summariser.prepare(_among(conversation, summary.summarised, _SPOKEN), summary.summary_tokens)


def _among(conversation: Conversation, span: Span, letters: str) -> list[Message]:
    return [message for message in conversation.messages[span[0] : span[1]] if message.letter in letters]
