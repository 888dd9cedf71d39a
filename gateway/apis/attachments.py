"""The room that images, audio and files take, judged from their headers. They are never tokenised.

A message is measured once for all models, so each figure is the most that the common ones charge.
"""

import base64
import math
import re
import struct
import zlib
from itertools import islice
from typing import Literal

from gateway.conversation import Attachment, digest

# Claude's cap at standard resolution, and more than OpenAI's eight tiles. A model that charges more refuses, and the
# request is pruned again; counting high instead would make Winnow refuse photographs that fit.
IMAGE = 1568
ORIGINAL_IMAGE = 4784
LOW_DETAIL_IMAGE = 85
# Claude's rate, a little above OpenAI's 1.2 tokens for a patch of 32 by 32.
_PIXELS_PER_TOKEN = 750
_TILE = 512
_PER_TILE = 170
# A JPEG gives its size after its metadata, each segment of which may take 64 kB.
_IMAGE_HEADER = 2**17
_JPEG_FRAMES = {0xC0, 0xC1, 0xC2}

_PER_SECOND = 10
_COMPRESSED_BYTES_PER_SECOND = 16_000

# A page is read as its text and as an image.
PAGE = 2000
_BYTES_PER_PAGE = 50_000
_PAGE_OBJECT = re.compile(rb"/Type\s{0,4}/Page\b")
_OBJECT_STREAM = re.compile(rb"/ObjStm[^>]{0,200}>>\s{0,4}stream\r?\n")
_MOST_OBJECT_STREAMS = 100
_OBJECT_STREAM_BYTES = 2**17


def image(data: str, detail: object = None) -> Attachment:
    data = _payload(data)
    if detail == "low":
        return _attachment("image", LOW_DETAIL_IMAGE, data)
    tokens = ORIGINAL_IMAGE if detail == "original" else IMAGE
    size = _dimensions(_decoded(data[:_IMAGE_HEADER]))
    if size:
        width, height = size
        tiles = math.ceil(width / _TILE) * math.ceil(height / _TILE)
        by_tiles = LOW_DETAIL_IMAGE + _PER_TILE * tiles
        by_pixels = width * height // _PIXELS_PER_TOKEN
        tokens = min(tokens, max(by_tiles, by_pixels))
    return _attachment("image", tokens, data)


def audio(data: str) -> Attachment:
    data = _payload(data)
    header = _decoded(data[:44])
    rate = int.from_bytes(header[28:32], "little") if header[8:16] == b"WAVEfmt " else 0
    seconds = len(data) * 3 / 4 / (rate or _COMPRESSED_BYTES_PER_SECOND)
    return _attachment("audio", _PER_SECOND * math.ceil(seconds), data)


def file(data: str, name: str = "") -> Attachment:
    data = _payload(data)
    pages = _pages(_decoded(data)) if _decoded(data[:8]).startswith(b"%PDF") else 0
    if not pages:
        size = len(data) * 3 // 4
        pages = 1 + size // _BYTES_PER_PAGE
    return _attachment("file", PAGE * pages, data, name)


def _payload(data: str) -> str:
    return data.partition(",")[2] if data.startswith("data:") else data


def _attachment(kind: Literal["image", "audio", "file"], tokens: int, data: str, name: str = "") -> Attachment:
    """Sizes are cached by key, and the same image takes more room at a higher detail."""
    return Attachment(kind, tokens, digest(b"%d" % tokens, data.encode(errors="replace")), name)


def _decoded(data: str) -> bytes:
    """Empty for what is not base64, such as a URL."""
    try:
        return base64.b64decode(data)
    except ValueError:
        return b""


def _dimensions(header: bytes) -> tuple[int, int] | None:
    if header.startswith(b"\x89PNG") and len(header) >= 24:
        return struct.unpack_from(">II", header, 16)
    position = 2
    while header.startswith(b"\xff\xd8") and position + 9 <= len(header) and header[position] == 0xFF:
        kind, length, height, width = struct.unpack_from(">xBHxHH", header, position)
        if kind in _JPEG_FRAMES:
            return width, height
        position += 2 + length
    return None


def _pages(pdf: bytes) -> int:
    """Newer PDFs keep their page objects in compressed streams."""
    pages = len(_PAGE_OBJECT.findall(pdf))
    for found in islice(_OBJECT_STREAM.finditer(pdf), _MOST_OBJECT_STREAMS):
        packed = pdf[found.end() : found.end() + _OBJECT_STREAM_BYTES]
        try:
            pages += len(_PAGE_OBJECT.findall(zlib.decompressobj().decompress(packed, _OBJECT_STREAM_BYTES)))
        except zlib.error:
            return 0
    return pages
