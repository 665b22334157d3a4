"""A server's result as a value, with no part of it left out."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from harness.agent import Document, Image, Text
from harness_ext.mcp.wire import Message

Part = Text | Image | Document
Shown = str | list[Part]
CONTENT = "_content"
_OF_THE_PROTOCOL = {"content", "structuredContent", "isError", "resultType", "_meta"}


class Result:
    """A result's content, as `parts`, and its `structured` value. One often repeats the other."""

    def __init__(self, result: Message) -> None:
        content = result.get("content")
        blocks = content if isinstance(content, list) else [] if content is None else [content]
        self.parts = [part for block in blocks for part in _parts_of(block)]
        self.structured = result.get("structuredContent")
        if self.structured is None and not blocks:  # Such as `toolResult`, from before 2025.
            self.structured = {k: v for k, v in result.items() if k not in _OF_THE_PROTOCOL} or None

    def shown(self) -> Shown:
        """The content, and then the structured value unless the content has said all of it."""
        parts = self.parts
        if self.structured is not None:
            said = {spelling for part in parts for spelling in _spellings(part)}
            if not parts or not _is_said(self.structured, said):
                parts = [*parts, Text(self._structured_text())]
        texts = [part.text for part in parts if isinstance(part, Text)]
        return "\n".join(texts) if len(texts) == len(parts) else parts

    def text(self) -> str:
        """What is shown, for where there can only be text."""
        shown = self.shown()
        return shown if isinstance(shown, str) else "\n".join(map(_in_words, shown))

    def beside(self) -> list[Part]:
        """The parts that are no mere copy of the structured value, or of something in it."""
        spelled = [(part, _spellings(part)) for part in self.parts]
        known = {_canonical(self.structured)}
        if any(known.isdisjoint(spellings) for _, spellings in spelled):
            known = set(map(_canonical, _nodes(self.structured)))
        return [part for part, spellings in spelled if known.isdisjoint(spellings)]

    def _structured_text(self) -> str:
        text = msgspec.json.encode(self.structured).decode()
        for part in self.parts:
            if not isinstance(part, Text) and part.data:
                text = text.replace(f'"{base64.b64encode(part.data).decode()}"', '"[attached]"')
        return text


def is_json(part: Part) -> bool:
    """Whether a part is text that spells a JSON value."""
    return len(_spellings(part)) == 2


def _canonical(value: Any) -> str:
    return json.dumps(json.loads(json.dumps(value), parse_int=_number), sort_keys=True)


def _number(digits: str) -> float:
    return float(digits) if len(digits) < 16 else int(digits)  # So that 3 is 3.0.


def _spellings(part: Part) -> list[str]:
    if not isinstance(part, Text):
        return []
    with suppress(ValueError, RecursionError):
        return [json.dumps(part.text), _canonical(json.loads(part.text))]
    return [json.dumps(part.text)]


def _nodes(value: Any, depth: int = 3) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _nodes(each, depth - 1)


def _is_said(value: Any, said: set[str]) -> bool:
    """Whether a value is among some texts: whole, out of its wrapper, or an item in each."""
    if _canonical(value) in said:
        return True
    if isinstance(value, dict) and len(value) == 1:
        return _is_said(*value.values(), said)  # type: ignore[call-arg]
    return bool(value) and isinstance(value, list) and all(_canonical(v) in said for v in value)


def _in_words(part: Part) -> str:
    return part.text if isinstance(part, Text) else f"[{part.media_type}, {len(part.data):,} bytes]"


def _parts_of(block: Any) -> list[Part]:
    with suppress(ValueError):  # Data that isn't Base64 is shown as it came.
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                return [Text(text)]
            case {"type": "image" | "audio", "data": str(data), "mimeType": str(kind)}:
                return [_file(data, kind, "")]
            case {"type": "resource", "resource": {"text": str(text), "uri": str(uri)}}:
                return [Text(f"[resource {uri}]\n{text}")]
            case {"type": "resource", "resource": {"blob": str(data), "uri": str(uri), **more}}:
                kind = str(more.get("mimeType") or "application/octet-stream")
                return [Text(f"[resource {uri}]"), _file(data, kind, uri.rpartition("/")[2])]
            case {"type": "resource_link", "uri": str(uri), "name": str(name), **more}:
                about = (more.get(key) for key in ("title", "description", "mimeType"))
                return [
                    Text(" ".join([f"[resource {name}: {uri}]", *map(str, filter(None, about))]))
                ]
    return [Text(msgspec.json.encode(block).decode())]


def _file(data: str, kind: str, name: str) -> Part:
    # Some servers give a whole `data:` URL, wrap its lines, or leave out the padding.
    digits = "".join(data.rpartition("base64,")[2].split()).rstrip("=")
    raw = base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    return Image(raw, kind) if kind.startswith("image/") else Document(raw, kind, name)
