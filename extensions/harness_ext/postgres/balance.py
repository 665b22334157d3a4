"""Evens out the journals among workers. Each works out the same plan, and does its own part."""

from collections.abc import Iterable, Mapping

from harness_ext.postgres.database import Database

TICK_SECONDS = 0.5
SETTLED_SECONDS = 1
"""A journal counts once it has been held for so long. Most small ones are gone by then."""
_PRESENCE = "interval '3 s'"
_UNSYNCED = "SET LOCAL synchronous_commit = off; "
_SHOW_UP = f"""{_UNSYNCED}
INSERT INTO harness.workers VALUES ({{0}}, {{1}}, {{2}}, now() + {_PRESENCE})
    ON CONFLICT (name) DO UPDATE SET seen_until = excluded.seen_until;
DELETE FROM harness.workers WHERE name = ANY (ARRAY(
    SELECT name FROM harness.workers WHERE seen_until < now() FOR UPDATE SKIP LOCKED));
SELECT name, most FROM harness.workers WHERE kind = {{1}} AND seen_until > now()"""
_LOADS = f"""SELECT CASE WHEN heir_until > now() THEN coalesce(heir, owner) ELSE owner END, count(*)
    FROM harness.journals WHERE due_at <= now() AND (heir IS NOT NULL OR (owner IS NOT NULL
        AND claimed < (extract(epoch FROM now()) - {SETTLED_SECONDS}) * 1e6)) GROUP BY 1"""
_LOCKABLE = """ARRAY(
    SELECT id FROM harness.journals WHERE id = ANY ({1}::bigint[]) FOR UPDATE SKIP LOCKED)"""
# A gift holds for as long as it is renewed, and never replaces a request that still does.
_GIVE = f"""{_UNSYNCED}
UPDATE harness.journals j SET heir = gift.heir, heir_until = now() + {_PRESENCE}
FROM unnest({{1}}::bigint[], {{2}}::text[]) gift (id, heir)
WHERE j.id = gift.id AND j.id = ANY ({_LOCKABLE}) AND owner = {{0}}
    AND (j.heir IS NULL OR j.heir IN (owner, gift.heir) OR heir_until <= now())"""
_KEEP = f"""{_UNSYNCED} UPDATE harness.journals SET heir = NULL
    WHERE id = ANY ({_LOCKABLE}) AND owner = {{0}} AND heir = ANY ({{2}}::text[])"""
_ASK_FOR = f"""{_UNSYNCED}
UPDATE harness.journals SET due_at = least(due_at, now()), heir = {{0}},
    heir_until = now() + interval '1 s'
WHERE owner IS NULL AND (heir IS NULL OR heir_until <= now()) AND id = ANY (ARRAY(
    SELECT id FROM harness.journals WHERE id = ANY (ARRAY(
        SELECT id FROM harness.parts_of((SELECT id FROM harness.journals WHERE name = {{1}}))
        WHERE owner IS NULL
            AND part IN (SELECT harness.slot(key) % parts FROM unnest({{2}}::text[]) key)
    )) FOR UPDATE SKIP LOCKED))"""
_PROMISED = """SELECT id FROM harness.journals
    WHERE id = ANY ({1}::bigint[]) AND heir != {0} AND heir_until > now()"""


def heirs_of(giver: str, loads: Mapping[str, int], most: Mapping[str, int]) -> list[str]:
    """Who gets a journal from one worker, until no two differ by more than one. Some are full."""
    held, heirs = {name: loads.get(name, 0) for name in sorted(most)}, []
    while takers := [name for name in held if held[name] < most[name]]:
        heaviest, lightest = max(held, key=held.__getitem__), min(takers, key=held.__getitem__)
        if held[heaviest] - held[lightest] < 2:
            break
        held[heaviest] -= 1
        held[lightest] += 1
        heirs += [lightest] * (heaviest == giver)
    return heirs


class Balance:
    """One worker's part. Those of one `kind` can run each other's journals."""

    def __init__(self, database: Database, name: str, kind: str) -> None:
        self._database, self._name, self._kind = database, name, kind
        self._gifts: dict[int, str] = {}

    def tick(self, most: int, held: list[int], spare: Iterable[int], kept: set[int]) -> set[int]:
        """The journals that are to be handed over, be it to a worker or to a repartition.

        Of those that are `held`, it gives away the first of `spare`, and none that is `kept`.
        """
        with self._database.connection(self._database.first_silence_seconds) as connection:
            peers = dict[str, int](connection.read(_SHOW_UP, self._name, self._kind, most))
            gifts = {id: heir for id, heir in self._gifts.items() if id in held}
            if void := {id: heir for id, heir in gifts.items() if id in kept or heir not in peers}:
                connection.read(_KEEP, self._name, [*void], [*void.values()])
            self._gifts = gifts = {id: heir for id, heir in gifts.items() if id not in void}
            if len(peers) > 1 and (spare := [id for id in spare if id not in gifts]):
                heirs = heirs_of(self._name, dict(connection.read(_LOADS)), peers)
                gifts |= zip(spare, heirs, strict=False)
            if gifts:
                connection.read(_GIVE, self._name, [*gifts], [*gifts.values()])
            return {id for (id,) in connection.read(_PROMISED, self._name, held)} if held else set()

    def ask_for(self, journal: str, keys: list[str]) -> None:
        """Make the partitions of these keys due for this worker alone, unless they have owners."""
        with self._database.connection(self._database.first_silence_seconds) as connection:
            connection.read(_ASK_FOR, self._name, journal, keys)

    def leave(self) -> None:
        """Be given no more."""
        with self._database.connection(self._database.first_silence_seconds) as connection:
            connection.read(_UNSYNCED + "DELETE FROM harness.workers WHERE name = {0}", self._name)
