"""Models on torch: a sentence-transformers bi-encoder and a transformers summariser. They need the `neural` extra."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from gateway.conversation import digest

# torch would take every core; one is left to the event loop.
torch.set_num_threads(max(1, torch.get_num_threads() - 1))
# It warns of "indexing errors" when a long text is measured, although only the text's parts reach the model.
logging.getLogger("transformers.tokenization_utils_base").setLevel(logging.ERROR)

# A model's thread serves its callers in turn, so a question waits for one batch of another's history, not all of it.
_BATCH = 8
# Attention's memory grows with the square of a text's length, and relevance blurs with it.
_LONGEST_PASSAGE = 1024
_LONGEST_INPUT = 4096
# E5 models were trained with these prefixes, and their files do not say so.
_E5 = re.compile(r"\be5-(?:small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}
# Winnow's tokens for each of a summariser's, on English prose, with some to spare.
_TOKEN_RATIO = 0.8
_SPACE = re.compile(r"\s")


class BiEncoder:
    """A text longer than the model's window is read in parts, and gets the mean of their vectors."""

    def __init__(self, model: str, query_prefix: str | None, passage_prefix: str | None) -> None:
        self._model = _load(SentenceTransformer, model, "modules.json")
        self._thread = ThreadPoolExecutor(1, "encoder")
        own = {name: prompt for name, prompt in self._model.prompts.items() if prompt}
        own = own or (_E5_PROMPTS if _E5.search(model) else {})
        self._query = own.get("query", "") if query_prefix is None else query_prefix
        self._passage = own.get("document", own.get("passage", "")) if passage_prefix is None else passage_prefix
        self._window = min(self._model.max_seq_length or _LONGEST_PASSAGE, _LONGEST_PASSAGE)
        self.name = f"{model} {_fingerprint(self._model)} {self._passage}"

    def passages(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return self._embed(texts, self._model.encode_document, self._passage)

    def query(self, text: str) -> NDArray[np.float32]:
        return self._embed([text], self._model.encode_query, self._query).ravel()

    def _embed(self, texts: Sequence[str], encode: Callable[..., Any], prefix: str) -> NDArray[np.float32]:
        def split() -> list[tuple[int, str]]:
            room = self._window - _size(self._model, prefix)
            return [(owner, part) for owner, text in enumerate(texts) for part in _windows(self._model, text, room)]

        # Texts of like length share a batch, since a batch is padded to its longest.
        owners, parts = zip(*sorted(self._thread.submit(split).result(), key=lambda pair: len(pair[1])), strict=True)
        batches = [list(parts[at : at + _BATCH]) for at in range(0, len(parts), _BATCH)]
        options = {"prompt": prefix, "normalize_embeddings": True, "show_progress_bar": False}
        vectors = np.concatenate([self._thread.submit(encode, batch, **options).result() for batch in batches])
        sums = np.zeros((len(texts), vectors.shape[1]), np.float32)
        np.add.at(sums, list(owners), vectors)
        sums /= np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-9)
        return sums


class Seq2SeqCondenser:
    def __init__(self, model: str) -> None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self._model = _load(AutoModelForSeq2SeqLM.from_pretrained, model, "config.json").to(device)
        self.tokenizer = _load(AutoTokenizer.from_pretrained, model, "tokenizer.json")
        self._thread = ThreadPoolExecutor(1, "summariser")
        config = self._model.config
        self._task = (getattr(config, "task_specific_params", None) or {}).get("summarization", {})
        # T5 has no table of positions, and states the length that it was trained on as `n_positions`.
        limits = [getattr(config, name, None) for name in ("max_position_embeddings", "n_positions")]
        self._window = min(self.tokenizer.model_max_length, _LONGEST_INPUT, *filter(None, limits))
        self.name = f"{model} {_fingerprint(self._model)}"
        self.capacity = int(self._window * _TOKEN_RATIO)

    def condense(self, text: str, tokens: int) -> str:
        return self._thread.submit(self._condense, text, tokens).result()

    def _condense(self, text: str, tokens: int) -> str:
        """Code and other languages can take more of the model's tokens than `capacity` allows for."""
        prefix = self._task.get("prefix", "")
        parts = _windows(self, text, self._window - _size(self, prefix))
        return " ".join(self._generate(prefix + part, max(1, tokens // len(parts))) for part in parts)

    def _generate(self, text: str, tokens: int) -> str:
        inputs = self.tokenizer(text, return_tensors="pt").to(self._model.device)
        search = {name: self._task[name] for name in ("num_beams", "no_repeat_ngram_size") if name in self._task}
        # A checkpoint's own least length suits news articles: given a few turns, it would make the model invent.
        ids = self._model.generate(**inputs, **search, min_length=0, max_length=min(tokens + 1, self._window))
        return str(self.tokenizer.decode(ids[0], skip_special_tokens=True))


def _load(loader: Callable[..., Any], model: str, telltale: str) -> Any:
    """From the hub's cache if it has been asked for `telltale`: without a network, the hub is tried for minutes."""
    with suppress(Exception):
        if try_to_load_from_cache(model, telltale) is not None:
            return loader(model, local_files_only=True)
    return loader(model)


def _size(model: Any, text: str) -> int:
    return len(model.tokenizer.encode(text))


def _windows(model: Any, text: str, room: int) -> list[str]:
    """`text` in parts of about equal length that each take at most `room` of the model's tokens, cut between words."""
    size = _size(model, text)
    if size <= room or len(text) == 1:
        return [text]
    count = math.ceil(size / max(room * 0.9, 1))
    step = max(1, len(text) // count)
    parts = []
    start = 0
    while start < len(text):
        space = _SPACE.search(text, start + step, start + step + step // 10)
        if start and len(text) - start < step * 1.1:
            stop = len(text)
        elif space:
            stop = space.end()
        else:
            stop = start + step
        parts += _windows(model, text[start:stop], room)
        start = stop
    return parts


def _fingerprint(model: Any) -> str:
    """A name can come to stand for other weights, in a folder or on the hub."""
    samples = [weights.detach().flatten()[-8:].float().cpu().numpy().tobytes() for weights in model.parameters()]
    return digest(*samples).hex()[:8]
