-- A publication of all tables refuses changes to one that has no key.
ALTER TABLE harness.format REPLICA IDENTITY FULL;
UPDATE harness.format SET number = 2;

-- Each journal's records are migrated by its next owner, so a worker of format 1 that is still up
-- finishes what it holds. It can't claim a migrated journal, since its claims don't set `claimed`.
ALTER TABLE harness.journals
    ADD format integer NOT NULL DEFAULT 1,
    ADD claimed bigint NOT NULL DEFAULT 0,  -- The epoch that the last claim gave.
    ADD move jsonb,                         -- The last move that it took part in.
    ADD CONSTRAINT "a journal has a later format: upgrade Harness"
        CHECK (format = 1 OR owner IS NULL OR claimed = epoch);

ALTER TABLE harness.signals ADD sent_ms bigint NOT NULL DEFAULT 0;

ALTER TABLE harness.tasks ADD dormant_until_ms bigint;
ALTER TABLE harness.tasks ALTER dormant_until_ms SET STATISTICS 0;
CREATE INDEX tasks_awake ON harness.tasks (journal, seq)
    WHERE status = 'unfinished' AND dormant_until_ms IS NULL;
CREATE INDEX tasks_dormant ON harness.tasks (journal, name, dormant_until_ms, seq)
    WHERE dormant_until_ms IS NOT NULL;

-- A record's large values, which are written only when they change. They follow it everywhere.
CREATE TABLE harness.large_values (
    journal bigint, seq bigint, field text COLLATE "C", value text NOT NULL,
    PRIMARY KEY (journal, seq, field),
    FOREIGN KEY (journal, seq) REFERENCES harness.tasks ON UPDATE CASCADE ON DELETE CASCADE
);
ALTER TABLE harness.large_values ALTER journal SET STATISTICS 0;

-- Each partition of a journal is a row. Only the first has the name, and the others refer to it.
ALTER TABLE harness.journals
    ALTER name DROP NOT NULL,
    ADD whole bigint,
    ADD part integer NOT NULL DEFAULT 0,
    ADD parts integer NOT NULL DEFAULT 1,
    ADD seq_floor bigint NOT NULL DEFAULT 0,
    ADD heir text,               -- Who is to have it next, or has it by such a gift...
    ADD heir_until timestamptz;  -- ...and until when nobody else may claim it.
CREATE INDEX journals_parts ON harness.journals (whole) WHERE whole IS NOT NULL;

-- The workers that are up. Those of one `kind` can run each other's journals.
CREATE TABLE harness.workers (
    name text PRIMARY KEY, kind text NOT NULL, most integer NOT NULL, seen_until timestamptz NOT NULL
);

-- Several times faster than the default, on a server that was built with it.
DO $$ BEGIN
    EXECUTE 'ALTER TABLE harness.tasks ALTER record SET COMPRESSION lz4;
        ALTER TABLE harness.large_values ALTER value SET COMPRESSION lz4;
        ALTER TABLE harness.events ALTER detail SET COMPRESSION lz4;
        ALTER TABLE harness.signals ALTER value SET COMPRESSION lz4;
        ALTER TABLE harness.commands ALTER command SET COMPRESSION lz4';
EXCEPTION WHEN feature_not_supported OR syntax_error THEN NULL;
END $$;
