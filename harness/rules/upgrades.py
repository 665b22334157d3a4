"""Reads the records that earlier formats stored."""

from typing import Any

import msgspec
from msgspec import Raw

from harness.rules.invariants import decode_record
from harness.rules.records import Record

# The application's values stay as they are, to the byte.
_fields_of = msgspec.json.Decoder(dict[str, Raw]).decode
_VALUES = ("input", "metadata", "state", "delivery", "details", "ending")


def upgrade_record(data: str | bytes) -> Record:
    """Today's record for the JSON of format 1. Raises what `decode_record` raises."""
    raw = _fields_of(data)
    old: dict[str, Any] = {k: v if k in _VALUES else msgspec.json.decode(v) for k, v in raw.items()}
    ending = msgspec.json.decode(old["ending"]) if "ending" in old else {}
    new = old | _waiting(old, ending) | {"effect": _effect(old, ending)}
    for gone in ("in_doubt", "repeats", "repeat_compensated"):
        new.pop(gone, None)
    if "blocked" in old:
        new["blocked_by"] = "code"
    if "deadline_ms" in old:
        new["timeout_ms"] = old["deadline_ms"] - old["created_ms"]
    if "abort_reason" in old and "/" in old["id"] and not old.get("background"):
        new["swept"] = old["abort_reason"] != "leftover"
    if "retry_of" in old or "place" in old:
        new["vouched"] = -1  # The run that it follows may have made any of its calls.
    if old["kind"] == "task" and b'"kind":"agent run"' in bytes(old["input"])[:30]:
        new["streams"] = ["chat/@" + old["id"]]
    if old["kind"] == "question" and "@approval." in old["id"].rpartition("/")[2]:
        asked = msgspec.json.decode(old["input"])
        tool, _, arguments = asked["prompt"].removeprefix("Approve ").partition("({")
        new["input"] = asked | {"tool": tool, "arguments": Raw(("{" + arguments[:-2]).encode())}
    return decode_record(msgspec.json.encode(new))


def _waiting(old: dict[str, Any], ending: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = {}
    if wait := old.get("wait"):
        new["wait"] = {k: v for k, v in wait.items() if k not in ("type", "signal")}
        new["wait"]["signals"] = [wait["signal"]] if "signal" in wait else []
    if old["kind"] == "receive" and ending.get("status") == "completed":
        new["delivered"] = old["name"]
    elif old.get("delivery", Raw(b"null")) != Raw(b"null") and "delivered" not in old:
        new["joined"] = "all"
    return new


def _effect(old: dict[str, Any], ending: dict[str, Any]) -> str:
    if "began_ms" not in old:
        return "none"
    cut_off = (ending.get("status"), ending.get("code")) == ("failed", "interrupted")
    if cut_off or (old.get("replay") == "unsafe" and old["kind"] == "tool" and not ending):
        return "possible"
    return "unrecorded" if ending or "abort_reason" in old else "none"
