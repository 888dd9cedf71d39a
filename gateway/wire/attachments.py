"""The room that images, audio and files take. They are never tokenised."""

from gateway.conversation import Attachment, digest

# About the most that OpenAI's tiles or Claude's standard resolution charge for one image.
IMAGE = 1600
LOW_DETAIL_IMAGE = 85
# 10 tokens a second, at the 16 kB a second of compressed speech.
_AUDIO_BYTES_PER_TOKEN = 1600
# A page is read as its text and as an image.
_PAGE = 2000
_FILE_BYTES_PER_PAGE = 50_000


def _key(data: str) -> bytes:
    return digest(data.encode(errors="replace"))


def image(data: str, low_detail: bool = False) -> Attachment:
    return Attachment("image", LOW_DETAIL_IMAGE if low_detail else IMAGE, _key(data))


def audio(data: str) -> Attachment:
    return Attachment("audio", 10 + len(data) * 3 // 4 // _AUDIO_BYTES_PER_TOKEN, _key(data))


def file(data: str, name: str = "") -> Attachment:
    return Attachment("file", _PAGE * (1 + len(data) * 3 // 4 // _FILE_BYTES_PER_PAGE), _key(data), name)
