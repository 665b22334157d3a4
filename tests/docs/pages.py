"""The code, links and headings of a Markdown page."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


def _tokens(page: Path):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def program_of(page: Path) -> str:
    """The page's `python` blocks as one program, each line keeping its number in the page."""
    program = ""
    for token in _tokens(page):
        if token.type == "fence" and token.info.split()[:1] == ["python"]:
            program += "\n" * (token.map[0] + 1 - program.count("\n")) + token.content
    return program


def links_of(page: Path) -> list[str]:
    """The targets of the page's links and images."""
    inline = [child for token in _tokens(page) for child in token.children or ()]
    return [link for token in inline if (link := token.attrGet("href") or token.attrGet("src"))]


def anchors_of(page: Path) -> set[str]:
    """The fragments that GitHub gives to the page's headings."""
    slugs = Counter(
        re.sub(r"[^\w\- ]", "", "".join(each.content for each in text.children)).replace(" ", "-")
        for token, text in pairwise(_tokens(page))
        if token.type == "heading_open"
    )
    return {(f"{slug}-{n}" if n else slug).lower() for slug in slugs for n in range(slugs[slug])}
