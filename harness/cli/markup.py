"""HTML elements. All text goes through `tag`, which escapes it."""

import html
from collections.abc import Iterable

from harness.cli.text import inert
from harness.cli.timeline import Axis


class Html(str):
    """Markup, as opposed to text."""


def tag(name: str, *children: str | Iterable[str], **attributes: str) -> Html:
    """An element. `name` can end in classes, as in `div.row.wide`."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    pieces = [p for child in children for p in ([child] if isinstance(child, str) else child)]
    inside = "".join(p if isinstance(p, Html) else html.escape(inert(p)) for p in pieces)
    given = "".join(f' {key}="{html.escape(inert(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{given}>{inside}</{name}>")


def extent(axis: Axis, start_ms: int, end_ms: int) -> str:
    """The style of a bar between two times."""
    left = axis.place(start_ms)
    return f"left:{left:.3f}%;width:{max(0, axis.place(end_ms) - left):.3f}%"
