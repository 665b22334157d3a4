"""One self-contained HTML page, with no script. All text goes through `_tag`, which escapes it."""

import html
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

import attrs

from harness.agent import conversation_of
from harness.cli import terminal, views
from harness.cli.chats import Chat, Said, chat_of, costs
from harness.cli.text import clip, inert, moment, span
from harness.cli.timeline import Axis
from harness.cli.work import Subject, Work, stored
from harness.define.errors import HarnessError
from harness.journal import Reader
from harness.rules.records import OPENED, RUNS

_DOCTYPE = "<!doctype html><!-- harness inspect -->"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_RUNS_READ = 1000


class _Html(str):
    """Markup, as opposed to text."""


def _tag(name: str, *children: str | Iterable[str], **attributes: str) -> _Html:
    """An element. `name` can end in classes, as in `div.row.wide`."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    pieces = [p for child in children for p in ([child] if isinstance(child, str) else child)]
    inside = "".join(p if isinstance(p, _Html) else html.escape(inert(p)) for p in pieces)
    given = "".join(f' {key}="{html.escape(inert(value))}"' for key, value in attributes.items())
    return _Html(f"<{name}{given}>{inside}</{name}>")


@attrs.frozen
class _Content:
    view: views.View
    attention: list[views.Attention]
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
            id = conversation_of(record)
            if id and id not in chats and (chat := chat_of(reader, id, limit)):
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
    style = _Html(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = _Html(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width">'
    )
    name = view.journal.rpartition("/")[2]
    state = f"{terminal.RUNNERS[view.runner][0]} · as of {moment(view.now_ms)[:19]}"
    body = _tag(
        "body",
        _tag("header", _tag("h1", name, title=view.journal), _tag("p", state)),
        _attention(content.attention, view.journal),
        _tag("h2", "Timeline"),
        _timeline(content) if content.rows else _tag("p", "There is no work in this journal."),
        *map(_chat, content.chats),
    )
    head = _tag("head", head, _tag("title", name), _tag("style", style))
    return _DOCTYPE + _tag("html", head, body, lang="en")


def _chat(chat: Chat) -> Iterator[_Html]:
    totals = " · ".join(
        text if n == 0 else f"{word} {text}" for n, (word, text) in enumerate(costs(chat))
    )
    yield _tag("h2", f"Conversation {chat.id}, with {chat.agent} ", _tag("small", totals))
    if chat.omitted:
        yield _tag("small", f"{chat.omitted:,} earlier parts are left out: pass --all")
    partial = [Said(0, "model", chat.partial + " ...", "")] if chat.partial else []
    for said in (*chat.transcript, *partial):
        name = [_tag("b", said.name), " "] if said.name else []
        text = _tag("div", name, clip(said.text, terminal.VALUE_CHARS_MAX))
        yield _tag(f"div.said.{said.role}", _tag("span.word", said.role), text)


def _attention(items: list[views.Attention], journal: str) -> Iterator[_Html]:
    if items:
        yield _tag("h2", "Needs attention")
    for item in items:
        why = item.question.prompt if item.question else item.work.reason
        yield _tag(
            f"div.need.{item.need}",
            _tag("span.word", item.need),
            _tag("div", _tag("b", item.work.id), f" {terminal.label(item.work)}: {clip(why, 400)}"),
            _tag("code", terminal.remedy(item, journal)),
        )


def _timeline(content: _Content) -> _Html:
    rows, now_ms = content.rows, content.view.now_ms
    marks = [ms for work, _ in rows for ms in (work.created_ms, work.ended_ms or now_ms)]
    marks += [event.at_ms for _, facts in rows for event in facts.history]
    first, last = min(marks), max(marks)
    restarts = [each for each in content.restarts if first <= each[0] <= last]
    axis = Axis(marks + [at_ms for at_ms, _ in restarts])
    overlay = [
        _tag("div.cut", _tag("span", span(end - start)), style=_extent(axis, start, end))
        for start, end in axis.cuts
    ]
    for at_ms, crashed in restarts:
        words = _tag("span", "restart after a crash" if crashed else "restart", title=moment(at_ms))
        overlay.append(_tag("div.restart", words, style=f"left:{axis.place(at_ms):.3f}%"))
    for place in range(0, 100, 20):
        when = f"+{span(axis.time(place) - first)}" if place else moment(first)[:19]
        overlay.append(_tag("div.tick", _tag("span", when), style=f"left:{place}%"))
    starts: dict[str | None, list[int]] = defaultdict(list)
    for work, _ in rows:
        starts[work.parent].append(work.created_ms)
    lanes = [_lane(work, facts, starts[work.id], axis, now_ms) for work, facts in rows]
    return _tag("div.timeline", _tag("div.overlay", overlay), lanes)


def _extent(axis: Axis, start_ms: int, end_ms: int) -> str:
    left = axis.place(start_ms)
    return f"left:{left:.3f}%;width:{max(0, axis.place(end_ms) - left):.3f}%"


def _lane(work: Work, facts: views.Facts, starts_ms: list[int], axis: Axis, now_ms: int) -> _Html:
    end_ms = work.ended_ms or now_ms
    # A thin bar for its whole life, and a thick one for each stretch of running.
    bars = [_tag("i.life", style=_extent(axis, work.created_ms, end_ms))]
    since = work.began_ms if work.kind in ("task", "tool") else None
    # Waking up leaves no event, but work that starts a child is running.
    marks = [(at_ms, "began") for at_ms in starts_ms if since is not None and at_ms >= since]
    marks += [(event.at_ms, event.kind) for event in facts.history]
    for at_ms, kind in sorted(marks, key=lambda mark: mark[0]):
        if kind in ("waiting", "retry", "blocked") and since is not None:
            bars.append(_tag("i", style=_extent(axis, since, at_ms)))
            since = None
        elif kind in ("began", "phase") and since is None:
            since = at_ms
    if since is not None:
        bars.append(_tag("i", style=_extent(axis, since, end_ms)))
    word = "interrupted" if work.code == "interrupted" else work.status
    key = "/" + work.id.rpartition("/")[2] if work.depth else work.id
    more = f" (+{work.omitted:,} not shown)" if work.omitted else ""
    indent = f"padding-left:{min(work.depth, 12)}em"
    summary = _tag(
        "summary",
        _tag("span.name", _tag("b", key), f" {terminal.label(work)}{more}", style=indent),
        _tag("span.word", word),
        _tag("span.took", span(end_ms - work.created_ms)),
        _tag("span.bars", bars),
        title=f"{work.id} {terminal.note(work)}",
    )
    history = "\n".join(terminal.event_line(event).plain.strip() for event in facts.history)
    texts = {"Id": work.id, **terminal.sections(work, facts), "History": history}
    terms = [
        _tag("dt", name) + _tag("dd", clip(text, terminal.VALUE_CHARS_MAX))
        for name, text in texts.items()
    ]
    return _tag(f"details.{word}", summary, _tag("dl", map(_Html, terms)))
