"""The exported names are a promise, and the manual has all that a user needs."""

import ast
import importlib
import inspect
import pkgutil
import re
from importlib.metadata import entry_points

import click
import pytest

import harness
import harness_ext
from harness import cli
from harness.agent import Agent, Conversation, Submission
from harness.client import AsyncClient
from harness.testing import every_crash
from tests.docs.pages import ROOT, blocks_of

NAMES = """
    Approval BadValue Blocked Bounds Call Context DefinitionError Done Event Extension Failed First
    Handle Harness HarnessError Join JournalBusy JournalError KeyConflict Limit Next NoEffect NoWait
    Outcome Query Question Receive Retain Retry Schedule Signal Sleep Step Task Tool connect
    connect_async open_harness phase
"""
OWN = ("agent", "aio", "blocking", "cli", "client", "extend", "journal", "testing")
MODULES = [
    "harness",
    *(f"harness.{each}" for each in OWN),
    *(
        f"harness_ext.{each.name}"
        for each in pkgutil.iter_modules(harness_ext.__path__)
        if not each.name.startswith("_")
    ),
]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
CODE = " ".join(
    " ".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)) for page in PAGES
)
WORDS = set(re.findall(r"--[\w-]+", CODE)) | set(re.findall(r"\w+", CODE))


def test_the_names_of_harness_are_pinned_and_few():
    assert harness.__all__ == NAMES.split()
    assert len(harness.__all__) <= 40


@pytest.mark.parametrize("name", MODULES)
def test_each_exported_name_is_in_the_manual_and_has_a_docstring(name):
    module = importlib.import_module(name)
    in_reference = set(re.findall(r"`(\w+)", (ROOT / "docs/reference/api.md").read_text()))
    assert set(module.__all__) - (WORDS if "_ext" in name else in_reference) == set()
    values = {each: getattr(module, each) for each in module.__all__}
    documentable = [n for n, v in values.items() if inspect.isclass(v) or inspect.isfunction(v)]
    assert [each for each in documentable if not values[each].__doc__] == []


def options_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


@pytest.mark.parametrize(
    "cls",
    [
        *(harness.Context, harness.Harness, harness.Handle, harness.Extension),
        *(AsyncClient, Conversation, Submission),
    ],
)
def test_each_method_and_option_of_what_users_hold_is_in_the_manual(cls):
    members = {name: each for name, each in inspect.getmembers(cls) if not name.startswith("_")}
    options = set().union(*map(options_of, filter(inspect.isfunction, members.values())))
    assert (members.keys() | options) - WORDS == set()


def test_each_option_of_a_declaration_is_in_the_manual():
    declared = Agent, every_crash, harness.Retry, harness.Limit, harness.Schedule, harness.Bounds
    assert {name for each in declared for name in inspect.signature(each).parameters} <= WORDS


def test_each_command_and_its_options_are_in_the_manual():
    def words_of(command):
        yield from (max(p.opts, key=len) for p in command.params if isinstance(p, click.Option))
        context = click.Context(command)
        for name in command.list_commands(context) if isinstance(command, click.Group) else ():
            yield from (name, *words_of(command.get_command(context, name)))

    words = set(words_of(cli.main))
    for point in entry_points(group="harness.commands"):
        words |= {point.name, *words_of(point.load())}
    assert {"inspect", "backfill", "--no-effect", "--linger"} <= words
    assert words - WORDS == set()


def test_the_manual_and_the_examples_import_only_exported_names():
    sources = [path.read_text() for path in ROOT.glob("examples/*.py")]
    sources += [text for page in PAGES for words, _, text in blocks_of(page) if "python" in words]
    imports = {
        f"{node.module}.{alias.name}"
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("harness")
        for alias in node.names
    }
    exported = {f"{m}.{name}" for m in MODULES for name in importlib.import_module(m).__all__}
    assert len(imports) > 50 and imports - exported - set(MODULES) == set()
