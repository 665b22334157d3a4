"""The `harness` command, and what a command from another package needs."""

from harness.cli.arguments import runner_options, seconds
from harness.cli.group import main
from harness.cli.loading import load_extensions, load_object

__all__ = ["load_extensions", "load_object", "main", "runner_options", "seconds"]
