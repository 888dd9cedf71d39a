"""What is computed once for a message and kept: its size, its cues, its terms and its embedding."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gateway.conversation import Message, digest
from gateway.search import lexicon, tokens
from gateway.search.cues import Cue, cues, has_question_mark
from gateway.search.index import HEADER, IN_LABEL, MAX_COUNT, TERM_SHIFT, Analysis, Index
from gateway.search.lexicon import NO_TERM, Lexicon, load_lexicon
from gateway.search.question import asking_share
from gateway.state.memory import Cached, Memo, Recent
from gateway.state.store import Store

# A message counts as a question if it is no longer than this, and this share of it asks.
_LONGEST_QUESTION = 600
_MOSTLY = 0.5
_FIRST_CLAUSE = re.compile(r"[^\n]{1,60}?(?:[.!?:](?=\s)|\n)")
# Analysing a message costs as much as this many more characters would.
_PER_MESSAGE = 100
# A turn's few new lines are seldom in the store, and asking it takes as long as analysing this many characters.
_WORTH_LOOKING = 2000
# Characters that are analysed and stored at a time. That bounds memory, and work that is stopped is not all lost.
_BATCH = 2**19
# Enough for about twenty conversations of 100k tokens, or forty of 20k.
_INDEX_BYTES = 48 * 2**20
# A conversation's index is looked for under this many of its first texts.
_OPENING = 6


class Analyser:
    def __init__(self, store: Store, folder: Path) -> None:
        self._folder = folder
        self._loading = threading.Lock()
        self._lexicon: Lexicon | None = None
        self._records = Cached(store, _kind(), capacity=0)
        self._analyses: Memo[bytes, Analysis] = Memo(12 * 2**20, lambda a: len(a.postings) + HEADER.itemsize)
        self._sizes: Memo[bytes, int] = Memo(2**21, lambda size: 0)
        self._indexes: Recent[tuple[Analysis, ...], Index] = Recent(_INDEX_BYTES, lambda index: index.bytes)

    @property
    def lexicon(self) -> Lexicon:
        with self._loading:
            self._lexicon = self._lexicon or load_lexicon(self._folder)
        return self._lexicon

    @cached_property
    def blank(self) -> Analysis:
        return self.describe([""])[0]

    @property
    def ready(self) -> bool:
        return self._lexicon is not None

    def unseen(self, messages: Sequence[Message]) -> int:
        """How many characters of these this process has yet to analyse."""
        return sum(
            len(messages[i].text) + _PER_MESSAGE for i in self._analyses.gaps([message.key for message in messages])
        )

    def sizes(self, messages: Sequence[Message]) -> list[int]:
        """For a conversation that will not be searched."""
        return self._sizes.fill([m.key for m in messages], lambda gaps: (tokens.size(messages[i]) for i in gaps))

    def known_size(self, message: Message) -> int | None:
        analysis = self._analyses.get(message.key)
        return analysis.size if analysis else self._sizes.get(message.key)

    def analyse(self, messages: Sequence[Message], stored: bool = True) -> list[Analysis]:
        """Unless `stored`, the store is neither read nor written."""

        def fetch(gaps: list[int]) -> list[Analysis]:
            analyses = []
            for batch in _batches([messages[i] for i in gaps]):
                records = self._stored(batch) if stored else self._compute(batch)
                analyses += list(map(Analysis.unpack, records))
            return analyses

        return self._analyses.fill([message.key for message in messages], fetch)

    def _stored(self, messages: Sequence[Message]) -> list[bytes]:
        # These keys encrypt the records, so they cannot be the messages' own, which stored plans hold in part.
        keys = [digest(message.key, message.text.encode()) for message in messages]
        look = sum(len(message.text) + _PER_MESSAGE for message in messages) > _WORTH_LOOKING
        return self._records.fill(keys, lambda unseen: self._compute([messages[i] for i in unseen]), look)

    def index(self, texts: list[Analysis]) -> Index:
        """Extends the index of the conversation's previous turn, if this process still has it."""
        opening = tuple(texts[:_OPENING])
        earlier = self._indexes.get(opening)
        index = earlier if earlier and earlier.texts == texts else Index(self.lexicon, texts, earlier)
        self._indexes.put(opening, index)
        return index

    def describe(self, texts: Sequence[str]) -> list[Analysis]:
        """For text that is no message, such as a question's own words or a passage. Nothing is stored."""
        return self.analyse([Message.of("user", text) for text in texts], stored=False)

    def _compute(self, messages: Sequence[Message]) -> list[bytes]:
        words = self.lexicon
        ids = tokens.encode_all([tokens.readable(message.text) for message in messages])
        postings, bounds = _postings(words, ids, [tokens.encode(_lead(message)) for message in messages])
        terms = postings >> TERM_SHIFT
        spans = list(map(slice, bounds, bounds[1:]))
        weights = words.weights[terms] * np.sqrt(postings & MAX_COUNT, dtype=np.float32)
        sums = np.array([weights[span] @ words.vectors(terms[span]) for span in spans])
        head = np.empty(len(messages), HEADER)
        head["size"] = [_size(message, len(own)) for message, own in zip(messages, ids, strict=True)]
        head["cues"] = list(map(_cues, messages))
        head["postings"] = [span.stop - span.start for span in spans]
        lengths = np.maximum(np.sqrt(np.vecdot(sums, sums)), 1)
        head["vector"] = np.rint(sums * (127 / lengths[:, None]))
        return [own.tobytes() + postings[span].tobytes() for own, span in zip(head, spans, strict=True)]


@cache
def _kind() -> str:
    """Stored analyses are filed under all that they depend on: this package's code and phrases, and the lexicon."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.iterdir()) if path.is_file()]
    return f"static2.{digest(lexicon.fingerprint().encode(), *sources).hex()[:8]}"


def _batches(messages: Sequence[Message]) -> Iterator[list[Message]]:
    batch: list[Message] = []
    length = 0
    for message in messages:
        batch.append(message)
        length += len(message.text) + _PER_MESSAGE
        if length >= _BATCH:
            yield batch
            batch = []
            length = 0
    if batch:
        yield batch


def _size(message: Message, read: int) -> int:
    """`read` is the tokens of as much of its text as is readable."""
    share = min(1, tokens.MOST_READ / max(len(message.text), 1))
    return math.ceil(read / share) + tokens.beside_text(message)


def _lead(message: Message) -> str:
    """Its author's name and its first clause, which is often a heading, a speaker or a time."""
    found = _FIRST_CLAUSE.match(message.content)
    return f" {message.name} {found[0] if found else ''}"


def _cues(message: Message) -> int:
    if message.role not in ("user", "assistant"):
        return 0
    text = message.content
    found = Cue.QUESTION if has_question_mark(text) else 0
    if message.role == "user":
        found |= cues(text) | Cue.USER
    is_asking = found & Cue.QUESTION and len(text) <= _LONGEST_QUESTION and asking_share(text) >= _MOSTLY
    return found | Cue.ASKING if is_asking else found


def _postings(
    words: Lexicon, texts: Sequence[NDArray[np.uint32]], labels: Sequence[NDArray[np.uint32]]
) -> tuple[NDArray[np.uint32], list[int]]:
    """Of all the texts in one sort, and where each text's begin."""
    owners = np.arange(len(texts) + 1, dtype=np.int64) << 32
    ids = list(chain(texts, labels))
    owner_of_token = np.tile(owners[:-1], 2).repeat(list(map(len, ids)))
    pairs = owner_of_token | words.term[np.concatenate(ids)]
    labelled = pairs[sum(map(len, texts)) :]
    pairs, counts = np.unique(np.concatenate([pairs, owners[:-1] | NO_TERM]), return_counts=True)
    postings = (pairs << TERM_SHIFT | np.minimum(counts, MAX_COUNT)).astype(np.uint32)
    postings[np.searchsorted(pairs, labelled)] |= IN_LABEL
    return postings, np.searchsorted(pairs, owners).tolist()
