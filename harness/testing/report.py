"""Says where a process stopped, in the author's words."""

from collections.abc import Iterable

from harness.journal import Batch, Event, Reader, Record
from harness.rules.records import OPENED, RUNS
from harness.testing.life import Moment

_TREE_LINES_MAX = 30
_CHANGES_MAX = 3

# What had happened and what a commit stored about it, by the kind of event, the most telling first.
_WORDS = {
    "result": ("{who} began", "its result"),
    "ended": ("{who} ended", "its outcome"),
    "phase": ("{who} reached the phase `{phase}`", "that checkpoint"),
    "waiting": ("{who} came to wait for the phase `{phase}`", "that checkpoint"),
    "retry": ("an attempt of {who} failed", "its retry"),
    "recovered": ("a recovery decided about {who}", "that decision"),
    "abort": ("{who} was aborted", "the abort"),
    "signal": ("a signal came for {who}", "the signal"),
    "started": ("{who} was started", "its start"),
    "began": ("{who} was ready to begin", "its beginning"),
    "details": ("{who} reported details", "that report"),
    "output": ("{who} reported output", "that report"),
}
_RANKS = {kind: rank for rank, kind in enumerate(_WORDS)}


def describe(moment: Moment) -> str:
    """Such as "after `charge` began, before its result was stored"."""
    if isinstance(moment.of, str):
        return f"just {moment.side} the effect `{moment.of}`"
    changes = _changes(moment.of)
    form = (
        "after {}, before {} was stored"
        if moment.side == "before"
        else "after {} and {} was stored"
    )
    text = "; ".join(form.format(*change) for change in changes[:_CHANGES_MAX])
    more = len(changes) - _CHANGES_MAX
    return text + (f"; and {more} more in that commit" if more > 0 else "")


def _changes(batch: Batch) -> list[tuple[str, str]]:
    records = batch.inserted | batch.updated
    changes: dict[str, tuple[str, str]] = {}
    for event in sorted(batch.events, key=lambda event: _RANKS.get(event.kind, len(_RANKS))):
        if event.kind in _WORDS and event.task in records:
            changes.setdefault(event.task, _words(event, records[event.task], batch))
    return list(changes.values()) or [_other_words(batch)]


def _words(event: Event, record: Record, batch: Batch) -> tuple[str, str]:
    kind: str = event.kind
    if kind == "ended" and record.began_ms is not None and record.status == "completed":
        kind = "result" if record.has_code else kind
    if kind == "waiting" and record.phase is None:
        kind = "began"
    happened, stored = _WORDS[kind]
    who = f"`{record.name}`" if record.has_code else f"the {record.kind} {record.id}"
    return happened.format(who=who, phase=record.phase), stored


def _other_words(batch: Batch) -> tuple[str, str]:
    for record in (batch.inserted | batch.updated).values():
        return f"`{record.name}` moved on", "that change"
    for event in batch.events:
        if event.stream == RUNS:
            return f"the harness {'opened' if event.detail == OPENED else 'closed'}", "that"
        if event.stream is not None:
            return f"an entry was added to `{event.stream}`", "that entry"
    return "the host made a change", "it"


def tree(journal: Reader) -> str:
    """The stored work as indented lines, each below the work that started it."""
    return tree_of(journal.records())


def tree_of(work: Iterable[Record]) -> str:
    """`tree`, of records that have been read."""
    records = {record.id: record for record in work}

    def place(record: Record) -> list[int]:
        return [*(place(records[record.parent]) if record.parent else ()), record.seq]

    lines = [_line(record) for record in sorted(records.values(), key=place)]
    if len(lines) > _TREE_LINES_MAX:
        half = _TREE_LINES_MAX // 2
        lines[half:-half] = [f"... {len(lines) - 2 * half} more"]
    return "\n".join(lines) or "(nothing)"


def _line(record: Record) -> str:
    words = (
        record.id,
        record.name if record.has_code else record.kind,
        record.status,
        record.ending and record.ending.code and f"({record.ending.code})",
        (record.phase and record.ending is None and f"at {record.phase}") or None,
        record.blocked,
        record.cleanup_error and f"its handler failed: {record.cleanup_error}",
    )
    text = "  ".join(str(word) for word in words if word)
    return "  " * record.id.count("/") + (text if text.isprintable() else ascii(text))
