"""The clients' stories, told again on PostgreSQL."""

# ruff: noqa: F401, F811
import threading

import pytest

from harness import connect_async
from harness_ext.postgres import delete_journal
from harness_ext.postgres.store import PostgresStore
from tests.clients.counting import app, double
from tests.clients.doors import door_to
from tests.clients.test_order import (
    test_a_signal_that_is_discarded_before_a_retry_is_not_delivered,
    test_an_id_is_free_for_the_command_after_its_deletion,
)
from tests.clients.test_parity import (
    shop,
    test_doubt_is_settled_and_work_retried_alike,
    test_signals_questions_and_entries_go_alike,
    test_work_is_held_and_aborted_alike,
    test_work_is_started_found_and_refused_alike,
)
from tests.clients.test_reads import (
    client,
    test_a_read_shows_the_commands_that_came_before_it,
    test_a_watch_raises_once_its_journal_is_deleted,
)
from tests.kernel.conftest import ext, log, opened


@pytest.fixture
def location(url):
    return url


@pytest.fixture
def delete(url):
    return lambda: delete_journal(url)


@pytest.fixture
def through(location):
    return lambda h: door_to("async", h, location, shop)


async def test_a_runner_reads_commands_in_a_thread_and_a_lots_replies_at_once(
    location, opened, monkeypatch
):
    reads, latest_of = [], PostgresStore.latest_of

    def noted(self, streams):
        reads.append((threading.get_ident(), len(streams)))
        return latest_of(self, streams)

    monkeypatch.setattr(PostgresStore, "latest_of", noted)
    async with connect_async(location) as sender:
        started = [await sender.start(double(n)) for n in range(5)]
        async with opened(app):
            assert [await each.result() for each in started] == [0, 2, 4, 6, 8]
    assert [count for _, count in reads if count] == [5]
    assert threading.get_ident() not in dict(reads)
