import asyncio
import logging
import signal
import sys
import time
import tracemalloc
from typing import Any

import psutil
import pytest
import trio

import harness.aio
from harness import Context, Extension, Failed, open_harness
from harness_ext.process import Summary, process_tool, processes, run_process, stream_process

author = Extension("author")
STUBBORN = "trap '' TERM; echo $$; exec sleep 30"
THREE_EVENTS = """
import json, sys
print(json.dumps({"type": "prompt", "text": sys.stdin.read()}))
print(json.dumps({"type": "progress"}))
print(json.dumps({"type": "result", "ok": True}), end="")
"""


@author.tool
async def stream(ctx: Context, argv: list[str]) -> Summary:
    return await stream_process(ctx, argv, **ctx.deps)


def sh(script):
    return ["sh", "-c", script]


def python(script):
    return [sys.executable, "-S", "-c", script]


def running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def boom(_):
    raise RuntimeError("a faulty callback")


@pytest.fixture
def run(tmp_path):
    async def run(argv, **options: Any):
        async with open_harness(tmp_path / "j.db", processes, author, deps=options) as h:
            return await h.call(stream(argv))

    return run


@pytest.fixture
async def h(tmp_path):
    async with open_harness(tmp_path / "j.db", processes) as h:
        yield h


def stored(tmp_path):
    return b"".join(file.read_bytes() for file in tmp_path.glob("j.db*") if file.is_file())


async def test_each_json_line_goes_to_both_callbacks_in_order(run):
    seen = []

    async def meaningful(event):
        await trio.lowlevel.checkpoint()
        seen.append(("meaningful", event.value["type"]))

    summary = await run(
        python(THREE_EVENTS),
        stdin="Fix it",
        json_lines=True,
        on_event=lambda event: seen.append(("every", event.value["type"])),
        on_meaningful=meaningful,
    )
    assert (summary.status, summary.exit_code, summary.events) == ("success", 0, 3)
    assert summary.result == {"type": "result", "ok": True}
    assert "Fix it" in summary.stdout
    types = ["prompt", "progress", "result"]
    assert seen == [(who, type) for type in types for who in ("every", "meaningful")]


async def test_heartbeats_and_malformed_lines_are_not_meaningful(run):
    every, meaningful = [], []
    summary = await run(
        sh(r"""printf 'oops\n\n{"type":"heartbeat"}\n1\r\n'; sleep 0.2"""),
        json_lines=True,
        heartbeat=0.05,
        on_event=every.append,
        on_meaningful=meaningful.append,
    )
    assert [event.kind for event in every if event.text] == ["malformed", "heartbeat", "json"]
    assert any(event.kind == "heartbeat" and not event.text for event in every)
    assert [event.value for event in meaningful] == [1]
    assert summary.events == 1


async def test_a_callback_that_raises_is_logged_and_the_other_goes_on(run, caplog):
    seen = []
    summary = await run(
        python(THREE_EVENTS), json_lines=True, on_event=boom, on_meaningful=seen.append
    )
    assert (summary.status, len(seen)) == ("success", 3)
    (logged,) = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert "on_event" in logged.message and "a faulty callback" in caplog.text


async def test_plain_output_arrives_while_the_command_runs(run, tmp_path):
    summary = await run(
        sh("echo ready; until [ -e go ]; do sleep 0.01; done; echo done"),
        cwd=tmp_path,
        timeout=10,
        on_meaningful=lambda event: (tmp_path / "go").touch(),
    )
    assert (summary.status, summary.stdout) == ("success", "ready\ndone\n")


async def test_the_backstop_sends_sigterm_and_then_sigkill_to_the_group(run):
    script = f"""sh -c "trap 'echo terminated; exit' TERM; sleep 30 & wait" & {STUBBORN}"""
    summary = await run(sh(script), timeout=0.2, grace=0.2)
    assert (summary.status, summary.reason) == ("timeout", "backstop")
    assert summary.exit_code == -signal.SIGKILL
    assert 0.4 <= summary.duration_seconds < 5
    pid, last_words = summary.stdout.split()
    assert last_words == "terminated" and not running(pid)


async def test_a_silent_command_is_stopped_as_idle_despite_heartbeats(run):
    script = "for n in 1 2 3 4 5 6; do echo $n; sleep 0.1; done; sleep 30"
    summary = await run(sh(script), idle_timeout=0.5, heartbeat=0.05)
    assert (summary.status, summary.reason) == ("timeout", "idle")
    assert summary.stdout.split() == list("123456")


async def test_a_slow_callback_loses_nothing_and_is_not_the_commands_silence(run):
    sizes = []

    async def slow(event):
        sizes.append(len(event.text))
        await trio.sleep(0.5 if len(sizes) == 1 else 0.02)

    summary = await run(sh("head -c 300000 /dev/zero"), idle_timeout=0.3, on_event=slow)
    assert (summary.status, sum(sizes)) == ("success", 300_000)


@pytest.mark.parametrize(
    ("last", "limit", "reason"),
    [
        ("sleep 30", "timeout", "backstop"),
        (":", "timeout", "backstop"),
        ("sleep 30", "idle_timeout", "idle"),
    ],
)
async def test_a_limit_ends_the_run_while_a_callback_waits(run, last, limit, reason):
    options = {limit: 0.2, "grace": 0.1, "json_lines": True}
    script = sh(f"printf '1\\n2\\n'; {last}")
    summary = await run(script, on_meaningful=lambda _: trio.sleep_forever(), **options)
    assert (summary.status, summary.reason, summary.result) == ("timeout", reason, 2)


@pytest.mark.parametrize(("given", "ratio"), [(0.5, 0.5), (None, 0.75), (1.5, 0.75), (0, 0.75)])
async def test_one_warning_comes_before_the_backstop(run, given, ratio):
    warnings, before_ms = [], time.time() * 1000
    await run(sh("sleep 30"), timeout=0.4, warning_ratio=given, on_warning=warnings.append)
    (warning,) = warnings
    assert (warning.ratio, warning.backstop_seconds) == (ratio, 0.4)
    assert warning.threshold_seconds == pytest.approx(0.4 * ratio)
    assert warning.threshold_seconds <= warning.elapsed_seconds < 0.4
    assert before_ms < warning.at_ms < time.time() * 1000


async def test_a_command_that_ends_in_time_gets_no_warning(run):
    warnings = []
    assert (await run(["true"], timeout=30, on_warning=warnings.append)).status == "success"
    assert warnings == []


@pytest.mark.parametrize("callback", [boom, None, lambda _: trio.sleep_forever()])
async def test_the_backstop_fires_whatever_the_warning_callback_does(run, callback):
    assert (await run(sh("sleep 30"), timeout=0.1, on_warning=callback)).reason == "backstop"


async def test_the_tools_timeout_gives_a_summary_and_not_an_error(h):
    summary = await h.call(run_process(["sleep", "30"], timeout=0.1))
    assert (summary.status, summary.reason) == ("timeout", "backstop")
    assert summary.exit_code == -signal.SIGTERM


async def test_a_failure_keeps_its_exit_code_and_the_end_of_stderr(h):
    summary = await h.call(run_process(sh("seq 5000 >&2; exit 3")))
    assert (summary.status, summary.reason, summary.exit_code) == ("error", "exit", 3)
    assert len(summary.stderr) == 4096 and summary.stderr.endswith("5000\n")
    assert (await h.call(run_process(sh("kill -KILL $$")))).reason == "signal"


async def test_input_of_any_size_may_be_echoed_or_ignored(h):
    echoed = await h.call(run_process(["cat"], stdin="é" * 500_000))
    assert echoed.stdout_chars_cut == 500_000 - 2**16 and "\\x" not in echoed.stdout
    assert (await h.call(run_process(["true"], stdin="x" * 500_000))).status == "success"
    assert (await h.call(run_process(["cat"]))).stdout == ""


async def test_bytes_that_are_not_text_are_spelled_out(h):
    assert (await h.call(run_process(["printf", r"a\377b\303"]))).stdout == r"a\xffb\xc3"


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (run_process(["no-such-command"]), "'no-such-command' was not found: install it"),
        (run_process(["ls"], cwd="/no/such"), "'/no/such': there is no such folder"),
        (run_process([__file__]), "can't be run: .*Permission denied"),
        (run_process([]), "a list of a command and its arguments"),
        (run_process(["ls"], timeout=0), "`timeout` must be above zero"),
    ],
)
async def test_a_command_that_cannot_start_says_why(h, call, complaint):
    before = psutil.Process().num_fds()
    with pytest.raises(Failed, match=complaint):
        await h.call(call)
    assert psutil.Process().num_fds() <= before


async def test_forgetting_the_extension_is_an_error_and_starts_nothing(tmp_path):
    async with open_harness(tmp_path / "j.db", author, deps={}) as h:
        with pytest.raises(Failed, match=r"pass `harness_ext\.process\.processes`"):
            await h.call(stream(["touch", str(tmp_path / "ran")]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("json_lines", [False, True])
async def test_a_flood_with_no_newline_fills_neither_memory_nor_journal(run, tmp_path, json_lines):
    tracemalloc.start()
    try:
        summary = await run(
            sh(r"head -c 100000000 /dev/zero | tr '\0' x; printf '\n7'"), json_lines=json_lines
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary.stdout_chars_cut == 100_000_002 - 2**16
    assert summary.result == (7 if json_lines else None)
    assert peak_bytes < 20e6 and len(stored(tmp_path)) < 10e6


@pytest.mark.parametrize("escape", ["", "os.setpgid(0, 0)", "os.setsid()"])
async def test_a_descendant_that_holds_the_pipe_and_ignores_sigterm_is_killed(run, escape):
    script = f"""
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
wait, ready = os.pipe()
if not os.fork():
    {escape}
    print(os.getpid(), end="", flush=True)
    os.write(ready, b".")
    time.sleep(30)
os.read(wait, 1)
"""
    summary = await run(python(script), grace=0.1)
    assert summary.status == "success" and summary.duration_seconds < 10
    assert not running(summary.stdout)


async def test_a_pipe_held_by_a_process_out_of_reach_does_not_hang_the_call(run):
    script = """
import subprocess
print(subprocess.Popen(["/bin/sleep", "30"], env={}, start_new_session=True).pid)
"""
    summary = await run(python(script))
    psutil.Process(int(summary.stdout)).kill()
    assert summary.duration_seconds < 10


async def test_one_commands_end_leaves_the_others_running(h, tmp_path):
    other = await h.start(
        run_process(sh("until [ -e go ]; do sleep 0.01; done"), cwd=str(tmp_path))
    )
    await h.call(run_process(["sleep", "0.1"]))
    (tmp_path / "go").touch()
    assert (await other.result()).status == "success"


@pytest.mark.parametrize("how", ["abort", "close"])
async def test_an_abort_or_a_close_stops_the_command(tmp_path, how):
    send, printed = trio.open_memory_channel(10)
    options = {"grace": 0.1, "on_meaningful": send.send}
    async with open_harness(tmp_path / "j.db", processes, author, deps=options) as h:
        handle = await h.start(stream(sh(STUBBORN)))
        pid = (await printed.receive()).text
        if how == "abort":
            await handle.abort()
            outcome = await handle.outcome()
            assert (outcome.status, outcome.output, running(pid)) == ("aborted", pid, False)
    assert not running(pid)


async def test_a_secret_is_passed_only_if_granted_and_is_never_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "tok-1234567890")
    monkeypatch.setenv("OTHER_API_KEY", "not-for-children")
    monkeypatch.setenv("COLOUR", "green")
    ext = Extension("deploys")
    deploy = ext.add(process_tool("deploy", grant=["DEPLOY_TOKEN"]))
    show = sh("echo $DEPLOY_TOKEN,$OTHER_API_KEY,$COLOUR")
    in_halves = sh(
        "printf %.7s $DEPLOY_TOKEN; echo $DEPLOY_TOKEN >&2; sleep 0.1; echo ${DEPLOY_TOKEN#???????}"
    )
    async with open_harness(tmp_path / "j.db", processes, ext) as h:
        assert (await h.call(run_process(show))).stdout == ",,green\n"
        assert (await h.call(deploy(show))).stdout == "[REDACTED],,green\n"
        halves = await h.call(deploy(in_halves))
        assert halves.stdout == halves.stderr == "[REDACTED]\n"
    assert b"[REDACTED]" in stored(tmp_path)
    assert b"tok-123" not in stored(tmp_path) and b"4567890" not in stored(tmp_path)


async def test_a_virtual_clock_does_not_time_a_real_command_out(run, autojump_clock):
    assert (await run(sh("sleep 0.05; echo done"))).stdout == "done\n"


def test_it_all_works_on_asyncio(tmp_path):
    async def main():
        printed = asyncio.Queue()
        options = {"grace": 0.1, "on_meaningful": printed.put}
        async with harness.aio.open_harness(
            tmp_path / "j.db", processes, author, deps=options
        ) as h:
            assert (await h.call(run_process(["cat"], stdin="hi"))).stdout == "hi"
            assert (await h.call(run_process(["true"], stdin="x" * 500_000))).status == "success"
            assert (await h.call(run_process(["sleep", "30"], timeout=0.1))).reason == "backstop"
            handle = await h.start(stream(sh(STUBBORN)))
            pid = (await printed.get()).text
            await handle.abort()
            assert (await handle.outcome()).status == "aborted" and not running(pid)
            await h.start(stream(sh(STUBBORN)))
            pid = (await printed.get()).text
        assert not running(pid)

    asyncio.run(main())
