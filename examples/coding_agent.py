"""A small coding agent. The shell is not a sandbox, so each command waits for your approval.

Usage: python coding_agent.py FOLDER [JOURNAL]. See models.py for choosing a model.

A restart stops the answer that was under way, and the model is told of background commands that it
ended. A job that the model has started goes on by itself, with the file tools and the tests.
"""

import sys

import trio
from models import model_or
from terminal import show, talk

from harness import Call, Context, Extension, open_harness
from harness.agent import Agent, Budget, conversation
from harness.testing import ScriptedModel
from harness_ext.coding import Workspace
from harness_ext.jobs import Worker
from harness_ext.process import stream_process


async def main(folder: str, journal: str = "coder.db") -> None:
    app = Extension("coder")
    space = app.add(Workspace(folder, approval=True))

    @app.tool(approval=True)
    async def run_tests(ctx: Context) -> str:
        """Run the project's tests."""
        argv = [sys.executable, "-m", "unittest"]
        ran = await stream_process(ctx, argv, cwd=space.root, merge_stderr=True, idle_timeout=120)
        return f"{ran.stdout}[{ran.status}]"

    job_script = ScriptedModel(
        space.edit("hello.sh", "Helo", "Hello"), Call("finish", {"summary": "Spelled."})
    )
    fixer = app.add(
        Worker(
            "fixer",
            model=model_or(job_script),
            instructions="Change the project until the goal is met.",
            tools=[*space.file_tools, run_tests],
            budget=Budget(tokens=2_000_000),
        )
    )

    @app.tool(replay="safe")
    async def start_job(ctx: Context, goal: str, checklist: list[str]) -> str:
        """Hand a long piece of work to a job, which goes on in the background."""
        return ctx.start(fixer(goal, checklist=checklist), background=True).id

    script = ScriptedModel(
        space.write("hello.sh", "echo Helo\n"),
        space.shell("sh hello.sh; sleep 600", background=True),
        start_job("Mend the spelling", ["hello.sh"]),
        lambda request: f"Noted: {request.messages[-1].text}",
    )
    coder = app.add(
        Agent(
            "coder",
            model=model_or(script),
            instructions="You are a careful programmer. Read before you edit.",
            tools=[*space.tools, run_tests, start_job],
            budget=Budget(tokens=10_000_000),
            on_restart="stop",
        )
    )

    async with open_harness(journal, app) as h:
        chat = await conversation(h, str(space.root), coder)
        for submission in await chat.submissions():
            await (submission.abort() if submission.held else submission.wait())
        for job in fixer.running(h.journal):
            show(f"[The job {job.goal!r} goes on.]")
        await talk(h, chat)
        await h.drain(2)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    trio.run(main, *sys.argv[1:])
