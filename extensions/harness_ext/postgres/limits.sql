-- The limits, rates and exclusive keys that the partitions of a journal share. Only
-- `harness.exchange` changes these tables, in a partition's commit, so its owner's epoch fences it.
-- They have no foreign keys, whose locks on a partition's row would deadlock with its commits.

CREATE TABLE IF NOT EXISTS harness.limit_users (
    journal bigint PRIMARY KEY, whole bigint NOT NULL,
    epoch bigint, commits bigint, reply json,  -- Of its last exchange, whose reply may be lost.
    stalls text, stalled bigint[]              -- Its last report, and the numbers in that.
);
CREATE INDEX IF NOT EXISTS limit_users_wholes ON harness.limit_users (whole);

CREATE TABLE IF NOT EXISTS harness.limit_asks (
    journal bigint, number bigint, whole bigint NOT NULL, work text NOT NULL,
    rank bigint[] NOT NULL, places jsonb NOT NULL, no_wait boolean NOT NULL,
    queue text COLLATE "C",  -- Empty until it has been looked at, and null once it is answered.
    refused_by text,
    PRIMARY KEY (journal, number)
);
CREATE INDEX IF NOT EXISTS limit_queues ON harness.limit_asks (whole, queue, rank)
    WHERE queue IS NOT NULL;
CREATE INDEX IF NOT EXISTS limit_answers ON harness.limit_asks (journal) WHERE queue IS NULL;

CREATE TABLE IF NOT EXISTS harness.limit_holds (
    journal bigint, number bigint, whole bigint NOT NULL, work text, name text NOT NULL,
    key text NOT NULL, gate text COLLATE "C" NOT NULL, period_ms bigint NOT NULL,
    until_ms bigint,  -- A beginning under a rate is held by nobody until then.
    serial bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY  -- A publication needs a key.
);
CREATE INDEX IF NOT EXISTS limit_holders ON harness.limit_holds (journal, number);
CREATE INDEX IF NOT EXISTS limit_gates ON harness.limit_holds (whole, gate);
CREATE INDEX IF NOT EXISTS limit_periods ON harness.limit_holds (whole, until_ms)
    WHERE until_ms IS NOT NULL;

-- Who shares a limit can differ from worker to worker, so a hold can be in the way of several queues.
CREATE TABLE IF NOT EXISTS harness.limit_sharers (
    whole bigint, name text, queue_name text, PRIMARY KEY (whole, name, queue_name)
);

-- How many holds each gate has, so that a wide limit costs no more than a narrow one.
CREATE TABLE IF NOT EXISTS harness.limit_counts (
    whole bigint, gate text COLLATE "C", count bigint NOT NULL, PRIMARY KEY (whole, gate)
) WITH (fillfactor = 50);

CREATE OR REPLACE FUNCTION harness.gate(_name text, _key text) RETURNS text STABLE LANGUAGE sql AS $$
    SELECT left(_name || '/' || _key, 200) || CASE WHEN length(_name || _key) < 199 THEN ''
        ELSE encode(sha256(convert_to(_name || '/' || _key, 'UTF8')), 'hex') END
$$;

CREATE OR REPLACE FUNCTION harness.hold(_whole bigint, _journal bigint, _work text, _places jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH held AS (
        INSERT INTO harness.limit_holds
        SELECT _journal, number, _whole, _work, name, key, harness.gate(name, key), period_ms
        FROM jsonb_to_recordset(_places)
            AS place (number bigint, name text, key text, period_ms bigint)
        RETURNING gate
    )
    INSERT INTO harness.limit_counts AS old SELECT _whole, gate, count(*) FROM held GROUP BY gate
        ON CONFLICT (whole, gate) DO UPDATE SET count = old.count + excluded.count;
END $$;

-- Looks at the asks in some queues, all in one order. An ask gets all its places or none, and
-- otherwise waits in the queue of the first that is full.
CREATE OR REPLACE FUNCTION harness.let_through(_whole bigint, _journal bigint, _queues text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE _ask record; _full text; _first boolean; _holder text; _after bigint[] := '{}';
    _depth bigint := 2;
BEGIN
    <<deeper>> LOOP
        FOR _ask IN
            SELECT head.* FROM (SELECT DISTINCT unnest(_queues) AS name) open, LATERAL (
                SELECT *, row_number() OVER (ORDER BY rank) AS position FROM harness.limit_asks
                WHERE whole = _whole AND queue = open.name AND rank > _after
                ORDER BY rank LIMIT _depth
            ) head ORDER BY rank
        LOOP
            CONTINUE WHEN _ask.queue != ALL (_queues);
            SELECT harness.gate(sharers[1], key), number = _ask.number INTO _full, _first
            FROM jsonb_to_recordset(_ask.places)
                AS place (number bigint, key text, sharers text[], most bigint)
            WHERE most <= (
                SELECT sum((SELECT count FROM harness.limit_counts
                    WHERE whole = _whole AND gate = harness.gate(sharer, key)))
                FROM unnest(sharers) sharer
            ) ORDER BY harness.gate(sharers[1], key) != _ask.queue, number LIMIT 1;
            IF _full = _ask.queue THEN
                _queues := array_remove(_queues, _full);
                CONTINUE;
            END IF;
            _holder := NULL;
            IF _full IS NULL THEN
                PERFORM harness.hold(_whole, _ask.journal, _ask.work, _ask.places);
            ELSIF _first AND _ask.no_wait THEN
                SELECT work INTO _holder FROM harness.limit_holds
                    WHERE whole = _whole AND gate = _full;
            END IF;
            UPDATE harness.limit_asks
                SET queue = CASE WHEN _holder IS NULL THEN _full END, refused_by = _holder
                WHERE journal = _ask.journal AND number = _ask.number;
            IF _ask.journal != _journal AND (_full IS NULL OR _holder IS NOT NULL) THEN
                PERFORM pg_notify('harness', 'g' || _ask.journal);
            END IF;
            IF _ask.position = _depth THEN  -- The next in its queue may come before all the rest.
                _after := _ask.rank;
                _depth := _depth * 4;
                CONTINUE deeper;
            END IF;
        END LOOP;
        RETURN;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION harness.exchange(
    _whole bigint, _journal bigint, _epoch bigint, _commits bigint, _told jsonb
) RETURNS json LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '5s' AS $$
DECLARE _user harness.limit_users; _now bigint; _reply json; _queues text[]; _gates text[];
    _limit record;
    _freed bigint[] := ARRAY(SELECT jsonb_array_elements_text(_told -> 'freed'));
    _spent bigint[] := ARRAY(SELECT jsonb_array_elements_text(_told -> 'spent'));
BEGIN
    IF current_setting('transaction_isolation') != 'read committed' THEN
        RAISE serialization_failure USING MESSAGE = 'the default isolation level has been raised';
    END IF;
    SELECT * INTO _user FROM harness.limit_users WHERE journal = _journal;
    IF (_user.epoch, _user.commits) = (_epoch, _commits) THEN
        RETURN _user.reply;
    ELSIF NOT FOUND AND _told - 'look' - 'now_ms' = '{}' AND NOT EXISTS (
        SELECT FROM harness.limit_users WHERE whole = _whole AND stalls IS NOT NULL
    ) THEN
        RETURN '{}';
    END IF;
    -- A grant that a crash of the server undid would be given a second time.
    PERFORM set_config('synchronous_commit',
        replace(current_setting('synchronous_commit'), 'off', 'on'), true);
    PERFORM pg_advisory_xact_lock(hashtext('harness limits'), _whole::bit(32)::int);
    _now := coalesce((_told -> 'now_ms')::bigint, extract(epoch FROM clock_timestamp()) * 1000);

    IF _user.epoch IS DISTINCT FROM _epoch THEN  -- All that an earlier owner had comes free.
        INSERT INTO harness.limit_users VALUES (_journal, _whole)
            ON CONFLICT (journal) DO UPDATE SET stalls = NULL;
        _freed := ARRAY(SELECT number FROM harness.limit_asks WHERE journal = _journal);
        _spent := ARRAY(SELECT number FROM harness.limit_holds WHERE journal = _journal);
    END IF;
    UPDATE harness.limit_holds SET journal = NULL, work = NULL, until_ms = _now + period_ms
        WHERE journal = _journal AND number = ANY (_spent);
    FOR _limit IN SELECT * FROM jsonb_to_recordset(_told -> 'limits')
        AS each (name text, queue_name text, period_ms bigint)
    LOOP
        INSERT INTO harness.limit_sharers VALUES (_whole, _limit.name, _limit.queue_name)
            ON CONFLICT DO NOTHING;
        UPDATE harness.limit_holds
            SET until_ms = until_ms - period_ms + _limit.period_ms, period_ms = _limit.period_ms
            WHERE whole = _whole AND until_ms IS NOT NULL AND name = _limit.name
                AND period_ms != _limit.period_ms;
    END LOOP;
    WITH withdrawn AS (
        DELETE FROM harness.limit_asks WHERE journal = _journal AND number = ANY (_freed)
        RETURNING queue
    ), freed AS (
        DELETE FROM harness.limit_holds WHERE journal = _journal AND number = ANY (_freed)
        RETURNING name, key, gate
    ), over AS (
        DELETE FROM harness.limit_holds WHERE whole = _whole AND until_ms <= _now
        RETURNING name, key, gate
    ), gone AS (TABLE freed UNION ALL TABLE over)
    SELECT ARRAY(SELECT gate FROM gone), ARRAY(
        TABLE withdrawn UNION SELECT harness.gate(queue_name, key)
        FROM gone JOIN harness.limit_sharers USING (name) WHERE whole = _whole
    ) INTO _gates, _queues;
    INSERT INTO harness.limit_counts AS old
        SELECT _whole, gate, -count(*) FROM unnest(_gates) gate GROUP BY gate
        ON CONFLICT (whole, gate) DO UPDATE SET count = old.count + excluded.count;

    PERFORM harness.hold(_whole, _journal, each ->> 0, jsonb_build_array(each -> 1))
        FROM jsonb_array_elements(_told -> 'held') each;
    INSERT INTO harness.limit_asks
        SELECT _journal, (places -> 0 -> 'number')::bigint, _whole, work, rank, places, no_wait, ''
        FROM jsonb_to_recordset(_told -> 'asks')
            AS ask (work text, rank bigint[], places jsonb, no_wait boolean);
    PERFORM harness.let_through(_whole, _journal, array_remove(_queues, NULL) || ''::text);
    DELETE FROM harness.limit_counts WHERE whole = _whole AND gate = ANY (_gates) AND count = 0;

    IF _told ? 'stalls' THEN
        UPDATE harness.limit_users SET stalls = _told ->> 'stalls',
            stalled = ARRAY(SELECT jsonb_array_elements_text(_told -> 'stalled')::bigint)
            WHERE journal = _journal;
    END IF;
    WITH answered AS (
        DELETE FROM harness.limit_asks WHERE journal = _journal AND queue IS NULL RETURNING *
    )
    SELECT json_build_object(
        'answers', (SELECT json_agg(json_build_array(number, refused_by) ORDER BY rank) FROM answered),
        -- Only a partition that changed something wakes when a period ends, so they don't all.
        'again_ms', (
            SELECT min(until_ms) - _now FROM harness.limit_holds
            WHERE whole = _whole AND until_ms IS NOT NULL
                AND (_queues != '{}' OR _spent != '{}' OR _told ? 'asks') AND EXISTS (
                    SELECT FROM harness.limit_asks WHERE whole = _whole AND queue IS NOT NULL)
        ),
        -- Each report, with those of its numbers that still wait or are still held.
        'reports', (
            SELECT json_agg(json_build_array(journal, stalls, ARRAY(
                SELECT number FROM harness.limit_asks
                WHERE journal = users.journal AND number = ANY (stalled) AND queue IS NOT NULL
            ), ARRAY(
                SELECT number FROM harness.limit_holds
                WHERE journal = users.journal AND number = ANY (stalled)
            )) ORDER BY journal)
            FROM harness.limit_users users
            WHERE _told ? 'look' AND whole = _whole AND stalls IS NOT NULL
        )
    ) INTO _reply;
    UPDATE harness.limit_users SET epoch = _epoch, commits = _commits,
        reply = json_build_object('answers', _reply -> 'answers', 'again_ms', _reply -> 'again_ms')
        WHERE journal = _journal;
    RETURN _reply;
END $$;

-- For a journal whose records have just come to their partitions, and that has no owner. What they
-- hold is held at once, and not only when each partition first runs.
CREATE OR REPLACE FUNCTION harness.limits_after_split(_whole bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM harness.limit_users WHERE whole = _whole;
    DELETE FROM harness.limit_asks WHERE whole = _whole;
    DELETE FROM harness.limit_counts WHERE whole = _whole;
    DELETE FROM harness.limit_holds WHERE whole = _whole AND until_ms IS NULL;
    INSERT INTO harness.limit_holds
        SELECT journal, 0, _whole, t.id, name_held, key, harness.gate(name_held, key), 0
        FROM harness.journals j JOIN harness.tasks t ON t.journal = j.id AND status = 'unfinished',
        -- JSON can spell a NUL, which the server won't parse. No key has one.
        regexp_replace(record, '(\\\\)|\\u0000', '\1', 'g') readable,
        json_to_record(readable::json) AS claim (exclusive text, holds json), LATERAL (
            SELECT '=', exclusive WHERE exclusive IS NOT NULL
            UNION ALL SELECT each ->> 0, each ->> 1 FROM json_array_elements(holds) each
        ) AS place (name_held, key)
        WHERE j.id = _whole OR j.whole = _whole;
    -- If it had no partitions, only its entries have its rates' beginnings. One whose work was
    -- deleted doesn't say its period, which the next ask corrects.
    INSERT INTO harness.limit_holds
        SELECT NULL, 0, _whole, NULL, place[1], place[2], harness.gate(place[1], place[2]),
            period_ms, at_ms + period_ms
        FROM harness.parts_of(_whole) j
        JOIN harness.events ON journal = j.id AND starts_with(stream, '@rate/'),
        regexp_match(stream, '^@rate/(.*?/[0-9]+)/(.*)$') place,
        LATERAL (SELECT coalesce(nullif(detail, 'null')::bigint, 86400000) AS period_ms OFFSET 0) rate
        WHERE at_ms + period_ms > extract(epoch FROM now()) * 1000
            AND NOT EXISTS (SELECT FROM harness.limit_holds WHERE whole = _whole AND until_ms IS NOT NULL);
    INSERT INTO harness.limit_counts
        SELECT _whole, gate, count(*) FROM harness.limit_holds WHERE whole = _whole GROUP BY gate;
    INSERT INTO harness.limit_users SELECT DISTINCT journal, _whole FROM harness.limit_holds
        WHERE whole = _whole AND journal IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION harness.forget_limits() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM harness.limit_asks WHERE journal = OLD.id;
    DELETE FROM harness.limit_users WHERE journal = OLD.id;
    DELETE FROM harness.limit_holds WHERE whole = OLD.id;
    DELETE FROM harness.limit_counts WHERE whole = OLD.id;
    DELETE FROM harness.limit_sharers WHERE whole = OLD.id;
    RETURN NULL;
END $$;
DROP TRIGGER IF EXISTS forget_limits ON harness.journals;
CREATE TRIGGER forget_limits AFTER DELETE ON harness.journals
    FOR EACH ROW EXECUTE FUNCTION harness.forget_limits();
