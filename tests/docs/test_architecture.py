"""The map for contributors is true of the code."""

import re

from tests.docs.pages import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()


def test_it_lists_each_file_of_the_runtime_above_all_that_it_imports():
    listed, runtime = (
        re.findall(r"^\| `((?:host|code|core|io)/\w+)` \|", PAGE, re.M),
        ROOT / "harness/runtime",
    )
    files = {f"{each.parent.name}/{each.stem}" for each in runtime.glob("*/[!_]*.py")}
    assert sorted(listed) == sorted(files)
    for number, name in enumerate(listed):
        source = (runtime / f"{name}.py").read_text()
        imported = re.findall(r"^from harness\.runtime\.(\w+)(?:\.| import )(\w+)", source, re.M)
        assert {"/".join(each) for each in imported} <= set(listed[number + 1 :]), name


def test_it_names_each_file_of_the_rules():
    names = [each.stem for each in ROOT.glob("harness/rules/[!_]*.py")]
    assert [name for name in names if not re.search(rf"^\|[^|]*`{name}`", PAGE, re.M)] == []
