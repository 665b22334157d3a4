"""Keeps a task's large fields apart from the others, so that a checkpoint costs what changed."""

import copy
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import force_setattr

from harness.define.handle import Host
from harness.define.values import Codec

LARGE_BYTES = 4096
Large = dict[str, Raw]
"""The JSON of some fields, by key."""
Texts = list[tuple[str, str, str | bytes]]
"""Large fields that can't be changed in place, as (name, key, value)."""

_members = msgspec.json.Decoder(dict[str, Raw]).decode


def split(fields: Raw, before: Large) -> tuple[Raw, Large]:
    """The other fields, and the large ones. One that hasn't changed is the object in `before`."""
    if memoryview(fields)[0] != ord("{"):  # The class is `array_like`.
        return fields, {}
    members, large = _members(fields), {}
    for key, value in members.items():
        if len(value) >= LARGE_BYTES:
            large[key] = before[key] if before.get(key) == value else value.copy()
    return (joined(fields, dict.fromkeys(large, Raw(b"null")), members) if large else fields), large


def joined(fields: Raw, large: Large, members: Large | None = None) -> Raw:
    """The JSON of all the fields. `members` are those of `fields`, if they are at hand."""
    return Raw(msgspec.json.encode((members or _members(fields)) | large))


def texts_of(task: Any, large: Large) -> Texts:
    """Those of a task's large fields that are text or bytes."""
    names = zip(task.__struct_fields__, task.__struct_encode_fields__, strict=True)
    found = ((name, key, getattr(task, name)) for name, key in names if key in large)
    return [each for each in found if type(each[2]) in (str, bytes)]


def seal(
    codec: Codec, task: Any, texts: Texts, before: Large, bytes_max: int, host: Host
) -> tuple[Raw, Large, Any]:
    """As `Codec.seal`, and then `split`. Of `texts`, it doesn't encode those that are unchanged."""
    same = [each for each in texts if getattr(task, each[0]) is each[2]]
    if same and codec.runs_no_checks(task):
        slim, kept = copy.copy(task), {key: before[key] for _, key, _ in same}
        for name, _, text in same:
            force_setattr(slim, name, text[:0])
        fields, read = codec.pack(slim, bytes_max, host)
        if len(fields) + sum(map(len, kept.values())) <= bytes_max:
            for name, _, text in same:
                force_setattr(read, name, text)
            fields, large = split(fields, before)
            return fields, large | kept, read
    fields, read = codec.seal(task, bytes_max, host)
    return *split(fields, before), read
