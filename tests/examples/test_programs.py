"""Each example does its job, although it is killed on the way."""

import json
import random
import time

import httpx
import psutil

import harness
from harness import JournalError
from harness.journal import open_reader
from tests.examples.conftest import kill, until


def records(journal, **filters):
    def read():
        with open_reader(journal) as reader:
            return [list(reader.records(**filters))]

    return until(read, JournalError)[0]


def read_up_to(process, text):
    seen = ""
    while not seen.endswith(text):
        seen += (character := process.stdout.read(1))
        assert character, f"it ended after {seen!r}"
    return seen


def type_line(process, line):
    print(line, file=process.stdin, flush=True)


def test_a_chat_picks_up_where_it_was(launch):
    type_line(chat := launch("chat.py"), "hello \x1b[2J\n2")
    assert r"I heard: hello \x1b[2J" in read_up_to(chat, "-> timer")
    kill(chat)
    shown, _ = launch("chat.py").communicate("")
    assert "> hello" in shown and shown.count("-> timer") == 1
    assert "I heard: The time is up." in shown


def test_a_coding_agent_loses_its_command_and_keeps_its_job(launch, tmp_path):
    (project := tmp_path / "project").mkdir()
    type_line(coder := launch("coding_agent.py", project), "greet")
    read_up_to(coder, "[y/N] ")
    type_line(coder, "y")
    read_up_to(coder, "Noted: ")
    until(lambda: any(r.output for r in records(tmp_path / "coder.db", name="background_shell")))
    commands = psutil.Process(coder.pid).children(recursive=True)
    kill(coder)
    shown, _ = launch("coding_agent.py", project).communicate("status?\n")
    assert "A restart ended the background work" in shown
    assert commands and not [p for p in commands if p.is_running() and p.status() != "zombie"]
    assert records(tmp_path / "coder.db", name="fixer")[0].status == "completed"
    assert (project / "hello.sh").read_text() == "echo Hello\n"


def test_deploys_go_live_or_roll_back_whenever_they_are_killed(launch, tmp_path):
    rng, site = random.Random(1), tmp_path / "site"
    port, journal = (
        int(launch("deploy.py", "webhooks", site, 0).stdout.readline()),
        site / "deploys.db",
    )
    for version, page, approved, said in [
        ("v1", "fine", True, "v1 is live"),
        ("v2", "broken", True, "unhealthy"),
        ("v3", "unwanted", False, "refused"),
    ]:
        runner = launch("deploy.py", "run", site, version)
        until(lambda: records(journal, status="waiting"))
        kill(runner)
        for _ in range(2):
            httpx.post(f"http://127.0.0.1:{port}/built/{version}", content=page, trust_env=False)
        runner = launch("deploy.py", "run", site, version)
        (question,) = until(lambda: records(journal, status="waiting", name="question"))
        with harness.connect(journal) as client:
            client.answer(question.id, approved)
        time.sleep(rng.uniform(0, 0.05))
        kill(runner)
        assert said in launch("deploy.py", "run", site, version).communicate()[0]
        assert (site / "index.html").read_text() == "fine"
    assert (site / "announcements.txt").read_text() == "v1 is live\n"


def test_a_crawl_fetches_again_only_what_was_in_flight(launch):
    rng, port = random.Random(2), int(launch("crawler.py", "site", 0).stdout.readline())
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as site:
        asked = []

        def hits():
            asked.append(1)
            return int(site.get("/hits").text) - len(asked)

        for point in sorted(rng.sample(range(50, 500), 2)):
            crawler = launch("crawler.py", "crawl", port, 600)
            until(lambda point=point: hits() > point)
            kill(crawler)
        totals = json.loads(launch("crawler.py", "crawl", port, 600).communicate()[0])
        assert totals == {"fetched": 594, "missing": 6, "bytes": 594 * 14}
        assert 660 <= hits() <= 660 + 2 * 8
