"""Finds the fields of stored JSON that a type would drop in reading it."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

_PROBE = "7c1e0f5a-is-this-field-read"


def unread_field(
    data: bytes, again: bytes, rewrite: Callable[[bytes], bytes], known: set[str]
) -> str | None:
    """The path of such a field. `rewrite` reads JSON and writes it back, as `again` was made.

    A field that isn't written back may still be known, as when it equals its default or has a
    second name. So it gets a value that fits nothing: a type that reads it must fail or keep that.
    """
    stored = msgspec.json.decode(data)
    tried = set()
    for holder, key, path in _left_out(stored, msgspec.json.decode(again), "$"):
        # One trial for each kind of object, so that a long list isn't read once for each item.
        kind = (path.count("["), key, tuple(holder)) if isinstance(holder, dict) else len(holder)
        if kind in tried or key in known:
            continue
        tried.add(kind)
        kept, holder[key] = holder[key], [{_PROBE: None}]
        probed, holder[key] = msgspec.json.encode(stored), kept
        try:
            if _PROBE.encode() not in rewrite(probed):
                return path
        except Exception:  # A class's own checks can raise anything.
            continue
    return None


def _left_out(stored: Any, again: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    if stored == again:
        return
    if isinstance(stored, dict) and isinstance(again, dict):
        for key, item in stored.items():
            if key not in again:
                yield stored, key, f"{path}.{key}"
            yield from _left_out(item, again.get(key, type(item)()), f"{path}.{key}")
    elif isinstance(stored, list) and isinstance(again, list):
        for index, item in enumerate(stored):
            if index == len(again):
                yield stored, index, f"{path}[{index}]"
            other = again[index] if index < len(again) else type(item)()
            yield from _left_out(item, other, f"{path}[{index}]")
