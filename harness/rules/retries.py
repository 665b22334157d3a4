"""Running failed work again in place.

`plan_retry` marks the finished tree, and `reopen` acts on the marks of one record:

- `redo`: it is reopened when its owner's rerun asks for its key, for the "same" work or for "any".
- `reopens`: the children that no rerun will ask for, which are reopened as it begins again.
- `undone`: a handler undid what it did, so it starts over, in a new `era` of keys.
- `unaccounted`: it has had an effect, and no rerun has asked for it yet. While the retried work is
  `accounting` for any such, no unsafe call begins below it, since that might be the same one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.errors import HarnessError
from harness.rules import keys, transitions
from harness.rules.doubt import INTERRUPTED
from harness.rules.loading import definition_of
from harness.rules.records import NULL, Doubt, Ending, Record, Wait

Twin = tuple[str | None, int, str, bytes] | None
"""A call by its parent, that one's visit, its name and its arguments, whatever its key."""


class Consent(Struct, frozen=True):
    """What an operator has said, as the options of `retry`."""

    repeat_interrupted: bool = False
    repeat_compensated: bool | None = None
    ignore_unaccounted: bool = False
    ignore_restore: bool = False

    @property
    def ignores(self) -> bool:
        """Whether it lifts some suspicion, which unfinished work can be under too."""
        return self.ignore_unaccounted or self.ignore_restore


class _Tree:
    def __init__(
        self, below: Iterable[Record], definitions: Mapping[str, Definition], told: Consent | None
    ) -> None:
        self.definitions, self.told = definitions, told
        self.children: dict[str | None, list[Record]] = defaultdict(list)
        self.doubts_below: dict[str, list[Record]] = defaultdict(list)  # Those of handlers.
        for record in below:
            if record.space == "body":  # Hooks and handlers have new keys each time.
                self.children[record.parent].append(record)
            if keys.OF_HANDLER in record.id and self.effect_of(record) == "possible":
                for id in keys.above(record.id):
                    self.doubts_below[id].append(record)

    def started_by(self, record: Record) -> list[Record]:
        return [child for child in self.children[record.id] if child.owner_visit >= record.era]

    def within(self, record: Record) -> Iterator[Record]:
        yield record
        for child in self.started_by(record):
            yield from self.within(child)

    def effect_of(self, record: Record) -> str:
        if record.effect != "unrecorded":
            return record.effect
        definition = definition_of(record, self.definitions)
        if definition is not None and not definition.has_effect:
            return "none"
        return "certain" if record.status == "completed" else "possible"

    def acted(self, record: Record) -> bool:
        """Whether it has had an effect, or may have, or may yet as background work."""
        if record.ended_ms is None or record.used_key or record.forgot in ("effects", "needed"):
            return True
        return self.effect_of(record) in ("possible", "certain")

    def plan(self, record: Record) -> list[Record]:
        """The marked copies of a record that is to be run again, first, and of those below it."""
        told, definition = self.told or Consent(), definition_of(record, self.definitions)
        _check_resumable(record)
        effect = self.effect_of(record)
        if effect == "possible" and told.repeat_interrupted:
            effect = "waived"
        elif effect == "possible" and not getattr(definition, "reconciler", None):
            raise _in_doubt(record)
        if not told.repeat_interrupted:
            self._check_handler(record)
        undone = self._was_undone(record, told.repeat_compensated, definition)
        if undone and record.compensated and not told.repeat_interrupted:
            # A handler can't have been sure of undoing these, and they would get new keys.
            for each in self.within(record):
                self._check_handler(each)
                if each is not record and self.effect_of(each) == "possible":
                    raise _in_doubt(each)
        # Its handler is owed again, unless that had nothing to undo and didn't fail.
        settled = record.compensated and told.repeat_compensated is None
        settled = settled and record.cleanup_error is None
        marked = replace(record, effect=effect, undone=undone, compensated=settled)
        if undone or effect == "certain":
            return [marked]
        return self.plan_below(marked)

    def _check_handler(self, record: Record) -> None:
        """Nobody knows what a handler has undone while its call is in doubt, and it may rerun."""
        for call in self.doubts_below.get(record.id, ()):
            if call.id.startswith(f"{record.id}/{keys.key_space('abort', record.round)}"):
                raise _in_doubt(call)

    def _was_undone(self, record: Record, told: bool | None, definition: Definition | None) -> bool:
        if not record.compensated or (definition and definition.keeps_own_record):
            return record.undone and told is not False
        stakes = [
            each.id
            for each in self.within(record)
            if self.acted(each)
            or each.forgot != "nothing"
            or (each.status == "completed" and self._may_write(each))
        ]
        # Only a person knows what a handler undid. A wrong guess charges twice, or not at all.
        if stakes and told is None:
            more = f" and {len(stakes) - 3:,} more" if len(stakes) > 3 else ""
            how = ", and failed, so first finish by hand any undoing that it began"
            raise HarnessError(
                f"the abort handler of {record.id} ran after {', '.join(stakes[:3])}{more}"
                f"{how if record.cleanup_error else ''}: say "
                "whether it undid that. With `repeat_compensated=True` the work starts over and "
                "makes all its calls again, and with `repeat_compensated=False` it goes on"
            )
        return bool(told)

    def _may_write(self, record: Record) -> bool:
        definition = definition_of(record, self.definitions)
        writes = record.has_code or record.kind == "send"
        return writes and not (definition and definition.read_only)

    def plan_below(self, record: Record) -> list[Record]:
        """`record` with its `reopens`, and then the marked copies of those below it."""
        marked, reopens = [], []
        again = self._to_redo(record)
        for child in self.started_by(record):
            by_key = child.owner_visit == record.visit and child.kind != "request"
            planned = [replace(child, redo=None)]
            acted = (by_key or child.id in again) and any(map(self.acted, self.within(child)))
            if child.id in again and (redone := self._plan_child(child)):
                spent = acted and not redone[0].undone and self._acted_in(child, redone[0])
                planned = [replace(redone[0], redo="same" if spent else "any"), *redone[1:]]
                acted = spent
                reopens += [] if by_key else [child.id]
            if by_key:
                planned[0] = replace(planned[0], unaccounted=acted)
            if by_key or child.id in again:
                marked += planned if planned[0] != child else planned[1:]
        # A failure that doesn't come again won't cancel the same waits.
        lost = tuple(each for each in record.lost if each[1] not in again)
        heard = "" if record.heard in again else record.heard
        return [replace(record, reopens=tuple(reopens), lost=lost, heard=heard), *marked]

    def _acted_in(self, child: Record, marked: Record) -> bool:
        below = (each for each in self.within(child) if each is not child)
        return self.acted(marked) or any(map(self.acted, below))

    def _plan_child(self, child: Record) -> list[Record]:
        try:
            return self.plan(child)
        except HarnessError:
            if self.told is not None:
                raise
            return []  # There is nobody to ask, so its failure stands.

    def _to_redo(self, record: Record) -> set[str]:
        """The children that its failure cut short, and those whose failure it may have ended with.

        A failure that the code went on from stands, or the rerun would take another branch.
        """
        definition, children = definition_of(record, self.definitions), self.started_by(record)
        if definition is not None and definition.keeps_own_record:
            return set()
        ending = record.doubt.ending if record.doubt else record.ending
        causes = {*(ending.causes if ending else ()), *record.reopens}
        joined = set(_joined_ids(record))
        policy = record.wait.policy if record.wait else record.joined
        if policy == "any" and any(c.id in joined and c.status == "completed" for c in children):
            joined = set()
        if causes & joined:
            causes |= {c.id for c in children if c.id in joined and not _was_called_off(c)}
        last_start = max((child.seq for child in children if child.kind != "request"), default=0)
        went_on = bool(record.lost) or record.heard not in ("", *causes)

        def is_redone(child: Record) -> bool:
            current = child.owner_visit == record.visit
            if child.id in causes or (child.redo is not None and current):
                return True
            if child.redo is not None:  # An earlier retry went on without it.
                return False
            seen = child.has_code and (current or child.id in joined) and not _was_called_off(child)
            unheard = current and not went_on and child.effect != "unrecorded"
            return child.swept or (seen and (unheard or child.end_seq > last_start))

        return {
            child.id
            for child in children
            if child.ended_ms is not None and child.status != "completed" and not child.background
            if is_redone(child)
        }


def _in_doubt(record: Record) -> HarnessError:
    return HarnessError(
        f"{record.id} is in doubt, and may have had its effect: find out and `settle` it, or order "
        "a repeat with `repeat_interrupted`"
    )


def awaits_retry(record: Record) -> bool:
    """Whether work that is stopping has failed, as against having succeeded or been called off."""
    succeeded = record.ending is not None and record.ending.status == "completed"
    return not (succeeded or record.retried_as or record.abort_reason in ("requested", "leftover"))


def _was_called_off(record: Record) -> bool:
    return record.abort_reason in ("requested", "leftover") and not record.swept


def _joined_ids(record: Record) -> tuple[str, ...]:
    if record.joined is not None and record.has_code:
        return tuple(msgspec.json.decode(record.delivery))
    return record.wait.ids if record.wait else ()


def _check_resumable(record: Record) -> None:
    if record.retried_as is not None:
        raise HarnessError(f"{record.id} was retried as {record.retried_as}: retry that one")
    if record.forgot == "needed":
        raise HarnessError(
            f"work that {record.id} started has been deleted, and a retry would run it again: "
            "start new work for what is left"
        )
    failed_in_phase = record.ending is not None and record.ending.code == "error"
    in_format_1 = record.effect == "unrecorded" and record.wait is None
    if in_format_1 and record.kind == "task" and record.visit and not failed_in_phase:
        raise HarnessError(
            f"{record.id} was stopped by Harness 0.1, which didn't keep what it was waiting for: "
            "start new work for what is left"
        )


def plan_retry(
    top: Record, below: Iterable[Record], definitions: Mapping[str, Definition], told: Consent
) -> list[Record]:
    """The marked copies of `top`, first, and of what is below it. Raises if it needs consent."""
    if top.owner is not None:
        raise HarnessError(
            f"{top.id} is nested work: retry {top.root}, which started it, if that has failed, "
            f"and otherwise start {top.name} anew with the arguments that `inspect` shows"
        )
    if top.ended_ms is None or top.status == "completed":
        raise HarnessError(
            f"{top.id} is {top.status}: only work that has failed, or was aborted, can be retried"
        )
    return _with_account(_Tree(below, definitions, told).plan(top))


def plan_repeat(
    call: Record, below: Iterable[Record], definitions: Mapping[str, Definition]
) -> list[Record]:
    """As `plan_retry`, for a call in doubt that is to begin again."""
    return _with_account(_Tree(below, definitions, None).plan_below(call))


def _with_account(marked: list[Record]) -> list[Record]:
    return [replace(marked[0], accounting=True), *marked[1:]]


def reopen(record: Record, now_ms: int) -> Record:
    """Make a marked record unfinished again, where it had got to."""
    span_ms, wait = record.timeout_ms, record.wait if record.attempt == 1 else None
    if wait is not None and wait.span_ms and record.abort_reason is None:  # It had run out.
        wait = replace(wait, until_ms=now_ms + wait.span_ms)
    if record.joined is not None and not set(record.reopens).isdisjoint(_joined_ids(record)):
        wait = Wait(ids=_joined_ids(record), policy=record.joined)
    kept = {name: getattr(record, name) for name in _KEPT}
    opened = Record(
        **kept,
        deadline_ms=None if span_ms is None else now_ms + span_ms,
        wait=wait,
        round=record.round + 1,
        reopened=record.has_code,
        rerun=record.has_code,
    )
    if record.undone:
        return _start_over(opened, record)
    if record.effect == "certain":
        return transitions.conclude(opened, Ending("completed", record.found), "certain")
    opened = replace(opened, reopens=record.reopens)
    if record.effect == "possible":  # It goes on from its doubt, so it isn't vetted again.
        doubt = Doubt(INTERRUPTED)
        return replace(opened, effect="possible", doubt=doubt, state=record.state, reopened=False)
    if record.kind == "task":
        return replace(opened, **{name: getattr(record, name) for name in _CHECKPOINT})
    return replace(opened, state=record.state)  # For its handler, should it not begin again.


_KEPT = (
    *("seq", "id", "kind", "name", "input", "created_ms", "input_version", "last_event"),
    *("owner_visit", "priority", "unhooked", "vouched", "space", "by_model", "inline"),
    *("suspected", "concurrent", "heard", "used_key", "compensated"),
    *("timeout_ms", "salt", "metadata", "began_ms", "output", "streams", "visit", "era", "lost"),
    *("background", "accounting", "published", "retry_of", "place", "forgot", "apart"),
)
_CHECKPOINT = (
    *("version", "state", "phase", "delivery", "delivered", "delivered_key", "joined"),
    *("large", "position", "exclusive", "holds"),
)


def _start_over(opened: Record, old: Record) -> Record:
    opened = replace(opened, wait=None, state=NULL, lost=(), heard="", used_key=False)
    return replace(opened, visit=old.visit + 1, era=old.visit + 1, compensated=True)


def supersede(old: Record, new: Record) -> Record:
    """Other work under the key of a call that had no effect. Its history goes on."""
    return replace(
        new,
        seq=old.seq,
        created_ms=old.created_ms,
        last_event=old.last_event,
        streams=old.streams,
        visit=old.visit + 1,
        era=old.visit + 1,
        round=old.round + 1,
        apart=old.apart,
    )


def reopened_below(record: Record) -> Record:
    """Its `reopens` have been reopened."""
    return replace(record, reopens=())


def twin_of(call: Record) -> Twin:
    """What a new call would be in `nested_effects`. One that is only run again is in none."""
    if call.reopened or call.began_ms is not None:
        return None
    return (call.parent, call.owner_visit, call.name, bytes(call.input))


def nested_effects(top: Record, below: list[Record]) -> dict[Twin, str]:
    """The effects inside completed work, each as the code around that work would make it.

    Such work gives its stored result, so a call that mended code has moved out of it looks new.
    """
    known, found = {each.id: each for each in (top, *below)}, dict[Twin, str]()
    for call in below if not top.repeats else ():  # A repeat has the code that it had.
        if not (call.effect == "certain" or call.used_key) or call.space != "body":
            continue
        for outer in filter(None, map(known.get, keys.above(call.id))):
            owner = known.get(outer.parent or "")
            retried = owner and (owner.rerun or owner.redo) and outer.owner_visit == owner.visit
            if retried and outer.status == "completed":
                found[outer.parent, outer.owner_visit, call.name, bytes(call.input)] = call.id
    return found


def account_for(record: Record) -> Record:
    """A rerun has asked for it."""
    return replace(record, unaccounted=False)


def close_account(record: Record) -> Record:
    """No effect below it is unaccounted for any more."""
    record = transitions.unblock(record) if record.blocked_by == "effect" else record
    return replace(record, accounting=False)
