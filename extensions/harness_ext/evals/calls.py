"""Finds every call that a model chose, in an attempt's journal."""

import json
from collections.abc import Sequence

from harness.agent import ModelMessage, ToolResult, Transcript
from harness.journal import Reader, Record
from harness_ext.evals.results import Called

_ANSWER_TOOL = "final_answer"


def chosen_calls(reader: Reader, transcripts: Sequence[Transcript]) -> list[Called]:
    """Those in replies, and those that a tool made for a model, as a script's are. Oldest first."""
    # A reply's calls are read from the reply, since a refused call or a handoff has no record.
    found = [call for transcript in transcripts for call in _in_replies(transcript)]
    items = (item for transcript in transcripts for item in transcript.items)
    runs = {item.task for item in items if isinstance(item.entry, ModelMessage)}
    found += [
        (record.seq, _recorded(record, is_run=record.id in runs))
        for record in reader.records()
        if record.by_model and record.id.rpartition("/")[0] not in runs
    ]
    return [call for _, call in sorted(found, key=lambda each: each[0])]


def _in_replies(transcript: Transcript) -> list[tuple[int, Called]]:
    errors = {m.call_id: m.error for m in transcript.messages if isinstance(m, ToolResult)}
    return [
        (item.cursor, Called(c.name, json.loads(c.arguments), errors.get(c.id, "interrupted")))
        for item in transcript.items
        if isinstance(item.entry, ModelMessage)
        for c in item.entry.calls
        if c.name != _ANSWER_TOOL
    ]


def _recorded(record: Record, *, is_run: bool) -> Called:
    arguments = json.loads(bytes(record.input)) or {}
    if is_run:  # A model gives a subagent only its prompt.
        arguments = {"prompt": arguments.get("prompt")}
    return Called(record.name, arguments, record.ending.code if record.ending else "interrupted")
