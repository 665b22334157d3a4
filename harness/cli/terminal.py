"""Views as lines for a terminal or a pipe. All text goes through `line`, which makes it inert."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from harness.agent.entries import item_of, stream_of
from harness.cli.advice import Step, command
from harness.cli.attention import Attention
from harness.cli.chats import Chat, Said, cost_text, costs, news_of, parts_of, request_text
from harness.cli.schedule_rows import ScheduleRow, summary
from harness.cli.text import as_json, clip, inert, moment, one_line, span, with_flags
from harness.cli.views import (
    UNSUCCESSFUL_SCANNED,
    Conversation,
    Detail,
    Facts,
    Fate,
    Listing,
    Overview,
    Restart,
    View,
)
from harness.cli.work import Work, plain
from harness.journal import Event, Reader
from harness.rules.records import RUNS

Lines = Iterator[Text]
VALUE_CHARS_MAX = 4000
_OUTPUT_LINES = 8

_RUNNERS = {
    "running": ("a runner is up", "green"),
    "crashed": ("NO RUNNER: the last one didn't close the journal", "bold red"),
    "closed": ("no runner: closed cleanly", "yellow"),
}
HALTS = {
    "backup": "A BACKUP, which runs nothing yet",
    "moving": "BEING MOVED, so it runs nothing",
    "moved": "MOVED, so it runs nothing",
}
_DOUBTS = {
    "ended": "it ends in doubt",
    "held": "it is held",
    "possible": "if it is unsafe, it is first put in doubt: the original may have made it",
}
_COLOURS = {
    **dict.fromkeys(("completed", "start", "reattach", "user"), "green"),
    **dict.fromkeys(("running", "rerun", "clean_up", "model"), "cyan"),
    **dict.fromkeys(
        ("waiting", "held", "ending", "question", "signal", "aborted", "abandon", "withdraw"),
        "yellow",
    ),
    **dict.fromkeys(("failed", "orphaned", "cleanup_failed", "retire", "expire", "problem"), "red"),
    **dict.fromkeys(("blocked", "block", "in_doubt", "interrupt", "settle"), "magenta"),
}


def open_console(*, stderr: bool = False) -> Console:
    """A console that, under NO_COLOR, doesn't use bold or dim text either."""
    return Console(stderr=stderr, color_system=None if os.environ.get("NO_COLOR") else "auto")


def line(*parts: str | tuple[str, str]) -> Text:
    """One line from pieces of text, each with or without a style."""
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((inert(text).replace("\n", "\\n"), style) for text, style in pairs))


def fit(text: Text) -> Padding:
    """A line that, where it is too long, goes on below at its own indentation."""
    indent = len(text.plain) - len(text.plain.lstrip(" "))
    return Padding(text[indent:], (0, 0, 0, min(indent, 12)), expand=False)


def show(console: Console, lines: Iterable[Text]) -> None:
    """Print lines: folded for a terminal, and whole for a pipe."""
    for text in lines:
        if console.is_terminal and not text.no_wrap and text.cell_len > console.width:
            console.print(fit(text))
        else:
            console.print(text, soft_wrap=True)


def title(text: str, counts: Mapping[Any, int] | None = None) -> Lines:
    """The heading of a section."""
    yield line()
    tally = ", ".join(f"{count:,} {word}" for word, count in (counts or {}).items())
    yield line((text, "bold"), f": {tally}" if tally else "")


def block(text: str, chars_max: int | None, style: str = "", indent: int = 2) -> Lines:
    """Text of many lines, indented so that none of it can pass for a heading."""
    for each in clip(text, chars_max).replace("\r\n", "\n").rstrip("\n").split("\n"):
        yield line(" " * indent, (each, style))


def _word(word: str) -> tuple[str, str]:
    return f"{word:<11} ", _COLOURS.get(word, "")


def timing(work: Work, now_ms: int) -> str:
    """How long work took, or has been there."""
    if work.ended_ms is not None:
        return f"took {span(work.ended_ms - work.created_ms)}"
    due = "" if work.due_ms is None else f", due in {span(work.due_ms - now_ms)}"
    if work.due_ms is not None and work.due_ms <= now_ms:
        due = f", overdue by {span(now_ms - work.due_ms)}"
    return f"{span(now_ms - work.created_ms)} old{due}"


def label(work: Work) -> str:
    """The name of work, with the phase that it is in or failed in."""
    name = work.name or work.kind
    return f"{name}.{work.phase}" if work.phase and work.status != "completed" else name


def note(work: Work) -> str:
    """What else there is to say of work in a few words."""
    code = work.code if work.code not in ("error", "aborted") else None
    notes = [
        "IN DOUBT" if work.doubt == "ended" else "",
        ": ".join(filter(None, (code, one_line(work.reason)))),
        f"attempt {work.attempt}" if work.attempt > 1 and work.status != "waiting" else "",
        "background" if work.background else "",
        f"{work.mapped:,} done" if work.mapped and work.status != "completed" else "",
        f"priority {work.priority}" if work.priority and not work.depth else "",
        f"reopened {'once' if work.round == 1 else f'{work.round:,} times'}" if work.round else "",
        f"retry of {work.retry_of}" if work.retry_of else "",
        f"retried as {work.retried_as}" if work.retried_as else "",
    ]
    if work.status != "completed" and work.details is not None:
        notes.append(one_line(as_json(work.details), 100))
    return "; ".join(filter(None, notes))


def _row(work: Work, now_ms: int, word: str = "", why: str | None = None) -> Text:
    why = note(work) if why is None else why
    when = timing(work, now_ms)
    if work.ended_ms is not None and not work.depth:
        when += f", {span(now_ms - work.ended_ms)} ago"
    return line(
        "  " * (work.depth + 1),
        _word(word or work.status),
        (work.id, "bold"),
        f"  {label(work)}  ",
        (when, "dim"),
        f"  {why}" if why else "",
    )


def _tree(rows: list[Work], now_ms: int) -> Lines:
    for work in rows:
        yield _row(work, now_ms)
        inside = "  " * (work.depth + 2)
        if work.ended_ms is None and work.last_output:
            yield line(inside, (f"| {work.last_output}", "dim"))
        if work.omitted:
            counts = {"completed": work.folded, "more": work.omitted - work.folded}
            tally = " and ".join(f"{count:,} {word}" for word, count in counts.items() if count)
            yield line(inside, (f"({tally} below it)", "dim"))


def _steps(steps: Iterable[Step], indent: str = "    ") -> Lines:
    for step in steps:
        text = line(indent, (str(step), "dim"))
        text.no_wrap = step.command is not None  # Folding it would break it for pasting.
        yield text


def attention(items: list[Attention], now_ms: int) -> Lines:
    """Each item, with why it needs a person and what they can do."""
    for item in items:
        yield _row(item.work, now_ms, item.need, "")
        yield line("    ", one_line(item.why, 600))
        yield from _steps(item.next)


def _more(complete: bool) -> Lines:
    if not complete:
        yield line("  ", ("(there is more: raise --limit, or pass --all)", "dim"))


def runner_of(view: View) -> tuple[str, str]:
    """Whether anything runs the journal, and the style for that."""
    if view.runner == "closed" and "://" in view.journal:
        return "no worker holds it: one takes it up whenever work is due", "yellow"
    return _RUNNERS[view.runner]


def heading(view: View) -> Lines:
    """The start of every view."""
    if view.halted is None:
        yield line((view.journal, "bold"), "  ", runner_of(view))
    else:
        yield line((view.journal, "bold"), "  ", (HALTS[view.halted.cause], "bold red"))
        yield from _steps([view.halted.next], "  ")


def overview(view: Overview) -> Lines:
    """The first screen."""
    yield from heading(view)
    if view.queued_commands:
        yield line((f"commands that wait for a runner: {view.queued_commands:,}", "yellow"))
    needs = "Needs attention" if view.attention else "Nothing needs attention"
    yield from title(needs, view.attention_counts)
    yield from attention(view.attention, view.now_ms)
    yield from _more(len(view.attention) == sum(view.attention_counts.values()))
    if view.handled_doubts:
        handled = f"{view.handled_doubts:,} more in doubt, with errors that their callers handled"
        listed = command("inspect", view.journal, None, "--status", "in_doubt")
        yield from _steps([Step(handled, listed)], "  ")
    if not view.scanned_all:
        unread = f"(only the latest {UNSUCCESSFUL_SCANNED:,} failures were read: pass --all)"
        yield line("  ", (unread, "dim"))
    unfinished = "Unfinished" if view.unfinished else "Nothing is unfinished"
    yield from title(unfinished, view.unfinished_counts)
    if view.unsafe_in_flight and view.runner != "running":
        doubts = f"{view.unsafe_in_flight:,} will be in doubt at the next start"
        yield from _steps(
            [Step(doubts, command("inspect", view.journal, None, "--if-restarted"))], "  "
        )
    yield from _tree(view.unfinished, view.now_ms)
    yield from _more(view.complete)
    if view.schedules:
        yield from title("Schedules", view.schedule_counts)
        for row in view.schedules:
            yield _schedule(row)
        yield from _more(len(view.schedules) == sum(view.schedule_counts.values()))
    if view.finished:
        yield from title("Latest finished")
        yield from _tree(view.finished, view.now_ms)
    if view.conversations:
        yield from title("Latest conversations")
        yield from (line("  ", id) for id in view.conversations)


def listing(view: Listing) -> Lines:
    """The rows that passed the filters."""
    yield from heading(view)
    yield from title("Matching work, newest first" if view.work else "No work matches")
    yield from (_row(work, view.now_ms) for work in view.work)
    yield from _more(view.complete)


def progress(view: Detail) -> Lines:
    """The tree of one piece of work, and what in it waits for a person."""
    yield from attention([it for it in view.attention if it.work.ended_ms is None], view.now_ms)
    yield from _tree(view.tree, view.now_ms)
    if view.record.output:
        yield from title("Output")
        yield from block("\n".join(view.record.output.splitlines()[-_OUTPUT_LINES:]), 1000)
    if chat := view.conversation:
        yield from title(f"Conversation {chat.id}")
        yield line("  ", (cost_text(chat.cost), "dim"))
        yield from block("\n".join(chat.partial.splitlines()[-_OUTPUT_LINES:]), 1000)


def event_line(event: Event, *, named: bool = False) -> Text:
    """One event, and with `named` also whose it is."""
    whose = f"{event.task or event.stream}  " if named else ""
    detail = one_line(event.detail, 400)
    return line("  ", (moment(event.at_ms), "dim"), f"  {whose}{event.kind}  {detail}".rstrip())


def happening(event: Event, reader: Reader) -> Lines:
    """An event as it is followed: with its output, or what it says."""
    if event.stream is not None:
        if event.stream.startswith(stream_of("")):
            for said in parts_of(item_of(event)):
                yield from _said(said, VALUE_CHARS_MAX)
        elif event.stream == RUNS:
            yield event_line(event, named=True)
    elif event.kind == "output":
        for text in event.detail.splitlines():
            yield line("  ", (moment(event.at_ms), "dim"), f"  {event.task}  | {text}")
    else:
        if event.kind == "details" and (record := reader.record(event.task)):
            event = replace(event, detail=as_json(plain(record.details)))
        yield event_line(event, named=True)


def _said(said: Said, chars_max: int | None) -> Lines:
    name = f"{said.name}  " if said.name else ""
    first, _, rest = clip(said.text, chars_max).strip().partition("\n")
    yield line("  ", _word(said.role), (name, "bold"), first.removesuffix("\r"))
    yield from block(rest, None, indent=14) if rest else ()


def _chat(chat: Chat, chars_max: int | None) -> Lines:
    yield from title(f"Conversation {chat.id}, with {chat.agent or 'no agent yet'}")
    yield from _more(not chat.omitted)
    for said in chat.transcript:
        yield from _said(said, chars_max)
    if chat.partial:
        yield from _said(Said(0, "model", chat.partial + " ...", ""), chars_max)
    yield from title("Requests") if chat.requests else ()
    for request in chat.requests:
        yield line("  ", (moment(request.at_ms), "dim"), "  ", request_text(request))
        for label, text in news_of(request):
            yield from block(f"{label}: {text}", chars_max, indent=4)
    yield line()
    yield from (line("  ", _word(label), text) for label, text in costs(chat))


def conversation(view: Conversation, chars_max: int | None) -> Lines:
    """One conversation."""
    yield from heading(view)
    yield from _chat(view.conversation, chars_max)


def detail(view: Detail, chars_max: int | None) -> Lines:
    """One piece of work."""
    yield from heading(view)
    if view.attention:
        yield from title("Needs attention")
        yield from attention(view.attention, view.now_ms)
    yield from title("Work")
    yield from _tree(view.tree, view.now_ms)
    yield from _more(view.complete)
    waiting = {"Signals not yet received": _value(view.signals)} if view.signals else {}
    for name, text in (sections(view.work, view.record) | waiting).items():
        yield from title(name)
        yield from block(text, chars_max)
    if view.conversation:
        yield from _chat(view.conversation, chars_max)
    history = view.record.history
    yield from title("History")
    yield from _more(not history or not history[0].previous)
    yield from map(event_line, history)


def sections(work: Work, facts: Facts) -> dict[str, str]:
    """The values that a record has, as text under their headings."""
    values = {
        "Arguments": facts.input or None,
        "State": facts.state,
        "Metadata": facts.metadata,
        "Details": work.details,
        "Live streams": work.streams or None,
        "Result": facts.result,
    }
    texts = {name: _value(value) for name, value in values.items() if value is not None}
    texts |= {"Output": facts.output, "Reason": work.reason, "Exception": work.exception or ""}
    texts |= {"Traceback": facts.traceback, "Idempotency key": facts.idempotency_key}
    return {name: text for name, text in texts.items() if text}


def _value(value: Any) -> str:
    compact = as_json(value)
    return compact if len(compact) < 76 else as_json(value, indent=2)


def _fate(fate: Fate, now_ms: int, limit: int | None) -> Lines:
    blocked = (
        f"; then blocked: {fate.blocked}" if not fate.why.startswith(fate.blocked or "") else ""
    )
    doubt = f"; {_DOUBTS[fate.doubt]}" if fate.doubt in _DOUBTS and not fate.blocked else ""
    yield _row(fate.work, now_ms, fate.action, with_flags(fate.why + blocked) + doubt)
    yield from _steps(fate.next)
    shown = fate.reattaches[:limit]
    for child in shown:
        kept = "its outcome is kept" if child.ended_ms is not None else "unfinished"
        yield line("    ", _word("reattach"), f"{child.id}  {label(child)}  {child.status}: {kept}")
    if left := len(fate.reattaches) - len(shown):
        yield line("    ", _word("reattach"), f"{left:,} more")


def restart(view: Restart, limit: int | None) -> Lines:
    """What a restart would do, with at most `limit` records for each action."""
    yield from heading(view)
    if view.queued_commands:
        unseen = f"commands that wait, and may change this plan: {view.queued_commands:,}"
        yield line((f"{unseen} (`harness withdraw` lists them)", "yellow"))
    start = "A restart after a crash" if view.crashed else "A restart"
    start = start if view.halted is None else "The first start that is allowed"
    firing = [fate for fate in view.schedules if fate.firings]
    idle = not (view.decisions or firing)
    yield from title(f"{start} has nothing to do" if idle else start, view.counts)
    seen = dict.fromkeys(view.counts, 0)
    for fate in view.decisions:
        seen[fate.action] += 1
        if limit is None or seen[fate.action] <= limit:
            yield from _fate(fate, view.now_ms, limit)
    yield from _more(limit is None or max(seen.values(), default=0) <= limit)
    if view.schedules:
        yield from title("Schedules")
        for each in [*firing, *(fate for fate in view.schedules if not fate.firings)][:limit]:
            yield _schedule(each.schedule)
            for id in each.firings[:limit]:
                yield line("    ", ("fires", "dim"), "  ", id)
        most = max(len(view.schedules), *(len(each.firings) for each in view.schedules))
        yield from _more(limit is None or most <= limit)


def _schedule(row: ScheduleRow) -> Text:
    return line("  ", (row.status, "dim"), "  ", (row.name, "bold"), "  ", summary(row))


def journals(rows: list[dict[str, Any]]) -> Lines:
    """The journals of a database, as a table."""
    yield line(f"{len(rows):,} journals: add `?journal=NAME` to the URL to see one")
    table = [[key.removesuffix("_ms") for key in row] for row in rows[:1]]
    for row in rows:
        shown = {key: moment(v) if v and key.endswith("_ms") else v for key, v in row.items()}
        table.append(["-" if value is None else str(value) for value in shown.values()])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield line("  ", "  ".join(map(str.ljust, cells, widths)).rstrip())
