"""Conversations on the HTML page: their transcripts, and their requests on the timeline."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

import msgspec

from harness.cli.chats import Chat, ModelRequest, Said, costs, news_of, request_text
from harness.cli.markup import Html, extent, tag
from harness.cli.terminal import VALUE_CHARS_MAX
from harness.cli.text import clip, span
from harness.cli.timeline import Axis
from harness.cli.work import Work

_TONES = {"open": "running", "reply": "completed", "summary": "completed", "cut_off": "interrupted"}


def chat_section(chat: Chat) -> Iterator[Html]:
    """A conversation's cost and transcript, and the tools that its model was offered."""
    totals = " · ".join(
        text if n == 0 else f"{word} {text}" for n, (word, text) in enumerate(costs(chat))
    )
    yield tag("h2", f"Conversation {chat.id}, with {chat.agent} ", tag("small", totals))
    if chat.omitted:
        yield tag("small", f"{chat.omitted:,} earlier parts are left out: pass --all")
    partial = [Said(0, "model", chat.partial + " ...", "")] if chat.partial else []
    for said in (*chat.transcript, *partial):
        name = [tag("b", said.name), " "] if said.name else []
        model = [" ", tag("small", said.model)] if said.model else []
        text = tag("div", name, clip(said.text, VALUE_CHARS_MAX), model)
        yield tag(f"div.said.{said.role}", tag("span.word", said.role), text)
    if chat.tools:
        specs = [
            (name, f"{spec['description']}\n{msgspec.json.encode(spec['schema']).decode()}")
            for name, spec in chat.tools.items()
        ]
        yield tag("details", tag("summary", "The tools that were offered"), _terms(specs))


def request_times(chats: list[Chat], runs: Collection[str]) -> Iterator[int]:
    """When the requests of these runs began and ended."""
    for request in (each for chat in chats for each in chat.requests if each.task in runs):
        yield from (request.at_ms, request.ended_ms or request.at_ms)


def request_lanes(chats: list[Chat], axis: Axis, now_ms: int) -> Callable[[Work], list[Html]]:
    """A function that gives the timeline's lanes for the requests of a run."""
    by_run: dict[str, list[ModelRequest]] = defaultdict(list)
    for request in (each for chat in chats for each in chat.requests):
        by_run[request.task].append(request)
    return lambda run: [_lane(each, run, axis, now_ms) for each in by_run[run.id]]


def _lane(request: ModelRequest, run: Work, axis: Axis, now_ms: int) -> Html:
    end_ms = request.ended_ms or run.ended_ms or now_ms
    indent = f"padding-left:{min(run.depth + 1, 12)}em"
    summary = tag(
        "summary",
        tag("span.name", f"request to {request.model}", style=indent),
        tag("span.word", request.outcome),
        tag("span.took", span(end_ms - request.at_ms)),
        tag("span.bars", tag("i", style=extent(axis, request.at_ms, end_ms))),
    )
    terms = _terms([("request", request_text(request)), *news_of(request)])
    return tag(f"details.request.{_TONES.get(request.outcome, 'failed')}", summary, terms)


def _terms(pairs: list[tuple[str, str]]) -> Html:
    clipped = [(name, clip(text, 5 * VALUE_CHARS_MAX)) for name, text in pairs]
    return tag("dl", *([tag("dt", name), tag("dd", text)] for name, text in clipped))
