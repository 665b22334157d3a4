"""Reads JSON-RPC as servers really write it. The SDK skips what it can't parse, and waits on."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from harness.extend import needs_extra

with needs_extra("mcp"):
    from mcp import types

Message = dict[str, Any]
MESSAGE_BYTES_MAX = 2**26
_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error|method)"')
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_lenient = json.JSONDecoder(strict=False, parse_constant=str)


def messages_in(data: bytes) -> list[Message]:
    """Those of a line or a body: also in a batch, after other output, or in flawed JSON.

    The usual flaws are bytes that aren't UTF-8, NaN, and half an emoji from a cut string.
    """
    try:
        found = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        found, text, end = [], data.decode(errors="replace"), 0
        with suppress(ValueError, RecursionError):
            while start := _START.search(text, end):
                value, end = _lenient.raw_decode(text, start.start())
                if "jsonrpc" in value:
                    whole = _SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))
                    found.append(json.loads(whole))
    listed = found if isinstance(found, list) else [found]
    return [each for each in listed if isinstance(each, dict)]


def reply_to(id: types.RequestId, message: Message) -> Message:
    """A valid reply that says what `message` does, or else an error that quotes it."""
    error, result = message.get("error"), message.get("result")
    if not error:
        if isinstance(result, dict):
            return {"jsonrpc": "2.0", "id": id, "result": result}
        return unreadable(id, msgspec.json.encode(message))
    given = error if isinstance(error, dict) else {"message": error}
    code, text = given.get("code"), given.get("message")
    mended = {
        "code": code if type(code) is int else types.INTERNAL_ERROR,
        "message": text if text and isinstance(text, str) else json.dumps(error),
        "data": given.get("data"),
    }
    return {"jsonrpc": "2.0", "id": id, "error": mended}


def unreadable(id: types.RequestId, data: bytes) -> Message:
    """The error that stands in for a reply which makes no sense."""
    text = f"its reply is malformed: {data[:1000].decode(errors='replace')}"
    return {"jsonrpc": "2.0", "id": id, "error": {"code": types.INTERNAL_ERROR, "message": text}}
