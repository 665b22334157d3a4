"""The support agent's page, in a real browser, while its server is killed."""

import socket

import pytest

from tests.cli.test_page import chromium
from tests.examples.conftest import kill


@pytest.fixture
def server(launch):
    """The port outlives each process, so a browser's requests wait for the next one."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            words = "-m", "uvicorn", "support:app", "--no-access-log", "--fd", listener.fileno()
            return launch(*words, pass_fds=[listener.fileno()])

        yield f"http://127.0.0.1:{listener.getsockname()[1]}", serve


def test_a_refund_is_lowered_and_paid_once_and_shops_are_kept_apart(server, tmp_path):
    def login(name):
        page = browser.new_context(base_url=url).new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", errors.append)
        page.goto(f"/login/{name}")
        return page

    def say(page, text):
        page.get_by_label("Message").fill(text)
        page.get_by_text("Send").click()

    def lines(page, last):
        page.locator("#log > :last-child").get_by_text(last).wait_for()
        return [each.strip() for each in page.locator("#log > *").all_inner_texts()]

    (url, serve), errors = server, []
    process = serve()
    with chromium() as browser:
        ann, sam, bob = map(login, ("ann", "sam", "bob"))
        say(ann, "<b>My tea is cold.</b>")
        ann.locator(".agent").wait_for()
        kill(process)
        ann.get_by_text("reconnecting").wait_for()
        process = serve()
        sam.get_by_label("Cents").fill("400")

        body = {"question": "any", "granted": True, "cents": 900}
        assert ann.request.post("/chats/ann/approvals", data=body).status == 403
        assert bob.request.get("/chats/ann/events").status == 404
        assert browser.new_context().request.get(f"{url}/chats/ann/events").status == 401
        kill(process)
        sam.get_by_text("Grant").click()
        serve()
        said = [
            "<b>My tea is cold.</b>",
            "I am sorry to hear that. Let me look.",
            "I will ask for a refund.",
            "The refund was granted.",
            "400 cents are on their way.",
        ]
        assert lines(ann, said[-1]) == lines(sam, said[-1]) == said

        say(ann, "And the rest?")
        sam.get_by_label("Reason").fill("She had enough.")
        sam.get_by_text("Refuse").click()
        said = lines(ann, "I could not refund it.")
        ann.reload()
        assert lines(ann, said[-1]) == said and said[-2] == "The refund was refused."

        say(bob, "My bike is bent.")  # His shop's agent isn't offered the refund that it calls.
        assert len(lines(bob, "I could not refund it.")) == 4
    assert (errors, (tmp_path / "bank.txt").read_text()) == ([], "ann order-1 400\n")
