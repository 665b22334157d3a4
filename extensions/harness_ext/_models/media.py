"""Fits pictures and documents to what providers take, since one misfit fails every later request.

The limits are the lowest among the large providers, so a conversation can move between them.
"""

import base64
import hashlib
import io
import threading
from collections.abc import Sequence

import PIL.Image
import PIL.ImageOps
from msgspec.structs import replace

from harness.agent import Content, Document, Image, Message, ModelMessage, Text

_FILES = (Image, Document)
_PDF = "application/pdf"
_SIDE_PIXELS_MAX = 2000  # Anthropic's, once a request has more than 20 pictures.
_PICTURE_BYTES_MAX = 3_000_000  # Groq takes 4 MB of base64, and Anthropic 5.
_PICTURES_MAX = 100
_REQUEST_BYTES_MAX = 22_000_000  # Anthropic takes 32 MB, of base64 and text.
_DECODED_PIXELS_MAX = 80_000_000
_CACHE_BYTES_MAX = 64 * 2**20
_CACHE_ENTRY_BYTES = 1024
# Not all that Pillow knows: for some formats it runs other programs.
_READ = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "ICO", "AVIF", "PPM")
_SENT = {"PNG": "image/png", "JPEG": "image/jpeg"}
_COMMON_TYPES = (*_SENT.values(), "image/gif", "image/webp")
_TEXT_ENDINGS = ("json", "xml", "yaml", "toml", "javascript", "sql", "x-sh")


def has_media(messages: Sequence[Message]) -> bool:
    """Whether there is anything to fit."""
    return any(isinstance(part, _FILES) for each in messages for part in each.parts)


def fit(messages: Sequence[Message], *, strict: bool) -> list[Message]:
    """The messages, with a note for each file that can't be sent. The newest files are kept.

    A picture that can't be read here is left for the server to judge, unless `strict` is set.
    """
    fitted: list[Message] = []
    pictures_left, bytes_left = _PICTURES_MAX, _REQUEST_BYTES_MAX
    for message in reversed(messages):
        if not isinstance(message, ModelMessage):
            parts: list[Content] = []
            for part in reversed(message.parts):
                if isinstance(part, Document):
                    part = _document(part)
                if isinstance(part, Image):
                    part = _picture(part, strict) if pictures_left > 0 else _crowded_out(part)
                    pictures_left -= 1
                if not isinstance(part, Text):
                    if len(part.data) > bytes_left:
                        part = _crowded_out(part)
                    else:
                        bytes_left -= len(part.data)
                parts.append(part)
            message = replace(message, parts=tuple(reversed(parts)))
        fitted.append(message)
    return fitted[::-1]


def base64_of(file: Image | Document) -> str:
    """A file's bytes as text."""
    return base64.b64encode(file.data).decode()


def url_of(file: Image | Document) -> str:
    """A file as a `data:` URL."""
    return f"data:{file.media_type};base64,{base64_of(file)}"


def _crowded_out(file: Image | Document) -> Text:
    return _note(file, "is left out, since the request has no room for it")


def _note(file: Image | Document, why: str = "can't be shown") -> Text:
    what = "A picture" if isinstance(file, Image) else f"A document {file.name}".strip()
    return Text(f"[{what} of the type {file.media_type}, which {why}.]")


def _document(document: Document) -> Content:
    kind = document.media_type.partition(";")[0].strip().lower()
    if kind.startswith("image/") and not kind.endswith("xml"):
        return Image(document.data, kind)
    if kind.startswith("text/") or kind.endswith(_TEXT_ENDINGS):
        text = document.data.decode("utf-8-sig", errors="replace")
        return Text(f"[The document {document.name or kind}]\n{text}")
    return replace(document, media_type=kind) if kind == _PDF and document.data else _note(document)


_cache: dict[bytes, Image | Text | str | None] = {}
_cache_bytes = 0
_lock = threading.Lock()  # It also keeps to one decoded picture in memory at a time.


def _picture(image: Image, strict: bool) -> Image | Text:
    global _cache_bytes
    key = hashlib.sha256(image.data).digest()
    with _lock:
        if key not in _cache:
            if _cache_bytes > _CACHE_BYTES_MAX:
                _cache.clear()
                _cache_bytes = 0
            _cache[key] = made = _converted(image.data)
            _cache_bytes += _CACHE_ENTRY_BYTES + (len(made.data) if isinstance(made, Image) else 0)
        found = _cache[key]
    if found is not None:
        return Image(image.data, found) if isinstance(found, str) else found
    plausible = image.media_type in _COMMON_TYPES and 0 < len(image.data) <= _PICTURE_BYTES_MAX
    return image if plausible and not strict else _note(image)


def _converted(data: bytes) -> Image | Text | str | None:
    """What to send in a picture's place, its true type if it fits, or None if it can't be read."""
    too_large = Text("[A picture with too many pixels to be shown.]")
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_READ) as opened:
            fits = max(opened.size) <= _SIDE_PIXELS_MAX and len(data) <= _PICTURE_BYTES_MAX
            opened.draft(None, (_SIDE_PIXELS_MAX, _SIDE_PIXELS_MAX))
            if opened.width * opened.height > _DECODED_PIXELS_MAX:
                return too_large
            opened.load()
            if fits and opened.format in _SENT:
                return _SENT[opened.format]
            return _encoded(PIL.ImageOps.exif_transpose(opened), opened.format in ("JPEG", "MPO"))
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        return too_large
    except Exception:  # Pillow's decoders raise all kinds for a damaged file.
        return None


def _encoded(picture: PIL.Image.Image, is_photo: bool) -> Image:
    if picture.mode.startswith("I;16"):  # `convert` would clip these to white.
        picture = picture.convert("I").point(lambda value: value / 256)
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    if (scale := _SIDE_PIXELS_MAX / max(picture.size)) < 1:
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture = picture.resize((width, height), reducing_gap=2)
    if not is_photo:
        picture.save(out := io.BytesIO(), "PNG")
        if out.tell() <= _PICTURE_BYTES_MAX:
            return Image(out.getvalue(), "image/png")
    flat = PIL.Image.new("RGB", picture.size, "white")
    flat.paste(picture, mask=picture if picture.mode == "RGBA" else None)
    for quality in (85, 60, 30):  # The last fits even noise.
        flat.save(out := io.BytesIO(), "JPEG", quality=quality)
        if out.tell() <= _PICTURE_BYTES_MAX:
            break
    return Image(out.getvalue(), "image/jpeg")
