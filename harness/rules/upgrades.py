"""Reads the records that earlier formats stored."""

from harness.rules.records import Record, decode_record


def upgrade_record(data: str | bytes) -> Record:
    """Today's record for the JSON of format 1. Raises what `decode_record` raises."""
    return decode_record(data)
