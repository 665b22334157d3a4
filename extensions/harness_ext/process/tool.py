"""The runner as a tool, and the extension that holds it."""

from collections.abc import Collection

from harness import Context, Extension, Tool
from harness_ext.process.child import only_effect
from harness_ext.process.ledger import supervise
from harness_ext.process.output import Summary
from harness_ext.process.runner import stream_process


def process_tool(name: str, *, grant: Collection[str] = ()) -> Tool[..., Summary]:
    """A tool like `run_process` whose commands get the host's variables named in `grant`.

    Grants are no argument of the tool, so a model that calls it can't choose them.
    """

    async def run(
        ctx: Context,
        argv: list[str],
        *,
        stdin: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> Summary:
        """Run a command, given as a list of words, with no shell. `timeout` is in seconds."""
        with only_effect():
            return await stream_process(
                ctx, argv, stdin=stdin, cwd=cwd, env=env, timeout=timeout, grant=grant
            )

    return Tool(run, name=name)


processes = Extension("processes")
processes.lifespan(supervise)
run_process = processes.add(process_tool("run_process"))
