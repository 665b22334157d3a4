"""Every example in the manual runs, and every link in it leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import ROOT, anchors_of, links_of, program_of

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OTHERS = [ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *ROOT.glob("examples/**/*.md")]


def name_of(page):
    return str(page.relative_to(ROOT))


def run_page(page: Path, folder: Path) -> subprocess.CompletedProcess:
    """Run a page's program as a script, and then its tests if it has any."""
    program = program_of(page)
    script = f"page_{re.sub(r'[^a-z0-9]', '_', page.stem.lower())}.py"
    commands = [[script]]
    if re.search(r"^(async )?def test_", program, re.MULTILINE):
        commands.append(["-m", "pytest", "-q", "-o", "trio_mode=true", script])
    for number, command in enumerate(commands):
        empty = folder / str(number)
        empty.mkdir()
        (empty / script).write_text(program)
        done = subprocess.run(
            [sys.executable, *command],
            cwd=empty,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        if done.returncode:
            break
    return done


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in links_of(page):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        into_page = url.fragment and target.suffix == ".md"
        if not target.exists() or (into_page and unquote(url.fragment) not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", [page for page in MANUAL if program_of(page)], ids=name_of)
def test_the_examples_run(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, f"line numbers are those of {name_of(page)}\n{done.stdout}"


@pytest.mark.parametrize("page", sorted(filter(Path.exists, MANUAL + OTHERS)), ids=name_of)
def test_relative_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_failing_example_is_reported_at_its_line_in_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nn = 0\n```\n```py\nnot code\n```\n- So:\n  ```python\n  1 / n\n  ```"
    )
    output = run_page(page, tmp_path).stdout
    assert "ZeroDivisionError" in output and "line 9" in output


def test_a_failing_test_in_a_page_is_reported(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nasync def test_sum():\n    assert 1 + 1 == 3\n```\n")
    done = run_page(page, tmp_path)
    assert done.returncode and "assert (1 + 1) == 3" in done.stdout


def test_a_missing_file_or_heading_is_reported(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `ctx.map` call\n[a](#the-ctxmap-call) [b](page.md#gone) ![c](gone.svg) `f[d](e)`"
    )
    assert broken_links(page) == ["page.md#gone", "gone.svg"]
