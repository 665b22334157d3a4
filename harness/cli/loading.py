"""Imports the application's code by the names given on a command line."""

import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.define.errors import DefinitionError
from harness.define.extension import Extension


def _load_module(name: str) -> ModuleType:
    folder, file = os.getcwd(), None
    if name.endswith(".py"):
        file = Path(name).resolve()
        if not file.is_file():
            raise DefinitionError(f"there is no file {name}")
        if "." in file.stem:
            raise DefinitionError(
                f"{name} has a dot in its name, so it can't be imported: rename it"
            )
        folder, name = str(file.parent), file.stem
    elif not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
        raise DefinitionError(f"{name!r} is not a module: write `package.module` or `path/app.py`")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    module = importlib.import_module(name)
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise DefinitionError(f"{file} has the name of another module, {name}: rename the file")
    return module


def load_object(target: str) -> Any:
    """What `MODULE:NAME` names. The module is a dotted name, or the path of a `.py` file."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise DefinitionError(f"{target!r} is not of the form MODULE:NAME, such as `shop:Checkout`")
    found: Any = _load_module(module)
    for part in name.split("."):
        if not hasattr(found, part):
            raise DefinitionError(f"{module} has nothing named {name}")
        found = getattr(found, part)
    return found


def load_extensions(modules: Iterable[str], *, installed: bool = False) -> list[Extension]:
    """The extensions at the top level of each `MODULE`, or the one that a `MODULE:NAME` names.

    With `installed`, also those of the entry points in the group `harness.extensions`.
    """
    sources = {name: load_object(name) if ":" in name else _load_module(name) for name in modules}
    if installed:
        from importlib.metadata import entry_points

        sources |= {point.value: point.load() for point in entry_points(group="harness.extensions")}
    extensions: list[Extension] = []
    for name, source in sources.items():
        members = vars(source).values() if isinstance(source, ModuleType) else [source]
        found = [member for member in members if isinstance(member, Extension)]
        if not found:
            raise DefinitionError(f"{name} has no Extension: name the module that defines one")
        extensions += found
    return list(dict.fromkeys(extensions))
