UPDATE harness.format SET number = 2;

-- Each journal's records are migrated by its next owner, so a worker of format 1 that is still up
-- finishes what it holds. It can't claim a migrated journal, since its claims don't set `claimed`.
ALTER TABLE harness.journals
    ADD format integer NOT NULL DEFAULT 1,
    ADD claimed bigint NOT NULL DEFAULT 0,  -- The epoch that the last claim gave.
    ADD move jsonb,                         -- The last move that it took part in.
    ADD CONSTRAINT "a journal has a later format: upgrade Harness"
        CHECK (format = 1 OR owner IS NULL OR claimed = epoch);

ALTER TABLE harness.tasks ADD dormant_until_ms bigint;
ALTER TABLE harness.tasks ALTER dormant_until_ms SET STATISTICS 0;
CREATE INDEX tasks_awake ON harness.tasks (journal, seq)
    WHERE status = 'unfinished' AND dormant_until_ms IS NULL;
CREATE INDEX tasks_dormant ON harness.tasks (journal, name, dormant_until_ms, seq)
    WHERE dormant_until_ms IS NOT NULL;
