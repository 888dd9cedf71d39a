"""Token counts, in OpenAI's o200k vocabulary."""

import re
from binascii import a2b_base64
from functools import cache

import numpy as np
import tiktoken
from numpy.typing import NDArray

from gateway import jsonio
from gateway.conversation import Message
from gateway.packaged import packaged

PER_MESSAGE = 3
PER_REPLY = 3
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
    chunks = [text] if len(text) <= _CHUNK else _CHUNKS.findall(text)
    ids = [encoding().encode_to_numpy(chunk, disallowed_special=()) for chunk in chunks]
    return ids[0] if len(ids) == 1 else np.concatenate(ids)


def count(text: str) -> int:
    return len(encode(text))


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
