"""`harness prune`, `harness delete` and `--retain`."""

from pathlib import Path

import click
import pytest

from harness import BadValue, Retain
from harness.blocking import open_harness
from harness.cli import runner_options
from harness.journal import open_reader
from tests.cli import shop as app
from tests.forgetting.traces import traces


def test_delete_erases_a_run_with_or_without_a_runner(cli):
    with open_harness("shop.db", app.shop) as h:
        for id in ("first", "second"):
            h.call(app.Checkout("tea"), id=id, metadata={"user": f"{id} user"})
        h.start(app.Ship(), id="parcel")
        assert cli("delete", "shop.db", "first") == "deleted first\n"
        assert not traces(Path("shop.db"), "first user")
    assert cli("delete", "shop.db", "second") == "deleted second\n"
    assert not traces(Path("shop.db"), "second user")
    assert "no work 'second'" in cli("delete", "shop.db", "second", status=1)
    assert "only finished work" in cli("delete", "shop.db", "parcel", status=1)


def test_prune_takes_streams_and_leaves_work_that_inspect_can_show(cli, night):
    with open_harness("shop.db", paused=True) as h:
        live = [record.id for record in h.live()]
    with open_harness("other.db") as h:
        h.append("audit", 1)
    cli("prune", "other.db", "--older-than", "0", "--stream", "aud*")
    assert not open_reader("other.db").latest(stream="audit")
    cli("prune", "shop.db", "--older-than", "0", "--keys")
    for id in live:
        assert id in cli("inspect", "shop.db", id)
        cli("inspect", "shop.db", id, "--html", "page.html")
    cli("inspect", "shop.db", "--html", "page.html")


@pytest.mark.parametrize("age, cause", [("30", "needs a unit"), ("0", "above zero")])
def test_retain_refuses_an_age_that_would_lose_work(cli, age, cause):
    assert cause in cli("serve", "shop.db", "tests.cli.shop", "--retain", age, status=1)


def test_retain_takes_the_options_of_prune():
    command = click.command()(runner_options(lambda retain, **_: retain))
    flags = ["--retain-keys", "--retain-stream", "a*"]
    given = command.main(["--retain", "1m", *flags], standalone_mode=False)
    assert given == Retain(60, streams=("a*",), keys=True)
    with pytest.raises(BadValue, match="need an age"):
        command.main(flags, standalone_mode=False)
