-- These are replaced at each migration. Workers of the format before may still be calling them.
-- Those that are called with no setting ahead of them have a `lock_timeout`, since a session that
-- waits for a lock doesn't notice that its client has given up.

-- To change or lock these rows, collect their ids in an ARRAY first. Joined with a UNION, a row that
-- another transaction has just changed, as by renewing its lease, can fail its recheck and be skipped.
CREATE OR REPLACE FUNCTION harness.parts_of(bigint) RETURNS SETOF harness.journals STABLE
LANGUAGE sql AS $$
    SELECT * FROM harness.journals WHERE id = $1 UNION ALL
    SELECT * FROM harness.journals WHERE whole = $1
$$;

-- As `slot_of` in harness.rules.partitions.
CREATE OR REPLACE FUNCTION harness.slot(text) RETURNS integer STABLE LANGUAGE sql AS $$
    SELECT ('x' || left(encode(sha256(convert_to(regexp_replace(
        split_part(split_part($1, '/', 1), '#', 1), '(@[0-9]{4}-[0-9T:.-]{14,18}Z(\+[0-9]+)?)+$', ''
    ), 'UTF8')), 'hex'), 7))::bit(28)::integer
$$;

-- Which of the ids of a journal's partitions has a slot.
CREATE OR REPLACE FUNCTION harness.home(bigint[], integer) RETURNS bigint IMMUTABLE
LANGUAGE sql AS 'SELECT $1[$2 % cardinality($1) + 1]';

-- Commands are added under this lock, shared, so they wait for no commit. Whoever must see them all
-- takes it alone, ahead of the journal's rows.
CREATE OR REPLACE FUNCTION harness.close_inbox(_whole bigint) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(hashtext('harness inbox'), (_whole % 2147483647)::integer) $$;
CREATE OR REPLACE FUNCTION harness.enter_inbox(_whole bigint) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock_shared(hashtext('harness inbox'), (_whole % 2147483647)::integer) $$;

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

-- A long text comes in `_long`, and the JSON only says where.
CREATE OR REPLACE FUNCTION harness.unfold(_text text, _long bytea) RETURNS text STABLE LANGUAGE sql AS $$
    SELECT CASE WHEN _long IS NULL OR NOT starts_with(_text, '@') THEN _text ELSE convert_from(substr(
        _long, split_part(substr(_text, 2), ' ', 1)::int, split_part(_text, ' ', 2)::int
    ), 'UTF8') END
$$;

-- A record with large values ends in `"apart":{"input":null}}`, and of two equal keys the later
-- one holds. The outer functions are inlined, so that any other record costs no look-up.
CREATE OR REPLACE FUNCTION harness.rejoined(_journal bigint, _seq bigint, _record text) RETURNS text
STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (
    SELECT coalesce(left(_record, -2) || string_agg(',' || to_json(field) || ':' || value, '')
        || '}}', _record) FROM harness.large_values WHERE journal = _journal AND seq = _seq
); END $$;
CREATE OR REPLACE FUNCTION harness.record(bigint, bigint, text) RETURNS text STABLE LANGUAGE sql
AS $$ SELECT CASE WHEN $3 LIKE '%:null}}' THEN harness.rejoined($1, $2, $3) ELSE $3 END $$;

CREATE OR REPLACE FUNCTION harness.bytes_apart(_journal bigint, _seq bigint) RETURNS bigint
STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (
    SELECT coalesce(sum(octet_length(value)), 0) FROM harness.large_values
    WHERE journal = _journal AND seq = _seq
); END $$;
CREATE OR REPLACE FUNCTION harness.bytes(bigint, bigint, text) RETURNS bigint STABLE LANGUAGE sql AS $$
    SELECT octet_length($3) + CASE WHEN $3 LIKE '%:null}}' THEN harness.bytes_apart($1, $2) ELSE 0 END
$$;

-- Each has a `journal`, `seq`, `field` and `value`, which is null for one that is to go. A long one
-- is unfolded last, since the server would copy it at each step of an array's making and reading.
CREATE OR REPLACE FUNCTION harness.put_large(_values harness.large_values[], _long bytea DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    DELETE FROM harness.large_values old USING unnest(_values) given WHERE given.value IS NULL
        AND (old.journal, old.seq, old.field) = (given.journal, given.seq, given.field);
    INSERT INTO harness.large_values
        SELECT journal, seq, field, harness.unfold(value, _long) FROM unnest(_values) WHERE value IS NOT NULL
        ON CONFLICT (journal, seq, field) DO UPDATE SET value = excluded.value;
END $$;

-- A commit of the usual size is one statement, so a client that freezes in it holds no lock.
-- False means that the caller no longer owns the journal, and that nothing was stored.
CREATE OR REPLACE FUNCTION harness.commit(
    _journal bigint, _epoch bigint, _number bigint, _lease float8, _sync boolean,
    _forgotten json, _erased json, _dropped json,
    _tasks json, _events json, _signals json, _consumed json, _posted json, _large json,
    _long bytea
) RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '5s'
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
    -- Work that has parked or ended leaves an entry in `tasks_awake`, which a scan marks as dead.
    -- Until the next vacuum, a restart would otherwise look up the row of each.
    IF _number % 256 = 0 OR octet_length(_tasks::text) > 20000 THEN
        PERFORM FROM harness.tasks WHERE journal = _journal AND status = 'unfinished'
            AND dormant_until_ms IS NULL ORDER BY seq DESC LIMIT 200;
    END IF;
    INSERT INTO harness.tasks
        SELECT _journal, seq, id, depth, name, status, created_ms, harness.unfold(record, _long),
            dormant_until_ms
        FROM json_populate_recordset(NULL::harness.tasks, _tasks)
        ON CONFLICT (journal, seq) DO UPDATE
            SET name = excluded.name, status = excluded.status, record = excluded.record,
                dormant_until_ms = excluded.dormant_until_ms;
    IF _large IS NOT NULL THEN
        PERFORM harness.put_large(ARRAY(
            SELECT (_journal, seq, field, value)::harness.large_values
            FROM json_populate_recordset(NULL::harness.large_values, _large)), _long);
    END IF;
    INSERT INTO harness.events
        SELECT _journal, seq, at_ms, task, kind, detail, previous, stream
        FROM json_populate_recordset(NULL::harness.events, _events);
    IF _signals IS NOT NULL OR _consumed IS NOT NULL THEN
        INSERT INTO harness.signals
            SELECT _journal, seq, task, name, key, harness.unfold(value, _long), pending,
                coalesce(sent_ms, 0)
            FROM json_populate_recordset(NULL::harness.signals, _signals);
        UPDATE harness.signals SET pending = false WHERE journal = _journal
            AND seq = ANY (ARRAY(SELECT json_array_elements_text(_consumed)::bigint));
    END IF;
    IF _posted IS NOT NULL THEN
        PERFORM harness.tell((harness.enqueue(coalesce(whole, id), NULL, _posted, _lease))._notes)
            FROM harness.journals WHERE id = _journal;
    END IF;
    UPDATE harness.journals
        SET commits = _number, lease_until = clock_timestamp() + _lease * interval '1 s'
        WHERE id = _journal;
    RETURN true;
END $$;

-- Deletes commands that have been applied, each given as [journal, epoch, commits, [numbers]]. A
-- server that has lost the commits which applied them keeps them, for the next owner.
CREATE OR REPLACE FUNCTION harness.drop_applied(_applied json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM harness.commands c USING (
        SELECT j.id, json_array_elements_text(given -> 3)::bigint AS number
        FROM json_array_elements(_applied) given, LATERAL (
            SELECT id FROM harness.journals WHERE id = (given ->> 0)::bigint
                AND epoch = (given ->> 1)::bigint AND commits >= (given ->> 2)::bigint OFFSET 0
        ) j
    ) applied WHERE c.journal = applied.id AND c.number = applied.number;
END $$;

-- Notifications carry the ids of journals for their owners, or nothing, for any worker.
CREATE OR REPLACE FUNCTION harness.tell(_notes text[]) RETURNS void LANGUAGE plpgsql
AS $$ BEGIN PERFORM pg_notify('harness', note) FROM unnest(_notes) note; END $$;

-- Gives what is to be told.
CREATE OR REPLACE FUNCTION harness.wake_all(_ids bigint[], _lease float8) RETURNS text[]
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE _unowned bigint[];
BEGIN
    _unowned := ARRAY(SELECT id FROM harness.journals WHERE id = ANY (_ids) AND owner IS NULL);
    IF _unowned != '{}' THEN
        -- One that is due already isn't locked, or its clients would take turns to commit.
        UPDATE harness.journals SET due_at = least(due_at, now()),
            passed_until = least(passed_until, now() + _lease * interval '1 s')
            WHERE id = ANY (_unowned) AND owner IS NULL
                AND (due_at <= now() AND passed_until <= now() + _lease * interval '1 s') IS NOT TRUE;
        RETURN ARRAY['', array_to_string(_ids, ' ')];
    END IF;
    RETURN ARRAY[array_to_string(_ids, ' ')];
END $$;

-- Takes pairs of a slot and a command, and gives the count of partitions, or 0 for no journal.
-- Nothing is stored if that isn't the count for which the caller chose the slots.
CREATE OR REPLACE FUNCTION harness.enqueue(
    _whole bigint, _count integer, _letters json, _lease float8, _long bytea DEFAULT NULL,
    OUT _parts integer, OUT _notes text[]
) LANGUAGE plpgsql SET lock_timeout = '5s'
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE _first harness.journals; _ids bigint[] := ARRAY[_whole];
BEGIN
    IF current_setting('transaction_isolation') != 'read committed' THEN
        RAISE serialization_failure USING MESSAGE = 'the default isolation level has been raised';
    END IF;
    PERFORM harness.enter_inbox(_whole);
    SELECT * INTO _first FROM harness.journals WHERE id = _whole;
    _parts := coalesce(_first.parts, 0);
    IF NOT FOUND OR _parts != _count THEN
        RETURN;
    ELSIF _first.move ->> 'state' != 'arrived' THEN
        RAISE 'the journal % was moved to %: send commands there', _first.name, _first.move ->> 'to';
    ELSIF _first.parts > 1 THEN
        _ids := ARRAY(SELECT id FROM harness.parts_of(_whole) ORDER BY part);
    END IF;
    WITH stored AS (
        INSERT INTO harness.commands (journal, command)
        SELECT harness.home(_ids, (letter ->> 0)::integer), harness.unfold(letter ->> 1, _long)
        FROM json_array_elements(_letters) letter RETURNING journal
    ) SELECT array_agg(DISTINCT journal) INTO _ids FROM stored;
    _notes := harness.wake_all(_ids, _lease);
END $$;

-- A client's `enqueue`. Commits that notify take turns on one lock until they are synced, so where
-- it `_may_commit`, it notifies in a second one. If that is lost, the workers' next looks make up.
CREATE OR REPLACE PROCEDURE harness.post(
    _name text, INOUT _count integer, _letters json, _lease float8, _long bytea, _may_commit boolean
) LANGUAGE plpgsql AS $$
DECLARE _notes text[];
BEGIN
    PERFORM set_config('synchronous_commit',
        replace(current_setting('synchronous_commit'), 'off', 'on'), true);
    SELECT * INTO _count, _notes FROM harness.enqueue(
        (SELECT id FROM harness.journals WHERE name = _name), _count, _letters, _lease, _long);
    IF _may_commit THEN
        COMMIT;
        SET LOCAL synchronous_commit = off;
    END IF;
    PERFORM harness.tell(_notes);
END $$;

-- For clients of format 1.
CREATE OR REPLACE FUNCTION harness.put(_name text, _command text, _lease float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE _count integer := 1;
BEGIN
    INSERT INTO harness.journals (name) SELECT _name
        WHERE NOT EXISTS (SELECT FROM harness.journals WHERE name = _name) ON CONFLICT DO NOTHING;
    CALL harness.post(_name, _count, json_build_array(json_build_array(0, _command)), _lease, NULL, false);
    IF _count != 1 THEN
        RAISE 'the journal % has partitions, or has just been deleted: upgrade Harness', _name;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION harness.release(
    _journal bigint, _epoch bigint, _lease float8, _due_seconds float8, _passed boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE _due timestamptz := now() + _due_seconds * interval '1 s';
BEGIN
    -- A command is either seen below, or finds no owner.
    PERFORM harness.close_inbox(coalesce(whole, id)) FROM harness.journals WHERE id = _journal;
    PERFORM FROM harness.journals WHERE id = _journal AND epoch = _epoch FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF EXISTS (SELECT FROM harness.commands WHERE journal = _journal) OR EXISTS (
        SELECT FROM harness.journals WHERE id = _journal AND heir != owner AND heir_until > now()
    ) THEN
        _due := now();
    ELSIF NOT EXISTS (
        SELECT FROM harness.tasks WHERE journal = _journal AND status = 'unfinished'
    ) AND NOT EXISTS (
        SELECT FROM harness.events WHERE journal = _journal AND stream IN ('@schedules', '@erasing')
            AND harness.head(stream) IN ('@schedules', '@erasing') AND detail != 'null'
    ) THEN
        _due := NULL;
        _passed := false;
    END IF;
    UPDATE harness.journals SET epoch = epoch + 1, owner = NULL, lease_until = NULL,
        heir = nullif(heir, owner),
        due_at = CASE WHEN _passed THEN now() ELSE _due END,
        passed_until = _due + _lease * interval '1 s',
        passed_by = CASE
            WHEN _passed THEN (owner || array_remove(passed_by, owner))[:1000] ELSE '{}' END
        WHERE id = _journal;
    IF _passed OR _due <= now() THEN
        NOTIFY harness;
    END IF;
END $$;
