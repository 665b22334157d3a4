-- These are replaced at each migration. Workers of the format before may still be calling them.

CREATE OR REPLACE FUNCTION harness.forget(_journal bigint, _roots json, _events json) RETURNS void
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

-- A commit of the usual size is one statement, so a client that freezes in it holds no lock.
-- False means that the caller no longer owns the journal, and that nothing was stored.
CREATE OR REPLACE FUNCTION harness.commit(
    _journal bigint, _epoch bigint, _number bigint, _lease float8, _sync boolean,
    _forgotten json, _erased json, _dropped json,
    _tasks json, _events json, _signals json, _consumed json
) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE _commits bigint; _seqs bigint[];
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
    IF _dropped IS NOT NULL THEN
        _seqs := ARRAY(SELECT json_array_elements_text(_dropped)::bigint);
        DELETE FROM harness.tasks WHERE journal = _journal AND seq = ANY (_seqs);
        DELETE FROM harness.signals WHERE journal = _journal AND seq = ANY (_seqs);
    END IF;
    INSERT INTO harness.tasks
        SELECT _journal, seq, id, depth, name, status, created_ms, record, dormant_until_ms
        FROM json_populate_recordset(NULL::harness.tasks, _tasks)
        ON CONFLICT (journal, seq) DO UPDATE
            SET name = excluded.name, status = excluded.status, record = excluded.record,
                dormant_until_ms = excluded.dormant_until_ms;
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

CREATE OR REPLACE FUNCTION harness.release(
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
    ) AND NOT EXISTS (
        SELECT FROM harness.events WHERE journal = _journal AND stream = '@schedules'
            AND harness.head(stream) = '@schedules' AND detail != 'null'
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
