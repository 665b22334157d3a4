CREATE TABLE harness.format AS SELECT 1 AS number;

CREATE TABLE harness.journals (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text COLLATE "C" NOT NULL UNIQUE,
    epoch bigint NOT NULL DEFAULT 0,    -- Grows with every claim and release.
    commits bigint NOT NULL DEFAULT 0,  -- How many this epoch has made.
    owner text,
    lease_until timestamptz,            -- Not indexed, so that renewing it touches no index.
    due_at timestamptz,                 -- Null while only a command could give it work.
    passed_by text[] NOT NULL DEFAULT '{}',  -- Workers that couldn't run all of it...
    passed_until timestamptz                 -- ...and when they may run what they can.
) WITH (fillfactor = 50);
CREATE INDEX journals_due ON harness.journals (due_at) WHERE due_at IS NOT NULL;

-- An index entry holds 2,704 bytes, and an id can be longer: ranges go by its head, and exact
-- matches by its hash.
CREATE FUNCTION harness.head(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT left($1, 500)';

CREATE TABLE harness.tasks (
    journal bigint, seq bigint, id text COLLATE "C" NOT NULL, depth integer NOT NULL,
    name text NOT NULL, status text NOT NULL, created_ms bigint NOT NULL, record text NOT NULL,
    PRIMARY KEY (journal, seq)
);
CREATE INDEX tasks_ids ON harness.tasks (journal, harness.head(id), hashtext(id));
CREATE INDEX tasks_not_completed ON harness.tasks (journal, status, seq)
    WHERE status != 'completed';
CREATE INDEX tasks_roots ON harness.tasks (journal, seq) WHERE depth = 0;

CREATE TABLE harness.events (
    journal bigint, seq bigint, at_ms bigint NOT NULL, task text COLLATE "C" NOT NULL,
    kind text NOT NULL, detail text NOT NULL, previous bigint NOT NULL, stream text COLLATE "C",
    PRIMARY KEY (journal, seq)
);
CREATE INDEX events_streams ON harness.events
    (journal, harness.head(stream), hashtext(stream), seq) WHERE stream IS NOT NULL;

CREATE TABLE harness.signals (
    journal bigint, seq bigint, task text COLLATE "C" NOT NULL, name text NOT NULL,
    key text COLLATE "C", value text NOT NULL, pending boolean NOT NULL,
    PRIMARY KEY (journal, seq)
);
CREATE INDEX signals_keys ON harness.signals (journal, harness.head(task), hashtext(key));
CREATE INDEX signals_pending ON harness.signals (journal, seq) WHERE pending;

-- A planner that took a long journal to be like the others, or as short as it was at the last
-- ANALYZE, would read all of it.
ALTER TABLE harness.tasks
    ALTER journal SET STATISTICS 0, ALTER depth SET STATISTICS 0, ALTER status SET STATISTICS 0;
ALTER TABLE harness.events ALTER journal SET STATISTICS 0;
ALTER TABLE harness.signals ALTER journal SET STATISTICS 0;

CREATE TABLE harness.commands (
    journal bigint, number bigint GENERATED ALWAYS AS IDENTITY, command text NOT NULL,
    PRIMARY KEY (journal, number)
);

CREATE FUNCTION harness.forget(_journal bigint, _roots json, _events json) RETURNS void
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE _root text;
BEGIN
    FOR _root IN SELECT json_array_elements_text(_roots) LOOP
        DELETE FROM harness.tasks WHERE journal = _journal AND id = _root
            AND harness.head(id) = harness.head(_root);
        DELETE FROM harness.signals WHERE journal = _journal AND task = _root
            AND harness.head(task) = harness.head(_root);
        -- "0" is the character after "/".
        DELETE FROM harness.tasks WHERE journal = _journal AND starts_with(id, _root || '/')
            AND harness.head(id) BETWEEN harness.head(_root || '/') AND harness.head(_root || '0');
        DELETE FROM harness.signals WHERE journal = _journal AND starts_with(task, _root || '/')
            AND harness.head(task) BETWEEN harness.head(_root || '/') AND harness.head(_root || '0');
    END LOOP;
    DELETE FROM harness.events WHERE journal = _journal
        AND seq = ANY (ARRAY(SELECT json_array_elements_text(_events)::bigint));
END $$;

-- A whole commit is one statement, so a client that freezes in the middle of one holds no lock.
-- False means that the caller no longer owns the journal, and that nothing was stored.
CREATE FUNCTION harness.commit(
    _journal bigint, _epoch bigint, _number bigint, _lease float8, _sync boolean,
    _forgotten json, _erased json, _tasks json, _events json, _signals json, _consumed json
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE _commits bigint;
BEGIN
    -- The lock makes a claim come wholly before this commit or wholly after it.
    SELECT commits INTO _commits FROM harness.journals
        WHERE id = _journal AND epoch = _epoch FOR UPDATE;
    IF _commits IS DISTINCT FROM _number - 1 THEN
        -- A commit that is sent again, because its reply was lost, is already here.
        RETURN _commits IS NOT DISTINCT FROM _number;
    END IF;
    IF NOT _sync THEN
        SET LOCAL synchronous_commit = off;
    END IF;
    IF _forgotten IS NOT NULL OR _erased IS NOT NULL THEN
        PERFORM harness.forget(_journal, _forgotten, _erased);
    END IF;
    INSERT INTO harness.tasks
        SELECT _journal, seq, id, depth, name, status, created_ms, record
        FROM json_populate_recordset(NULL::harness.tasks, _tasks)
        ON CONFLICT (journal, seq) DO UPDATE SET status = excluded.status, record = excluded.record;
    INSERT INTO harness.events
        SELECT _journal, seq, at_ms, task, kind, detail, previous, stream
        FROM json_populate_recordset(NULL::harness.events, _events);
    IF _signals IS NOT NULL OR _consumed IS NOT NULL THEN
        INSERT INTO harness.signals
            SELECT _journal, seq, task, name, key, value, pending
            FROM json_populate_recordset(NULL::harness.signals, _signals);
        UPDATE harness.signals SET pending = false WHERE journal = _journal
            AND seq = ANY (ARRAY(SELECT json_array_elements_text(_consumed)::bigint));
    END IF;
    UPDATE harness.journals
        SET commits = _number, lease_until = clock_timestamp() + _lease * interval '1 s'
        WHERE id = _journal;
    RETURN true;
END $$;

-- Notifications carry the id of a journal for its owner, or nothing, for any worker.
CREATE FUNCTION harness.put(_name text, _command text, _lease float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE _row harness.journals;
BEGIN
    INSERT INTO harness.journals AS j (name, due_at) VALUES (_name, now())
        ON CONFLICT (name) DO UPDATE SET due_at = least(j.due_at, now()),
            passed_until = least(j.passed_until, now() + _lease * interval '1 s')
        RETURNING * INTO _row;
    INSERT INTO harness.commands (journal, command) VALUES (_row.id, _command);
    PERFORM pg_notify('harness', CASE WHEN _row.owner IS NULL THEN '' ELSE _row.id::text END);
END $$;

CREATE FUNCTION harness.release(
    _journal bigint, _epoch bigint, _lease float8, _due_seconds float8, _passed boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE _due timestamptz := now() + _due_seconds * interval '1 s';
BEGIN
    -- `put` takes this lock too, so its command is either seen below or finds no owner.
    PERFORM FROM harness.journals WHERE id = _journal AND epoch = _epoch FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF EXISTS (SELECT FROM harness.commands WHERE journal = _journal) THEN
        _due := now();
    ELSIF NOT EXISTS (
        SELECT FROM harness.tasks WHERE journal = _journal AND status = 'unfinished'
    ) THEN
        _due := NULL;
        _passed := false;
    END IF;
    UPDATE harness.journals SET epoch = epoch + 1, owner = NULL, lease_until = NULL,
        due_at = CASE WHEN _passed THEN now() ELSE _due END,
        passed_until = _due + _lease * interval '1 s',
        passed_by = CASE
            WHEN _passed THEN (owner || array_remove(passed_by, owner))[:1000] ELSE '{}' END
        WHERE id = _journal;
    IF _passed OR _due <= now() THEN
        NOTIFY harness;
    END IF;
END $$;
