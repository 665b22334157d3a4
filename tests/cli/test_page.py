"""`harness inspect --html`, in a real browser."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.blocking import open_harness
from harness.cli.timeline import Axis


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        give_up = pytest.fail if os.environ.get("HARNESS_REQUIRE_SERVERS") == "1" else pytest.skip
        give_up("chromium isn't installed, so the page isn't tested")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextmanager
def browsing(path):
    """The page, which must ask for nothing else and open no dialog."""
    url, seen = Path(path).resolve().as_uri(), []
    with chromium() as browser:
        page = browser.new_page(offline=True)
        page.on("request", lambda request: seen.append(request.url))
        page.on("dialog", lambda dialog: (seen.append("a dialog"), dialog.dismiss()))
        page.goto(url)
        yield page
    assert seen == [url]


def test_the_page_has_the_timeline_with_restarts_and_the_transcript_with_its_cost(cli, night):
    cli("inspect", "shop.db", "--html", "page.html")
    assert Path("page.html").stat().st_mode & 0o077 == 0
    with browsing("page.html") as page:

        def left(selector):
            return page.locator(selector).bounding_box()["x"]

        assert page.locator(".restart").all_inner_texts()[0] == "restart after a crash"
        before, after = (f"summary[title^='{id} '] .life" for id in ("cut-off", "paying"))
        assert left(before) < left(".restart") < left(after)
        traceback = page.get_by_text('raise KeyError("address")')
        assert not traceback.is_visible()
        page.click("summary[title^='buggy ']")
        assert traceback.is_visible()
        assert "Tea is $4.50." in page.locator(".said.model").inner_text()
        assert page.get_by_text("$0.0135").is_visible()
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_stored_markup_stays_text(cli, hostile):
    cli("inspect", "shop.db", "--html", "page.html")
    with browsing("page.html") as page:
        assert page.locator("script, img").count() == 0
        for place in (".need.in_doubt", ".said.user", "details.in_doubt dl"):
            assert "<script>alert(1)</script>" in page.locator(place).text_content()


def test_a_page_can_be_of_one_task_or_conversation_or_of_nothing(cli, night):
    for id, has, lacks in [("buggy", "KeyError", "parcel"), ("chat", "Tea is", "buggy")]:
        cli("inspect", "shop.db", id, "--html", "page.html")
        assert has in (text := Path("page.html").read_text()) and lacks not in text
    open_harness("empty.db").close()
    cli("inspect", "empty.db", "--html", "page.html")
    assert "no work" in Path("page.html").read_text()


def test_a_long_wait_does_not_squeeze_out_the_work_around_it():
    day = 86_400_000
    axis = Axis([0, 1000, day, day + 1000])
    assert axis.cuts == [(1000, day)]
    assert axis.place(1000) > 40 and axis.place(day) < 60
