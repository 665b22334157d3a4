"""One self-contained HTML page, with no script."""

import os
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

import attrs

from harness.agent import conversation_of
from harness.cli import terminal, views
from harness.cli.attention import Attention
from harness.cli.chat_page import chat_section, request_lanes, request_times
from harness.cli.chats import Chat, chat_of
from harness.cli.markup import Html, extent, tag
from harness.cli.schedule_rows import summary
from harness.cli.text import clip, moment, span
from harness.cli.timeline import Axis
from harness.cli.work import Subject, Work, stored
from harness.define.errors import HarnessError
from harness.journal import Reader
from harness.rules.records import OPENED, RUNS

_DOCTYPE = "<!doctype html><!-- harness inspect -->"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_RUNS_READ = 1000


@attrs.frozen
class _Content:
    view: views.View
    attention: list[Attention]
    rows: list[tuple[Work, views.Facts]]
    restarts: list[tuple[int, bool]]  # When, and whether it followed a crash.
    chats: list[Chat]


def _read(reader: Reader, subject: Subject, limit: int | None) -> _Content:
    view: views.View
    attention, chats = None, {}
    if subject.conversation is not None:
        view = views.conversation(reader, limit, subject.conversation)
        chats[subject.conversation] = view.conversation
        ids = [said.task for said in view.conversation.transcript if said.role == "user"]
    elif subject.id is not None:
        view, ids = views.detail(reader, limit, stored(reader, subject.id)), [subject.id]
    else:
        view = views.overview(reader, limit)
        attention = view.attention
        works = (*view.unfinished, *view.finished, *(item.work for item in attention))
        ids = [work.id.partition("/")[0] for work in works]
    tops = sorted(filter(None, map(reader.record, set(ids))), key=lambda top: top.seq)
    details = [views.detail(reader, limit, top, with_chat=False) for top in tops]
    rows = []
    for detail in details:
        root = stored(reader, detail.work.id.partition("/")[0])
        for work in detail.tree:
            record = stored(reader, work.id)
            rows.append((work, views.facts(reader, record, root, limit)))
            id = conversation_of(record) or "@" + record.id
            if id not in chats and (chat := chat_of(reader, id, limit)):
                chats[id] = chat
    if attention is None:
        attention = [item for detail in details for item in detail.attention]
    runs = pairwise(reader.latest(_RUNS_READ, stream=RUNS))
    restarts = [(now.at_ms, was.detail == OPENED) for was, now in runs if now.detail == OPENED]
    return _Content(view, attention, rows, restarts, list(chats.values()))


def write_page(reader: Reader, subject: Subject, limit: int | None, path: Path) -> None:
    """Write the page for some work, a conversation, or the work on the first screen."""
    with reader.snapshot():
        content = _read(reader, subject, limit)
    try:
        _check_target(reader, path)
        # It has what the journal has, so it is as private as the journal.
        with open(path, "w", encoding="utf-8", opener=lambda p, f: os.open(p, f, 0o600)) as file:
            file.write(_page(content))
    except OSError as error:
        raise HarnessError(f"can't write {path}: {error.strerror}") from error


def _check_target(reader: Reader, path: Path) -> None:
    foreign = f"{path.resolve()}-".startswith(f"{reader.name}-") and path.suffix != ".html"
    if not foreign and path.is_file():
        with path.open("rb") as file:
            foreign = file.read(len(_DOCTYPE)) not in (b"", _DOCTYPE.encode())
    if foreign:
        raise HarnessError(f"{path} is not an earlier page, so it is left alone: name a new file")


def _page(content: _Content) -> str:
    view = content.view
    style = Html(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = Html(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width">'
    )
    name = view.journal.rpartition("/")[2]
    state = terminal.runner_of(view)[0]
    if view.halted is not None:
        state = f"{terminal.HALTS[view.halted.cause]} · {view.halted.next}"
    state += f" · as of {moment(view.now_ms)[:19]}"
    body = tag(
        "body",
        tag("header", tag("h1", name, title=view.journal), tag("p", state)),
        _attention(content.attention),
        _schedules(view) if isinstance(view, views.Overview) else [],
        tag("h2", "Timeline"),
        _timeline(content) if content.rows else tag("p", "There is no work in this journal."),
        *map(chat_section, content.chats),
    )
    head = tag("head", head, tag("title", name), tag("style", style))
    return _DOCTYPE + tag("html", head, body, lang="en")


def _attention(items: list[Attention]) -> Iterator[Html]:
    if items:
        yield tag("h2", "Needs attention")
    for item in items:
        about = f" {terminal.label(item.work)}: {clip(item.why, 600)}"
        yield tag(
            f"div.need.{item.need}",
            tag("span.word", item.need),
            tag("div", tag("b", item.work.id), about),
            [tag("code", str(step)) for step in item.next],
        )


def _schedules(view: views.Overview) -> Iterator[Html]:
    if view.schedules:
        yield tag("h2", "Schedules")
    for row in view.schedules:
        about = tag("div", tag("b", row.name), f" {summary(row)}")
        yield tag("div.need", tag("span.word", row.status), about)
    if more := sum(view.schedule_counts.values()) - len(view.schedules):
        yield tag("p", f"{more:,} more are not shown: add --all")


def _timeline(content: _Content) -> Html:
    rows, now_ms = content.rows, content.view.now_ms
    marks = [ms for work, _ in rows for ms in (work.created_ms, work.ended_ms or now_ms)]
    marks += [event.at_ms for _, facts in rows for event in facts.history]
    marks += request_times(content.chats, {work.id for work, _ in rows})
    first, last = min(marks), max(marks)
    restarts = [each for each in content.restarts if first <= each[0] <= last]
    axis = Axis(marks + [at_ms for at_ms, _ in restarts])
    overlay = [
        tag("div.cut", tag("span", span(end - start)), style=extent(axis, start, end))
        for start, end in axis.cuts
    ]
    for at_ms, crashed in restarts:
        words = tag("span", "restart after a crash" if crashed else "restart", title=moment(at_ms))
        overlay.append(tag("div.restart", words, style=f"left:{axis.place(at_ms):.3f}%"))
    for place in range(0, 100, 20):
        when = f"+{span(axis.time(place) - first)}" if place else moment(first)[:19]
        overlay.append(tag("div.tick", tag("span", when), style=f"left:{place}%"))
    starts: dict[str | None, list[int]] = defaultdict(list)
    for work, _ in rows:
        starts[work.parent].append(work.created_ms)
    lanes, requests = [], request_lanes(content.chats, axis, now_ms)
    for work, facts in rows:
        lanes += [_lane(work, facts, starts[work.id], axis, now_ms), *requests(work)]
    return tag("div.timeline", tag("div.overlay", overlay), lanes)


def _lane(work: Work, facts: views.Facts, starts_ms: list[int], axis: Axis, now_ms: int) -> Html:
    end_ms = work.ended_ms or now_ms
    # A thin bar for its whole life, and a thick one for each stretch of running.
    bars = [tag("i.life", style=extent(axis, work.created_ms, end_ms))]
    since = work.began_ms if work.kind in ("task", "tool") else None
    # Waking up leaves no event, but work that starts a child is running.
    marks = [(at_ms, "began") for at_ms in starts_ms if since is not None and at_ms >= since]
    marks += [(event.at_ms, event.kind) for event in facts.history]
    for at_ms, kind in sorted(marks, key=lambda mark: mark[0]):
        if kind in ("waiting", "retry", "blocked", "doubt", "ended") and since is not None:
            bars.append(tag("i", style=extent(axis, since, at_ms)))
            since = None
        elif kind in ("began", "phase", "reopened") and since is None:
            since = at_ms
    if since is not None:
        bars.append(tag("i", style=extent(axis, since, end_ms)))
    word = "in_doubt" if work.doubt not in (None, "settled") else work.status
    key = "/" + work.id.rpartition("/")[2] if work.depth else work.id
    more = f" (+{work.omitted:,} not shown)" if work.omitted else ""
    indent = f"padding-left:{min(work.depth, 12)}em"
    summary = tag(
        "summary",
        tag("span.name", tag("b", key), f" {terminal.label(work)}{more}", style=indent),
        tag("span.word", word),
        tag("span.took", span(end_ms - work.created_ms)),
        tag("span.bars", bars),
        title=f"{work.id} {terminal.note(work)}",
    )
    history = "\n".join(terminal.event_line(event).plain.strip() for event in facts.history)
    texts = {"Id": work.id, **terminal.sections(work, facts), "History": history}
    terms = [
        tag("dt", name) + tag("dd", clip(text, terminal.VALUE_CHARS_MAX))
        for name, text in texts.items()
    ]
    return tag(f"details.{word}", summary, tag("dl", map(Html, terms)))
