"""The code, links and headings of a Markdown page."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


def _tokens(page: Path):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page: Path) -> list[tuple[list[str], int, str]]:
    """Each fenced block: the words after its fence, the line of that, and its text."""
    fences = (token for token in _tokens(page) if token.type == "fence")
    return [(token.info.split(), token.map[0] + 1, token.content) for token in fences]


def program_of(page: Path) -> str:
    """The page's `python` blocks as one program, each line keeping its number in the page."""
    program = ""
    for words, line, text in blocks_of(page):
        if words == ["python"]:
            program += "\n" * (line - program.count("\n")) + text
    return program


def commands_of(block: str) -> list[tuple[str, list[str]]]:
    """The commands of a `console` block, each with the lines that it is shown to print."""
    pieces = (each.splitlines() for each in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:])
    return [(command, shown) for command, *shown in pieces]


def check_output(command: str, shown: list[str], output: str) -> None:
    """The lines that are shown are among those printed, in order. `…` stands for any text."""
    printed = iter(output.splitlines())
    for line in shown:
        pattern = ".*".join(map(re.escape, line.split("…")))
        found = any(re.fullmatch(pattern, each) for each in printed)
        assert found, f"`{command}` didn't print {line!r}:\n{output}"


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
