"""Sends long texts beside a statement's JSON. In it, the server would parse each three times."""

from msgspec import Raw

_LONG_CHARS = 2**14


class LongTexts:
    """The `_long` of one statement, from which `harness.unfold` takes them."""

    def __init__(self) -> None:
        self._texts: list[bytes | memoryview] = []
        self.size = 0

    def fold(self, text: str | Raw) -> str:
        """A short text itself, or else `@START LENGTH`."""
        if isinstance(text, str) and len(text) < _LONG_CHARS and not text.startswith("@"):
            return text
        self._texts.append(data := text.encode() if isinstance(text, str) else memoryview(text))
        self.size += len(data)
        return f"@{self.size - len(data) + 1} {len(data)}"

    def joined(self) -> bytes:
        """All of them."""
        return b"".join(self._texts)
