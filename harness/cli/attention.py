"""What a person has to look at, among a journal's records and signals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal, get_args

from msgspec import Struct

from harness.agent import conversation_of
from harness.cli import advice
from harness.cli.advice import Step
from harness.cli.work import SCAN_RECORDS_MAX, Work, plain, work_of
from harness.journal import Queued, Reader, Record
from harness.rules import keys
from harness.rules.loading import asked_by
from harness.rules.records import UNEXPECTED, Asked
from harness.rules.retries import awaits_retry

Need = Literal["in_doubt", "blocked", "question", "signal", "cleanup_failed", "failed"]


class Attention(Struct):
    """Something for a person to look at, and what they can do next."""

    need: Need
    work: Work
    why: str
    next: list[Step]
    question: Asked | None = None


class Survey:
    """The needs of some records. `handled` counts the calls in doubt that it leaves out.

    The work that was `asked_for` is never among those.
    """

    def __init__(
        self,
        reader: Reader,
        records: Iterable[Record],
        signals: list[Queued],
        asked_for: str | None = None,
    ) -> None:
        self._reader, self._asked_for = reader, asked_for
        self._known = {record.id: record for record in records}
        self._unread = self._find_unread(signals)
        surveyed = list(self._known.values())
        doubtful = (each for each in surveyed if each.in_doubt or each.blocked_by == "effect")
        above = {id for record in doubtful for id in keys.above(record.id)}
        self._known |= reader.records_by_id([*above - self._known.keys()])
        self._unexpected = self._find_unexpected(signals)
        self._needy: dict[Need, list[Record]] = defaultdict(list)
        self.handled = 0
        for record in surveyed:
            for need in self._needs(record):
                self._needy[need].append(record)

    def counts(self) -> dict[Need, int]:
        """How many have each need."""
        return {need: len(self._needy[need]) for need in get_args(Need) if need in self._needy}

    def items(self, limit: int | None) -> list[Attention]:
        """The newest that have each need."""
        return [
            self._item(need, record)
            for need in self.counts()
            for record in sorted(self._needy[need], key=lambda record: -record.seq)[:limit]
        ]

    def _find_unread(self, signals: list[Queued]) -> dict[str, list[str]]:
        """The signals that work has ended without, by its id. That work joins the survey."""
        names: dict[str, list[str]] = defaultdict(list)
        for signal in signals:
            names[signal.task].append(signal.name)
        found = self._reader.records_by_id([*names.keys() - self._known.keys()])
        self._known |= {id: each for id, each in found.items() if each.ended_ms is not None}
        return {id: sorted(set(each)) for id, each in names.items()}

    def _find_unexpected(self, signals: list[Queued]) -> dict[str, list[str]]:
        latest = {(each.task, each.name): each for each in signals if each.task in self._known}
        names = defaultdict(list)
        for signal in islice(reversed(latest.values()), SCAN_RECORDS_MAX):
            if is_unexpected(self._reader, signal):
                names[signal.task].append(signal.name)
        return names

    def _needs(self, record: Record) -> Iterator[Need]:
        if record.ended_ms is None:
            if record.kind == "question" and not record.stopping:
                yield "question"
            if record.blocked_by == "doubt":
                yield "in_doubt"
            elif record.blocked is not None and not self._is_echo(record):
                yield "blocked"
            if record.id in self._unexpected:
                yield "signal"
            return
        if record.cleanup_error is not None:
            yield "cleanup_failed"
        if self._known.get(record.root, record).retried_as:
            return  # In format 1 a retry was a new run, which has what is left of this one.
        if record.id in self._unread and not awaits_retry(record):
            yield "signal"
        if record.in_doubt and record.id != self._asked_for and self._was_handled(record):
            self.handled += 1
        elif record.in_doubt:
            yield "in_doubt"
        elif _failed_unseen(record) and not _was_turned_away(record):
            yield "failed"

    def _is_echo(self, record: Record) -> bool:
        """Whether the retried work above it is shown in its place."""
        above = filter(None, map(self._known.get, keys.above(record.id)))
        echoes = record.blocked_by == "effect" and record.id != self._asked_for
        return echoes and any(each.blocked == record.blocked for each in above)

    def _was_handled(self, record: Record) -> bool:
        """Whether it raised or timed out, and some code above it was told and went on."""
        if record.ending is None or record.ending.code not in ("error", "timeout") or record.swept:
            return False
        while owner := self._known.get(record.owner or ""):
            if owner.ending is None or record.id not in owner.ending.causes:
                return True
            record = owner
        return False

    def _item(self, need: Need, record: Record) -> Attention:
        reader, work, id = self._reader, work_of(record), record.id
        if need == "question":
            asked = asked_by(record)
            steps = advice.for_question(reader.name, id, asked)
            return Attention(need, work, asked.prompt, steps, asked)
        if need == "signal" and record.ended_ms is not None:
            why = f"it was sent {', '.join(self._unread[id])}, and ended without receiving that"
            if record.delivered in self._unread[id] and record.status != "completed":
                why = (
                    f"it was sent {', '.join(self._unread[id])}, and was aborted in the phase that "
                    f"had taken {record.delivered}: it may have acted on it, so see its calls"
                )
            return Attention(need, work, why, advice.for_unread(reader.name, id))
        if need == "signal":
            why = f"it was sent {', '.join(self._unexpected[id])}, which its code never receives"
            return Attention(need, work, why, advice.for_signal(reader.name, id))
        if record.blocked_by is not None:
            steps = advice.for_block(reader, record, record.blocked_by)
        elif need == "in_doubt":
            steps = advice.for_doubt(reader, record)
        elif need == "failed":
            steps = advice.for_failure(reader, record)
        else:
            steps = [Step("finish its cleanup by hand", advice.command("inspect", reader.name, id))]
        return Attention(need, work, work.reason, steps)


def _failed_unseen(ended: Record) -> bool:
    """An owner sees its child's failure, and either deals with it or fails too."""
    unwanted = ended.abort_reason in (None, "timeout", "budget")
    succeeded = ended.status == "completed" or ended.effect == "certain"
    return ended.owner is None and unwanted and not succeeded


def _was_turned_away(ended: Record) -> bool:
    """Whether it is a submission that a guard blocked, or that `when_busy` rejected, as meant."""
    if ended.ending is None or conversation_of(ended) is None:
        return False
    details = plain(ended.details)
    guarded = isinstance(details, dict) and details.get("reason") == "blocked"
    return guarded or ended.ending.code == "blocked"


def is_unexpected(reader: Reader, signal: Queued) -> bool:
    """Whether the code that was installed when it came could never have received it."""
    events = reader.reader_of(signal.task).events(signal.seq - 1, 1)
    return any(event.detail.endswith(UNEXPECTED) for event in events)


def waiting_for_a_person(reader: Reader, records: Iterable[Record]) -> list[Attention]:
    """The questions, held calls and blocks among some records."""
    return Survey(reader, (each for each in records if each.ended_ms is None), []).items(None)
