"""An installed copy works outside the checkout, with only the dependencies that it declares."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.docs.pages import ROOT, blocks_of

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]


def run(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link_dependencies(requirements, site):
    """Stand in for a download: link what these require, at any depth, from this environment."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
            link_dependencies(found.requires or (), site)


def wheel(folder):
    # The wheel is built from the source archive, so that one has to be whole too.
    run("-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_readme_and_the_command(source, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run("-m", "pip", "install", *offline, "--target", site, source(tmp_path))
    [installed] = metadata.distributions(path=[str(site)])
    link_dependencies(installed.requires, site)
    home.mkdir()

    def run_there(*command):
        # -S hides this environment's packages, and with them the checkout.
        return run("-S", *command, cwd=home, env={**os.environ, "PYTHONPATH": str(site)})

    assert str(site) in run_there("-c", "import harness; print(harness.__file__)")
    assert (site / "harness/py.typed").exists() and (site / "harness_ext/py.typed").exists()
    program = next(text for words, _, text in blocks_of(ROOT / "README.md") if words == ["python"])
    (home / "example.py").write_text(program)
    assert run_there("example.py").strip(), "the README's example printed nothing"
    journal = min(home.glob("*.db"))
    assert "completed" in run_there(site / "bin/harness", "inspect", journal, "--json")
    with pytest.raises(AssertionError, match=r"durable-harness\[testing\]"):
        run_there("-c", "from harness.testing import every_crash")


def test_the_lock_satisfies_every_requirement():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    assert not [pin for pin in pins if pin.url]
    versions = {
        pin.name: str(pin.specifier).removeprefix("==")
        for pin in pins
        if pin.marker is None or pin.marker.evaluate()
    }
    groups = [
        PROJECT["dependencies"],
        *PROJECT["optional-dependencies"].values(),
        *PYPROJECT["dependency-groups"].values(),
    ]
    for needed in (Requirement(line) for group in groups for line in group):
        if needed.name != PROJECT["name"] and (not needed.marker or needed.marker.evaluate()):
            version = versions.get(canonicalize_name(needed.name))
            assert version and version in needed.specifier, f"{needed} is not locked: run make lock"
