"""The exported names are a promise."""

import importlib
import inspect
import re

import pytest

import harness
from tests.docs.pages import ROOT

NAMES = """
    Approval BadValue Blocked Bounds Call Context DefinitionError Done Event Extension Failed First
    Handle Harness HarnessError Join JournalBusy JournalError KeyConflict Limit Next NoEffect NoWait
    Outcome Query Question Receive Retain Retry Schedule Signal Sleep Step Task Tool connect
    connect_async open_harness phase
"""
MODULES = ["harness", *(f"harness.{each}" for each in ("agent", "extend", "journal", "testing"))]


def test_the_names_of_harness_are_pinned():
    assert harness.__all__ == NAMES.split()


@pytest.mark.parametrize("name", MODULES)
def test_each_exported_name_is_in_the_reference_and_has_a_docstring(name):
    module = importlib.import_module(name)
    reference = set(re.findall(r"`(\w+)", (ROOT / "docs/reference/api.md").read_text()))
    assert set(module.__all__) - reference == set()
    values = {each: getattr(module, each) for each in module.__all__}
    documentable = [n for n, v in values.items() if inspect.isclass(v) or inspect.isfunction(v)]
    assert [each for each in documentable if not values[each].__doc__] == []
