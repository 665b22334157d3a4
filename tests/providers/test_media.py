"""Pictures and documents."""

import base64
import io
import json
import random

import PIL.Image
import pytest

from harness.agent import Document, Image, ModelMessage, Text, ToolCall, ToolResult, UserMessage
from harness_ext._models.media import fit
from tests.providers.asking import ask, only
from tests.providers.dialects import Chat
from tests.providers.server import Refuse, Say


def saved(picture, format="PNG", **options):
    picture.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def blank(size, format="PNG", mode="L"):
    return saved(PIL.Image.new(mode, size), format)


def fitted(*parts):
    return fit([UserMessage(parts)], strict=False)[0].parts


@pytest.mark.parametrize(
    ("size", "format", "mode", "expected"),
    [
        ((100, 10_000), "PNG", "P", ("PNG", (20, 2000))),
        ((9000, 1), "PNG", "I;16", ("PNG", (2000, 1))),
        ((4000, 40), "JPEG", "CMYK", ("JPEG", (2000, 20))),
        ((9, 9), "BMP", "RGB", ("PNG", (9, 9))),
        ((9, 9), "GIF", "P", ("PNG", (9, 9))),
        ((9, 9), "JPEG", "RGB", ("JPEG", (9, 9))),
    ],
)
def test_a_picture_is_sent_at_a_size_and_under_a_type_that_fit(size, format, mode, expected):
    (sent,) = fitted(Image(blank(size, format, mode), "image/webp"))
    opened = PIL.Image.open(io.BytesIO(sent.data))
    assert (opened.format, opened.size) == expected
    assert sent.media_type == opened.get_format_mimetype()


def test_a_picture_that_fits_is_untouched_and_a_heavy_one_is_made_lighter():
    light = Image(blank((2000, 2)), "image/png")
    noise = PIL.Image.frombytes("RGB", (1100, 1000), random.Random(1).randbytes(3_300_000))
    same, lighter = fitted(light, Image(saved(noise, compress_level=0), "image/png"))
    assert same == light and len(lighter.data) < 3_000_000


def test_a_photo_stays_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    (sent,) = fitted(Image(saved(PIL.Image.new("L", (3000, 30)), "JPEG", exif=exif), "image/jpeg"))
    assert PIL.Image.open(io.BytesIO(sent.data)).size == (20, 2000)


def test_a_small_file_of_a_vast_picture_is_not_decoded():
    (note,) = fitted(Image(blank((9000, 9000), mode="1"), "image/png"))
    assert "too many pixels" in note.text


def test_the_newest_files_are_kept_when_a_request_has_too_many():
    parts = fitted(*[Image(blank((1, 1)), "image/png")] * 102)
    assert [type(part) for part in parts] == [Text] * 2 + [Image] * 100
    old, new = fitted(*[Document(bytes(12_000_000), "application/pdf", "a.pdf")] * 2)
    assert "a.pdf" in old.text and "no room" in old.text and isinstance(new, Document)


@only(Chat)
async def test_a_damaged_picture_that_the_server_refuses_becomes_a_note(provider):
    model = provider.model(Refuse(400, {"message": "Could not process image"}), Say("I can't see"))
    await ask(model, messages=[UserMessage((Image(blank((50, 50))[:45], "image/png"),))])
    assert "can't be shown" in provider.bodies[1]["messages"][1]["content"]


async def test_documents_reach_the_model_as_input_and_as_results(provider):
    asked, found = (Document(data, "application/pdf", "Bill") for data in (b"%PDF-1", b"%PDF-2"))
    table, archive = Document("thé,3".encode(), "text/csv"), Document(b"PK", "application/zip")
    history = [
        UserMessage((asked, table, archive)),
        ModelMessage((ToolCall("a", "fetch"),)),
        ToolResult((found,), "a", "fetch"),
    ]
    await ask(provider.model(Say("Read")), messages=history)
    sent = json.dumps(provider.bodies[0], ensure_ascii=False)
    assert all(base64.b64encode(each.data).decode() in sent for each in (asked, found))
    assert "thé,3" in sent and "application/zip, which can't be shown" in sent
