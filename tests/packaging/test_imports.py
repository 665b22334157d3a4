"""What importing costs, and what extensions may import."""

import ast
import importlib
import subprocess
import sys

from tests.docs.pages import ROOT

NOT_KERNEL = {
    *("anthropic", "anyio", "asyncio", "click", "genai_prices", "mcp", "openai", "psycopg"),
    *("pydantic", "pytest", "rich", "harness_ext"),
    *("harness.agent", "harness.aio", "harness.cli", "harness.client", "harness.testing"),
}


def test_importing_harness_loads_only_the_kernel():
    code = "import sys; from harness import open_harness; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "harness.runtime" in loaded
    assert loaded & NOT_KERNEL == set()


def test_extensions_import_only_exported_names():
    imports = [
        (file.name, node.module, alias.name)
        for file in ROOT.glob("extensions/**/*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("harness.")
        for alias in node.names
    ]
    assert imports
    assert [
        (file, module, name)
        for file, module, name in imports
        if name not in getattr(importlib.import_module(module), "__all__", ())
    ] == []
