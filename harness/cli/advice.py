"""What a person can do next about some work, as commands that are safe to paste.

No command here repeats a call in doubt. Where one needs a value, its placeholder isn't JSON, so
pasting it as it is decides nothing.
"""

import os
import shlex
from itertools import islice
from typing import assert_never

from msgspec import Struct

from harness.cli.text import as_json, one_line
from harness.cli.work import SCAN_RECORDS_MAX
from harness.define.errors import HarnessError
from harness.journal import Reader, Record
from harness.rules import keys
from harness.rules.doubt import KEY_IN_DOUBT, RECONCILE_FAILED, is_of_restore
from harness.rules.failures import WRONG_LOOP
from harness.rules.records import Asked, Blocker
from harness.rules.retries import Consent, plan_retry

_IDS_NAMED_MAX = 3
_LOOK_AGAIN = "or, to have `reconcile` look again"
_IN_DOUBT = "--status", "in_doubt"


class Step(Struct):
    """A command, and when it is the right one. Some steps are taken elsewhere, and have none."""

    when: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.when}: {self.command}" if self.command else self.when


def command(verb: str, journal: str, id: str | None = None, *more: str) -> str:
    """A command line for a journal. `more` are options with their values, or else arguments."""
    if (nearby := journal.removeprefix(os.getcwd() + os.sep))[:1].isalnum():
        journal = nearby
    words = [*([] if id is None else [id]), *more]
    if id is not None and id.startswith("-"):
        words = [*more, "--", id] if more and more[0].startswith("-") else ["--", *words]
    return shlex.join(["harness", verb, journal, *words])


def for_question(journal: str, id: str, question: Asked) -> list[Step]:
    """How to answer it."""
    if question.secret:
        return [Step("a secret: only the runner's own `h.answer` takes it")]
    schema = question.schema
    shapes = {"boolean": "true or false", "string": "'\"TEXT\"'", "integer": "a whole number"}
    listed = choices if isinstance(choices := schema.get("enum"), list) else []
    shape = " or ".join(shlex.quote(as_json(each)) for each in listed)
    shape = shape or shapes.get(str(schema.get("type"))) or f"JSON that fits {as_json(schema)}"
    answer = command("answer", journal, id, "ANSWER")
    return [Step(f"with {one_line(shape, 400)} as ANSWER", answer)]


def for_doubt(reader: Reader, record: Record) -> list[Step]:
    """How to settle a call."""
    journal, id = reader.name, record.id
    root = record if record.parent is None else reader.record(record.root) or record
    look = Step(f"look for its effect: its idempotency key is {record.idempotency_key(root)}")
    if root.retry_of:  # In format 1, the earlier run may have used another key.
        look = Step("look for its effect, and that of", command("inspect", journal, root.retry_of))
    with_result = command("settle", journal, id, "--result", "JSON")
    steps = [
        look,
        Step("if it had one, with its result as JSON", with_result),
        Step("if it had none", command("settle", journal, id, "--no-effect")),
    ]
    if record.blocked_by == "doubt" and record.doubt and record.doubt.tries:
        steps.append(Step(_LOOK_AGAIN, command("retry", journal, id)))
    if record.doubt and is_of_restore(record.doubt):
        when = f"or, only if the original made none of the calls that are ahead of {root.id}"
        steps.append(Step(when, command("retry", journal, root.id, "--ignore-restore")))
    return steps


def for_block(reader: Reader, record: Record, blocker: Blocker) -> list[Step]:
    """How to let blocked work go on."""
    journal, id = reader.name, record.id
    if record.handler and record.stopping:
        give_up = Step("or give up its abort handler", command("abort", journal, id, "--force"))
    else:
        when = "or give it up, but not its handler" if record.handler else "or give it up"
        give_up = Step(when, command("abort", journal, id))
    match blocker:
        case "code":
            check = command("inspect", journal, id, "--app", "MODULE")
            return [Step("deploy the code that it needs, and check that first", check), give_up]
        case "rerun" if (record.blocked or "").startswith(WRONG_LOOP):
            return [Step("start the runner again on its earlier event loop"), give_up]
        case "rerun" if KEY_IN_DOUBT in (record.blocked or ""):
            when = "only if the original did the same work in each position, or none"
            go_on = command("retry", journal, record.root, "--ignore-unaccounted")
            return [Step(when, go_on), give_up]
        case "rerun":
            calls = command("inspect", journal, id)
            return [Step("deploy code that makes the calls that are stored", calls), give_up]
        case "signal":
            drop = Step("or drop the signal for good", command("discard", journal, id))
            return [
                Step("deploy code that reads the signal", command("inspect", journal, id)),
                drop,
            ]
        case "doubt":
            return for_doubt(reader, record)
        case "effect":
            top = _retried_top(reader, record)
            look = command("inspect", journal, top)
            go_on = command("retry", journal, top, "--ignore-unaccounted")
            return [
                Step("deploy code that asks for the earlier call", look),
                Step("or, only if the new call is meant as well as that one", go_on),
            ]
        case _:
            assert_never(blocker)


def _retried_top(reader: Reader, blocked: Record) -> str:
    """An effect blocks both a call and the retried work above it, which is what to act on."""
    above = reader.records_by_id([*keys.above(blocked.id)]).values()
    return min((each.id for each in above if each.blocked == blocked.blocked), default=blocked.id)


def for_signal(journal: str, id: str) -> list[Step]:
    """What to do about a signal that no code expected."""
    return [
        Step("deploy code that receives it, since it is kept"),
        Step("or, if its name is a mistake", command("send", journal, id, "SIGNAL", "JSON")),
    ]


def for_unread(journal: str, id: str) -> list[Step]:
    """What to do about signals that came too late."""
    return [
        Step("see what it was sent, and act on that", command("inspect", journal, id)),
        Step("then take it off this list", command("discard", journal, id)),
    ]


def for_failure(reader: Reader, top: Record) -> list[Step]:
    """How to retry failed work, by what the retry's own plan would ask first."""
    journal, id = reader.name, top.id
    listing, retry = command("inspect", journal, id, *_IN_DOUBT), command("retry", journal, id)
    below = list(islice(reader.below(id), SCAN_RECORDS_MAX))
    if len(below) == SCAN_RECORDS_MAX:  # Too large to plan here. The retry asks for itself.
        first = Step("first settle any calls that this lists", listing)
        return [first, Step("then, once the cause is mended", retry)]
    try:
        marked = plan_retry(top, below, {}, Consent(True, repeat_compensated=False))
    except HarnessError as refusal:
        return [Step(str(refusal))]
    waived = {each.id for each in marked if each.effect == "waived"}
    # Starting over makes every call again, even one whose failure the code had gone on from.
    may_start_over = _asks_about_handlers(top, below)
    waived |= {each.id for each in below if keys.OF_HANDLER in each.id}
    if doubts := [it.id for it in below if it.in_doubt and (may_start_over or it.id in waived)]:
        more = len(doubts) - _IDS_NAMED_MAX
        named = ", ".join(doubts[:_IDS_NAMED_MAX]) + (f" and {more:,} more" if more > 0 else "")
        steps = [Step(f"before a retry, settle {named}", listing)]
        if not may_start_over and all(each.id not in doubts or _reconciles(each) for each in below):
            steps.append(Step(_LOOK_AGAIN, retry))
        return steps
    unrecorded = (it for it in (top, *below) if it.kind == "tool" and it.effect == "unrecorded")
    unknown = [
        it.id
        for it in unrecorded
        if it.status != "completed" and (may_start_over or it.id in waived)
    ]
    steps = [step for each in unknown[:_IDS_NAMED_MAX] for step in _for_unrecorded(journal, each)]
    if may_start_over:
        if any(each.cleanup_error and each.compensated for each in (top, *below)):
            steps.append(Step("an abort handler failed: first finish any undoing that it began"))
        return steps + [
            Step(when, command("retry", journal, id, flag))
            for when, flag in (
                ("if an abort handler undid its calls, to start over", "--repeat-compensated"),
                ("if none did, to go on", "--reuse-compensated"),
            )
        ]
    return [*steps, Step("once the cause is mended", retry)]


def _for_unrecorded(journal: str, id: str) -> list[Step]:
    """Only its code says whether a call that failed in format 1 was unsafe."""
    with_result = command("settle", journal, id, "--result", "JSON")
    return [
        Step(f"{id} failed under 0.1: if its tool is unsafe, settle it before a retry or a prune"),
        Step("if it had an effect, with its result as JSON", with_result),
        Step("if it had none", command("settle", journal, id, "--no-effect")),
    ]


def _reconciles(ended: Record) -> bool:
    """Whether its tool had a `reconcile`. If that is gone, a retry is refused."""
    reopens = keys.OF_HANDLER not in ended.id
    return reopens and ended.ending is not None and RECONCILE_FAILED in ended.ending.message


def _asks_about_handlers(top: Record, below: list[Record]) -> bool:
    try:
        plan_retry(top, below, {}, Consent(repeat_interrupted=True))
    except HarnessError:
        return True
    return False
