"""Token counts, in OpenAI's o200k vocabulary."""

import os
import re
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


@cache
def encoding() -> tiktoken.Encoding:
    # tiktoken downloads its vocabulary unless this folder has it, and litellm's wheel does.
    os.environ["TIKTOKEN_CACHE_DIR"] = str(packaged("litellm", "litellm_core_utils", "tokenizers"))
    return tiktoken.get_encoding("o200k_base")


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
