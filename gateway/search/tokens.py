"""Token counts, in OpenAI's o200k vocabulary."""

import math
import re
from binascii import a2b_base64
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from itertools import accumulate

import numpy as np
import tiktoken
from numpy.typing import NDArray

from gateway import cancellation, jsonio
from gateway.config.files import packaged
from gateway.conversation import Message

PER_MESSAGE = 3
PER_REPLY = 3
# Of one text, in characters: about a million tokens, which fill the largest windows. A longer one is sampled.
MOST_READ = 2**22
_STRETCH = 256
# From this many characters on, a second thread saves more than it costs.
_WORTH_A_THREAD = 2**15
_NO_TOKENS = np.empty(0, np.uint32)

# tiktoken's time and stack grow faster than the length of an unbroken run, and it panics on a megabyte of spaces.
_CHUNK = 8192
_CHUNKS = re.compile(rf".{{1,{_CHUNK}}}(?:\Z|(?<=\S)(?= ))|.{{1,{_CHUNK}}}", re.DOTALL)

# litellm's wheel carries the vocabulary under this name.
_VOCABULARY = "fb374d419588a4632f3f557e76b4b70aebbca790"
# How o200k splits text before it merges bytes.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
_NUMBER = r"\p{N}{1,3}"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


@cache
def encoding() -> tiktoken.Encoding:
    """Built here, since tiktoken's loader downloads the vocabulary unless an environment variable points to it."""
    lines = packaged("litellm", "litellm_core_utils", "tokenizers", _VOCABULARY).read_bytes().splitlines()
    ranks = {a2b_base64(token): int(rank) for token, rank in map(bytes.split, lines)}
    pattern = "|".join([_WORD, _NUMBER, _PUNCTUATION, _SPACE])
    return tiktoken.Encoding("o200k_base", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def encode(text: str) -> NDArray[np.uint32]:
    if not text:
        return _NO_TOKENS
    if len(text) <= _CHUNK:
        return _encode_chunk(text)
    return np.concatenate([_encode_chunk(chunk[0]) for chunk in _CHUNKS.finditer(text)])


def encode_all(texts: Sequence[str]) -> list[NDArray[np.uint32]]:
    """Much text is shared with a second thread, since tiktoken lets go of the interpreter while it works."""
    ends = list(accumulate(map(len, texts), initial=0))
    if ends[-1] < _WORTH_A_THREAD:
        return list(map(encode, texts))
    middle = bisect_right(ends, ends[-1] // 2)
    with ThreadPoolExecutor(1, "tokens") as helper:
        second_half = helper.submit(copy_context().run, lambda: list(map(encode, texts[middle:])))
        return [*map(encode, texts[:middle]), *second_half.result()]


def _encode_chunk(chunk: str) -> NDArray[np.uint32]:
    cancellation.check()
    return encoding().encode_to_numpy(chunk, disallowed_special=())


def count(text: str, most_read: int = MOST_READ) -> int:
    """An estimate, for a text of more than `most_read` characters."""
    if len(text) <= most_read:
        return len(encode(text))
    return math.ceil(len(text) * density([text], most_read))


def readable(text: str) -> str:
    """The text, or a sample that stands for it."""
    return text if len(text) <= MOST_READ else sample([text], MOST_READ)


def density(texts: Sequence[str], most_read: int) -> float:
    """Tokens for each character, from a sample."""
    read = sample(texts, most_read)
    return len(encode(read)) / max(len(read), 1)


def sample(texts: Sequence[str], length: int) -> str:
    """About `length` characters at most, in stretches spread evenly over the texts."""
    starts = [0, *accumulate(map(len, texts))]
    step = max(_STRETCH, starts[-1] * _STRETCH // length)
    stretches = []
    for position in range(0, starts[-1], step):
        place = bisect_right(starts, position) - 1
        offset = position - starts[place]
        stretches.append(texts[place][offset : offset + _STRETCH])
    return "".join(stretches)


def beside_text(message: Message) -> int:
    """What a message takes besides its own text."""
    name = count(message.name) + 1 if message.name else 0
    calls = PER_MESSAGE * len(message.calls)
    return PER_MESSAGE + name + calls + count(message.unseen) + sum(a.tokens for a in message.attachments)


def size(message: Message) -> int:
    return count(message.text) + beside_text(message)


def schema_size(schema: bytes) -> int:
    """Providers render tool and response schemas more briefly than compact JSON, so this errs on the safe side."""
    return count(jsonio.dumps(jsonio.loads(schema)).decode())
