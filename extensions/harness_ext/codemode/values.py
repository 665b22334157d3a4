"""Values on their way out of the sandbox."""

import math
from typing import Any

import msgspec

from harness import BadValue
from harness.extend import needs_extra

with needs_extra("codemode"):
    from pydantic_monty import MontyClassProxy


def to_json(value: Any, bytes_max: int) -> bytes:
    """The JSON of a script's value, the same in every process. Raises `BadValue`."""
    # Forty rounds of `x = [x, x]` are tiny in the sandbox, and would be terabytes written out.
    known: dict[int, tuple[object, Any, int]] = {}

    def plain(node: Any) -> tuple[Any, int]:
        if isinstance(node, float) and not math.isfinite(node):
            raise BadValue(f"JSON has no {node}")
        if isinstance(node, int):
            return node, 1 + node.bit_length() // 4
        if not isinstance(node, dict | list | tuple | set | frozenset | MontyClassProxy):
            return node, len(node) + 2 if isinstance(node, str | bytes) else 3
        if id(node) not in known:
            known[id(node)] = node, *container(node)
        return known[id(node)][1:]

    def container(node: Any) -> tuple[Any, int]:
        node = node.attributes if isinstance(node, MontyClassProxy) else node
        pairs = [plain(each) for each in (node.values() if isinstance(node, dict) else node)]
        items, size = [item for item, _ in pairs], 2 + sum(size for _, size in pairs)
        if isinstance(node, dict):
            size += sum(plain(key)[1] for key in node)
        if size > bytes_max:
            raise BadValue(f"it takes more than {bytes_max:,} bytes")
        if isinstance(node, set | frozenset):
            # The host's order changes with each process, and a rerun must make the same calls.
            items.sort(key=msgspec.json.encode)
        return dict(zip(node, items, strict=True)) if isinstance(node, dict) else items, size

    try:
        return msgspec.json.encode(plain(value)[0])
    except RecursionError:
        raise BadValue("it nests too deeply") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise BadValue(f"it is not plain data ({error})") from None
