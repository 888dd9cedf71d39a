import io
import zlib

import pytest
from PIL import Image

from gateway.apis import attachments
from harness.conversations import user
from harness.formats import APIS, as_api, encoded
from tests.wire.generated import b64, image, png, wav


def picture(size, kind, **options):
    Image.new("RGB", size, "teal").save(file := io.BytesIO(), kind, **options)
    return b64(file.getvalue())


def pdf(pages):
    first, *rest = [Image.new("1", (8, 8))] * pages
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=rest)
    return b64(file.getvalue())


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("JPEG", {}), ("JPEG", {"progressive": True, "comment": b"x" * 60_000})]
)
@pytest.mark.parametrize(
    ("size", "tokens"), [((64, 64), 85 + 170), ((600, 400), 85 + 2 * 170), ((1000, 1000), 1333), ((2000, 1500), 1568)]
)
def test_an_image_takes_the_more_of_openais_tiles_and_claudes_area(kind, options, size, tokens):
    assert attachments.image(f"data:image/any;base64,{picture(size, kind, **options)}").tokens == tokens


@pytest.mark.parametrize(
    ("data", "detail", "tokens"),
    [
        (png(4000, 3000), "low", 85),
        (png(4000, 3000), "original", 4784),
        ("https://example.com/cat.png", None, 1568),
        ("not base64 \ud83d", None, 1568),
        (b64(b"\xff\xd8\xff\xe0\x00\x00" * 9), None, 1568),
    ],
    ids=["low", "original", "link", "garbage", "broken"],
)
def test_an_image_goes_by_its_detail_and_one_of_unknown_size_takes_the_most(data, detail, tokens):
    assert attachments.image(data, detail).tokens == tokens


def test_audio_takes_ten_tokens_a_second():
    assert attachments.audio(wav(30, rate=44_100)).tokens == pytest.approx(300, abs=10)
    assert attachments.audio(b64(b"ID3" + bytes(30 * 16_000))).tokens == pytest.approx(300, abs=10)


@pytest.mark.parametrize("pages", [1, 12])
def test_a_pdf_goes_by_its_pages(pages):
    assert attachments.file(f"data:application/pdf;base64,{pdf(pages)}").tokens == pages * attachments.PAGE


def test_pages_in_a_compressed_object_stream_are_found():
    objects = zlib.compress(b"<</Type/Pages/Count 7>>" + b"<</Type/Page/Parent 1 0 R>>" * 7)
    data = b"%%PDF-1.5\n2 0 obj\n<</Type/ObjStm/N 8/Filter/FlateDecode>>\nstream\n%b\nendstream" % objects
    assert attachments.file(b64(data)).tokens == 7 * attachments.PAGE


def test_a_file_whose_pages_cannot_be_seen_goes_by_its_size():
    assert attachments.file(b64(bytes(260_000))).tokens == 6 * attachments.PAGE


def test_an_attachment_is_the_same_in_each_api():
    parts = [image(png(600, 400)), {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{pdf(3)}"}}]
    [message] = {wire.parse(encoded(as_api(api, [user(parts)]))).messages[0].attachments for api, wire in APIS.items()}
    assert [(each.kind, each.tokens) for each in message] == [("image", 425), ("file", 6000)]
