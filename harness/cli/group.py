"""Finds each command when it is asked for, and reports its errors."""

import io
import pkgutil
import sys
from typing import Any

import click

from harness.cli.text import error_line, with_flags
from harness.define.errors import HarnessError

_BUILT_IN = {
    "inspect": "harness.cli.inspecting:inspect",
    **{name: f"harness.cli.running:{name}" for name in ("run", "serve")},
    **{name: f"harness.cli.acting:{name}" for name in ("start", "send", "request", "answer")},
    **{name: f"harness.cli.acting:{name}" for name in ("abort", "hold", "release", "discard")},
    **{name: f"harness.cli.acting:{name}" for name in ("settle", "retry")},
    "schedule": "harness.cli.schedules:schedule",
    "tail": "harness.cli.tailing:tail",
    **{name: f"harness.cli.forgetting:{name}" for name in ("prune", "delete")},
    **{name: f"harness.cli.upkeep:{name}" for name in ("backup", "restore", "copy", "withdraw")},
}


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points  # Slow, and no built-in command needs it.

    return {point.name: point.value for point in entry_points(group="harness.commands")}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_BUILT_IN)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        target = _BUILT_IN.get(cmd_name) or _installed().get(cmd_name)
        return pkgutil.resolve_name(target) if target else None

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # Only named, since loading one may be slow, or need an extra that isn't installed.
        with formatter.section("Commands from extensions, each with its own --help"):
            formatter.write_text(", ".join(sorted(_installed())))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (HarnessError, ImportError) as error:
            raise click.ClickException(error_line(with_flags(str(error)))) from error
        except click.UsageError as error:
            # These quote what was typed, which may be a URL with its password.
            raise click.UsageError(error_line(error.format_message()), error.ctx) from error


@click.group("harness", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="durable-harness")
def main() -> None:
    """Inspect, run and act on journals. A JOURNAL is a file's path or a postgresql:// URL."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
