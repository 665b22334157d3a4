"""Stores a record's large values in rows of their own, which are written only when they change."""

from msgspec import Raw
from msgspec.structs import force_setattr, replace

from harness.define import large
from harness.define.large import Large
from harness.rules.records import NULL, Record, encode_record

_FIELDS = ("input", "metadata", "state", "delivery", "details", "found")
_RESULT, _OF_STATE = "ending.value", "large."


class Apart:
    """Finds the changes to those rows that go with the records of one journal."""

    def __init__(self) -> None:
        self.written: list[tuple[int, str, Raw]] = []
        self.gone: list[tuple[int, str]] = []
        # A record can be made from one that is still to be encoded, and so miss its `apart`.
        self._this_commit: dict[int, Large] = {}
        self._last_commit: dict[int, Large] = {}

    def begin_commit(self) -> None:
        """Note that the records from here on are those of another commit."""
        self._last_commit, self._this_commit = self._this_commit, {}

    def encode(self, record: Record) -> bytes:
        """A record's JSON, with null for each large value. It notes those in `record.apart`."""
        seq, least = record.seq, large.LARGE_BYTES
        had_none = record.apart is None and seq not in self._last_commit
        if had_none and len(data := encode_record(record)) < least:
            return data
        every = {name: getattr(record, name) for name in _FIELDS}
        every[_RESULT] = record.ending.value if record.ending else NULL
        every |= {_OF_STATE + key: value for key, value in (record.large or {}).items()}
        values = {name: value for name, value in every.items() if len(value) >= least}
        before = self._last_commit.get(seq, record.apart) or {}
        self._this_commit[seq] = values
        self.written += [(seq, name, v) for name, v in values.items() if before.get(name) is not v]
        self.gone += [(seq, name) for name in before if name not in values]
        force_setattr(record, "apart", values or None)
        return encode_record(_with_values(record, dict.fromkeys(values, NULL)))


def rejoined(record: Record) -> Record:
    """The whole of a record that was read with the values of its rows in `apart`."""
    values = record.apart or {}
    if missing := [name for name, value in values.items() if value == NULL]:
        raise ValueError(f"the row of `large_values` for its {missing[0]} is missing")
    return _with_values(record, values)


def _with_values(record: Record, values: Large) -> Record:
    ending, fields = record.ending, record.large
    if ending and _RESULT in values:
        ending = replace(ending, value=values[_RESULT])
    if fields:
        fields = {key: values.get(_OF_STATE + key, value) for key, value in fields.items()}
    own = {name: value for name, value in values.items() if name in _FIELDS}
    return replace(record, ending=ending, large=fields, apart=values or None, **own)
