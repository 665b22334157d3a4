"""Leases and fencing, when the network or the server fails."""

import select
import threading
import time
from contextlib import ExitStack, closing

import pytest

from harness import Extension, JournalBusy, JournalError, open_harness
from harness.journal import Batch, Event, open_inbox, open_store
from tests.postgres.server import execute


def write(store, seq, text="entry"):
    store.stage(Batch(events=[Event(seq, 0, "", "entry", text, 0, "log")]))
    store.commit()


def written(store):
    return [event.detail for event in store.events()]


def test_a_live_owner_keeps_its_journal_past_the_length_of_a_lease(url, relay):
    with open_store(f"{url}&lease=1") as owner:
        time.sleep(1.3)
        with pytest.raises(JournalBusy):
            open_store(relay.through(url))
        write(owner, 1)


def test_an_owner_that_was_cut_off_can_store_nothing_and_is_told_so(url, relay):
    with open_store(relay.through(f"{url}&lease=0.5")) as old:
        write(old, 1, "acknowledged")
        relay.is_cut = True
        with open_store(url) as new:
            relay.is_cut = False
            assert select.select([old.doorbell], [], [], 10)[0]
            for attempt in (old.confirm, old.commands, lambda: write(old, 2, "stale")):
                with pytest.raises(JournalError, match="no longer this runner's"):
                    attempt()
            old.close()
            write(new, 2, "new")
            assert written(new) == ["acknowledged", "new"]


async def test_a_runner_that_stalls_past_its_lease_begins_no_unsafe_body(url, relay):
    ext, begun = Extension("app"), []

    @ext.tool
    async def charge(n: int) -> None:
        begun.append(n)
        relay.is_cut = True
        open_store(url).close()  # The event loop stands still until another has taken over.
        relay.is_cut = False

    with pytest.raises(JournalError, match="no longer this runner's"):
        async with open_harness(relay.through(f"{url}&lease=0.5"), ext) as h:
            await h.start_all([charge(1), charge(2)])  # One commit says that both have begun.
            await h.idle()
    assert begun == [1]


def test_an_epoch_is_not_given_again_by_a_server_that_lost_the_claim(url, relay):
    with open_store(relay.through(url)) as old:
        execute(url, "UPDATE harness.journals SET epoch = 0, owner = NULL WHERE id = %s", (old.id,))
        with open_store(url) as new:
            write(new, 1, "new")
            with pytest.raises(JournalError, match="no longer this runner's"):
                write(old, 1, "old")


def test_an_owner_whose_lease_ran_out_goes_on_if_nobody_took_over(url, relay):
    with open_store(relay.through(f"{url}&lease=0.5")) as store:
        relay.is_cut = True
        time.sleep(0.6)
        relay.is_cut = False
        store.confirm()
        write(store, 1)
        assert store.has_runner()


def test_a_commit_is_one_round_trip(url, relay):
    with open_store(relay.through(f"{url}&lease=600")) as store:
        write(store, 1)
        before = relay.requests
        for seq in range(2, 52):
            write(store, seq)
            store.confirm()
        assert 50 <= relay.requests - before < 56  # The lease's own connection may be starting.


def test_a_commit_whose_reply_is_lost_is_stored_once_and_succeeds(url, relay):
    with open_store(relay.through(url)) as store:
        write(store, 1, "before")
        relay.lose_reply_to = b"unanswered"
        write(store, 2, "unanswered")
        write(store, 3, "after")
        assert relay.lose_reply_to is None
        assert written(store) == ["before", "unanswered", "after"]


def test_a_runner_stops_if_the_server_comes_back_without_its_last_commit(url):
    with open_store(url) as store:
        write(store, 1)
        execute(url, "UPDATE harness.journals SET commits = 0 WHERE id = %s", (store.id,))
        with pytest.raises(JournalError, match="lost commits"):
            write(store, 2)


def test_a_runner_and_a_client_wait_out_a_crash_of_the_server(server, url):
    with open_store(url) as store, closing(open_inbox(url)) as inbox:
        write(store, 1, "before")
        server.stop()
        starter = threading.Timer(0.3, server.start)
        starter.start()
        write(store, 2, "during")
        starter.join()
        inbox.put("after")
        assert select.select([store.doorbell], [], [], 10)[0]
        assert (written(store), store.commands()[0][1]) == (["before", "during"], "after")


def test_patience_with_a_server_that_stays_away_runs_out(url, relay):
    with open_store(relay.through(f"{url}&patience=0.2")) as store:
        relay.is_cut = True
        with pytest.raises(JournalError, match="can't reach"):
            write(store, 1)


@pytest.mark.timeout(30)
def test_many_journals_share_a_few_connections_and_leave_none_behind(database):
    count = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'few'"
    url = f"{database}?connections=2&application_name=few"
    with ExitStack() as stack:
        stores = [stack.enter_context(open_store(f"{url}&journal={n}")) for n in range(30)]
        threads = [threading.Thread(target=write, args=(store, 1)) for store in stores]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert all(written(store) == ["entry"] for store in stores)
        assert execute(database, count)[0][0] <= 3
    while execute(database, count) != [(0,)]:
        time.sleep(0.01)
