UPDATE harness.format SET number = 2;

-- Each journal's records are migrated by its next owner, so a worker of format 1 that is still up
-- finishes what it holds. It can't claim a migrated journal, since its claims don't set `claimed`.
ALTER TABLE harness.journals
    ADD format integer NOT NULL DEFAULT 1,
    ADD claimed bigint NOT NULL DEFAULT 0,  -- The epoch that the last claim gave.
    ADD move jsonb,                         -- The last move that it took part in.
    ADD CONSTRAINT "a journal has a later format: upgrade Harness"
        CHECK (format = 1 OR owner IS NULL OR claimed = epoch);

-- Behind a pooler, a session's settings don't last.
ALTER FUNCTION harness.commit SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off;

-- Notifications carry the id of a journal for its owner, or nothing, for any worker.
CREATE OR REPLACE FUNCTION harness.put(_name text, _command text, _lease float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE _row harness.journals;
BEGIN
    INSERT INTO harness.journals AS j (name, due_at) VALUES (_name, now())
        ON CONFLICT (name) DO UPDATE SET due_at = least(j.due_at, now()),
            passed_until = least(j.passed_until, now() + _lease * interval '1 s')
        RETURNING * INTO _row;
    -- A move takes the row's lock too, so a command is either refused or goes with the journal.
    IF _row.move ->> 'state' != 'arrived' THEN
        RAISE 'the journal % was moved to %: send commands there', _name, _row.move ->> 'to';
    END IF;
    INSERT INTO harness.commands (journal, command) VALUES (_row.id, _command);
    PERFORM pg_notify('harness', CASE WHEN _row.owner IS NULL THEN '' ELSE _row.id::text END);
END $$;
