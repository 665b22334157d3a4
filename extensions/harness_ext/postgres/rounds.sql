-- The statements that run most often, each doing much at once. See rounds.py and glance.py.

-- The next commands of each journal that this epoch owns, or else a row with no number. With each
-- come its reply's stream and its work's id, if the journal has no such thing.
CREATE OR REPLACE FUNCTION harness.mail(_journals bigint[], _epochs bigint[], _known bigint[])
RETURNS TABLE (journal bigint, number bigint, command text, no_stream text, no_id text)
STABLE LANGUAGE sql AS $$
    SELECT mine.id, c.number, c.command,
        (SELECT named.stream WHERE NOT EXISTS (
            SELECT FROM harness.events e WHERE e.journal = mine.id AND e.stream = named.stream
                AND harness.head(e.stream) = harness.head(named.stream)
                AND hashtext(e.stream) = hashtext(named.stream) OFFSET 0)),
        (SELECT named.id WHERE NOT EXISTS (
            SELECT FROM harness.tasks t WHERE t.journal = mine.id AND t.id = named.id
                AND harness.head(t.id) = harness.head(named.id)
                AND hashtext(t.id) = hashtext(named.id) OFFSET 0))
    FROM unnest(_journals, _epochs) mine (id, epoch), LATERAL (
        SELECT number, command, substr(command, 1, 500) AS start FROM (
            SELECT *, sum(octet_length(command)) OVER (ORDER BY number) - octet_length(command) AS ahead
            FROM harness.commands WHERE journal = mine.id AND number != ALL (_known)
            ORDER BY number LIMIT 250
        ) oldest WHERE ahead < 1000000
        UNION ALL SELECT NULL, NULL, NULL
        WHERE mine.epoch IS DISTINCT FROM (SELECT epoch FROM harness.journals WHERE id = mine.id)
        OFFSET 0
    ) c, LATERAL (
        SELECT '@command/' || split_part(c.start, '"', 8) COLLATE "C" AS stream,
            split_part(c.start, '"', 12) COLLATE "C" AS id OFFSET 0
    ) named
$$;

-- Drops commands, makes commits that are each fenced as in `harness.commit`, and gives the `mail`.
-- Each commit that was made has a row with the number 0. A round is never sent twice.
CREATE OR REPLACE FUNCTION harness.round(
    _lease float8, _sync boolean, _applied json,
    _journals bigint[], _epochs bigint[], _numbers bigint[], _rarer json,
    _tasks json, _records text[], _events json,
    _mail_of bigint[], _mail_epochs bigint[], _known bigint[], _large json, _values text[]
) RETURNS TABLE (_journal bigint, _number bigint, _command text, _no_stream text, _no_id text)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan
SET lock_timeout = '5s' AS $$
DECLARE _stored bigint[] := '{}';
BEGIN
    -- A server's own default mustn't weaken a commit, and one that asks for more is kept.
    PERFORM set_config('synchronous_commit', CASE WHEN NOT _sync THEN 'off'
        ELSE replace(current_setting('synchronous_commit'), 'off', 'on') END, true);
    IF _applied IS NOT NULL THEN
        PERFORM harness.drop_applied(_applied);
    END IF;
    IF _journals != '{}' THEN
        WITH fenced AS (
            UPDATE harness.journals j
            SET commits = given.number, lease_until = clock_timestamp() + _lease * interval '1 s'
            FROM unnest(_journals, _epochs, _numbers) given (id, epoch, number)
            WHERE j.id = given.id AND j.epoch = given.epoch AND j.commits = given.number - 1
            RETURNING j.id
        ) SELECT ARRAY(TABLE fenced) INTO _stored;
    END IF;
    IF _rarer IS NOT NULL THEN
        _stored := _stored || ARRAY(
            SELECT id FROM json_to_recordset(_rarer) AS given (
                id bigint, epoch bigint, number bigint, forgotten json, erased json, dropped json,
                signals json, consumed json, posted json
            ) WHERE harness.commit(id, epoch, number, _lease, true, forgotten, erased, dropped,
                NULL, NULL, signals, consumed, posted, NULL, NULL)
        );
    END IF;
    IF _tasks IS NOT NULL THEN
        INSERT INTO harness.tasks
            SELECT journal, seq, id, depth, name, status, created_ms, record, dormant_until_ms
            FROM ROWS FROM (json_to_recordset(_tasks) AS (
                journal bigint, seq bigint, id text, depth integer, name text, status text,
                created_ms bigint, dormant_until_ms bigint
            ), unnest(_records)) given
                (journal, seq, id, depth, name, status, created_ms, dormant_until_ms, record)
            WHERE journal = ANY (_stored)
            ON CONFLICT (journal, seq) DO UPDATE
                SET name = excluded.name, status = excluded.status, record = excluded.record,
                    dormant_until_ms = excluded.dormant_until_ms;
    END IF;
    IF _large IS NOT NULL THEN
        PERFORM harness.put_large(ARRAY(
            SELECT (journal, seq, field, nullif(value, ''))::harness.large_values
            FROM ROWS FROM (
                json_to_recordset(_large) AS (journal bigint, seq bigint, field text),
                unnest(_values)
            ) given (journal, seq, field, value) WHERE journal = ANY (_stored)));
    END IF;
    IF _events IS NOT NULL THEN
        INSERT INTO harness.events
            SELECT journal, seq, at_ms, task, kind, detail, previous, stream
            FROM json_populate_recordset(NULL::harness.events, _events) WHERE journal = ANY (_stored);
    END IF;
    RETURN QUERY SELECT id, 0::bigint, NULL, NULL, NULL FROM unnest(_stored) id;
    IF _mail_of != '{}' THEN
        RETURN QUERY SELECT journal, number, command, no_stream COLLATE "default",
            no_id COLLATE "default" FROM harness.mail(_mail_of, _mail_epochs, _known);
    END IF;
END $$;

-- For a client: a row about the journal, and unless that is still at the revision `_seen`, one for
-- each reply and for each piece of work that it has. The record of unfinished work is left out.
CREATE OR REPLACE FUNCTION harness.glance(_name text, _seen text, _replies json, _ids json)
RETURNS TABLE (_kind text, _seq bigint, _key text, _text text) STABLE
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan
SET lock_timeout = '5s' AS $$
DECLARE _parts bigint[];
BEGIN
    SELECT ids, 'journal', format, ARRAY[id, epochs, changes]::text, move::text
    INTO _parts, _kind, _seq, _key, _text FROM harness.journals first, LATERAL (
        SELECT array_agg(id ORDER BY part) AS ids, sum(epoch) AS epochs, sum(commits) AS changes
        FROM harness.parts_of(first.id)
    ) parts WHERE name = _name;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    RETURN NEXT;
    IF _key IS DISTINCT FROM _seen THEN
        RETURN QUERY SELECT 'reply', found.seq, given.name, found.detail
        FROM json_each_text(_replies) given (name, slot), LATERAL (
            SELECT seq, detail FROM harness.events
            WHERE journal = harness.home(_parts, slot::integer) AND stream = name
                AND harness.head(stream) = harness.head(name) AND hashtext(stream) = hashtext(name)
            ORDER BY seq DESC LIMIT 1
        ) found UNION ALL SELECT 'task', found.seq, given.work, found.record
        FROM json_each_text(_ids) given (work, slot), LATERAL (
            SELECT seq, CASE WHEN status != 'unfinished' THEN harness.record(journal, seq, record) END
                AS record FROM harness.tasks
            WHERE journal = harness.home(_parts, slot::integer) AND id = work
                AND harness.head(id) = harness.head(work) AND hashtext(id) = hashtext(work) OFFSET 0
        ) found;
    END IF;
END $$;
