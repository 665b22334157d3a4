"""`harness withdraw`."""

import pytest
import trio

from harness import Extension, HarnessError, connect, open_harness
from harness.journal import open_store
from tests.postgres.test_commands import harness

app = Extension("app")


@app.tool
async def echo(text: str) -> str:
    return text


def test_a_withdrawn_command_is_never_applied_and_its_sender_is_told(location):
    async def run():
        async with open_harness(location, app) as h:
            await h.idle()
            return [record.id for record in h.journal.records()]

    trio.run(run)
    with connect(location) as client:
        wrong, right = (client.start(echo("hi"), id=id) for id in ("wrong\x1b[2J", "right"))
        listed = harness("withdraw", location)
        [uid, _], [kept, id] = (line.split()[0:3:2] for line in listed.splitlines())
        assert id == "right" and "\x1b" not in listed
        with open_store(location):
            assert "stop it first" in harness("withdraw", location, uid, status=1)
        assert "no command nothing is waiting" in harness("withdraw", location, "nothing", status=1)
        harness("withdraw", location, uid)
        assert uid not in harness("withdraw", location)
        with pytest.raises(HarnessError, match="withdrawn"):
            wrong.result(0)
        assert trio.run(run) == ["right"] and right.result(0) == "hi"
        assert "has had its reply" in harness("withdraw", location, kept, status=1)
