-- All that an owner is about to read, at one moment. A row past a bound comes without its text.
-- The kinds are [r]ecord, [s]ignal, [e]ntry, and the [l]ast event. A signal's `_number` is twice its
-- `sent_ms`, and one more if it is pending.
CREATE OR REPLACE FUNCTION harness.fetch(_journal bigint, _asked jsonb) RETURNS TABLE (
    _kind text, _for text, _seq bigint, _id text, _text text, _name text, _key text, _number bigint
) LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
DECLARE _bytes_max bigint := _asked -> 'bytes_max';
BEGIN
    RETURN QUERY SELECT 'r', NULL, seq, id::text COLLATE "default",
        CASE WHEN coalesce(sum(harness.bytes(_journal, seq, record))
            OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) <= _bytes_max
            THEN harness.record(_journal, seq, record) END, NULL, NULL, NULL::bigint
    FROM jsonb_array_elements_text(_asked -> 'ids') given, LATERAL (
        SELECT * FROM harness.tasks WHERE journal = _journal AND id = given
            AND harness.head(id) = harness.head(given) AND hashtext(id) = hashtext(given) OFFSET 0
    ) found;

    RETURN QUERY SELECT kind, top, seq, id::text COLLATE "default",
        CASE WHEN fits AND sum(bytes * fits::int) OVER (ROWS UNBOUNDED PRECEDING) <= _bytes_max
            THEN CASE WHEN kind = 'r' THEN harness.record(_journal, seq, body) ELSE body END END,
        name, key::text COLLATE "default", sent_ms * 2 + pending::int
    FROM (
        SELECT each ->> 0 AS top, (each -> 1)::bigint AS rows_max, (each -> 2)::bigint AS bytes_max
        FROM jsonb_array_elements(_asked -> 'trees') each
    ) tree, LATERAL (
        SELECT *, count(*) OVER so_far <= rows_max AND sum(bytes) OVER so_far <= bytes_max AS fits
        FROM (
            SELECT 'r' AS kind, seq, id, record AS body, harness.bytes(_journal, seq, record) AS bytes,
                NULL AS name, NULL AS key, false AS pending, NULL::bigint AS sent_ms
            FROM harness.tasks WHERE journal = _journal AND starts_with(id, top || '/')
                AND harness.head(id) BETWEEN harness.head(top || '/') AND harness.head(top || '0')
            UNION ALL SELECT 's', seq, task, value, octet_length(value), name, key, pending, sent_ms
            FROM harness.signals WHERE journal = _journal AND task = top
                AND harness.head(task) = harness.head(top)
            UNION ALL SELECT 's', seq, task, value, octet_length(value), name, key, pending, sent_ms
            FROM harness.signals WHERE journal = _journal AND starts_with(task, top || '/')
                AND harness.head(task) BETWEEN harness.head(top || '/') AND harness.head(top || '0')
            LIMIT rows_max + 1
        ) first WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
    ) found;

    IF _asked -> 'keys' != '[]' THEN
        RETURN QUERY SELECT 's', NULL, seq, each ->> 0, found.value, name, each ->> 1,
            sent_ms * 2 + pending::int
        FROM jsonb_array_elements(_asked -> 'keys') each, LATERAL (
            SELECT * FROM harness.signals WHERE journal = _journal AND task = each ->> 0
                AND harness.head(task) = harness.head(each ->> 0)
                AND key = each ->> 1 AND hashtext(key) = hashtext(each ->> 1) LIMIT 1
        ) found;
    END IF;

    IF _asked -> 'streams' != '[]' THEN
        RETURN QUERY SELECT 'e', given, seq, task::text COLLATE "default",
            CASE WHEN fits AND sum(octet_length(detail)) OVER (ROWS UNBOUNDED PRECEDING) <= _bytes_max
                THEN detail END, kind, previous::text, at_ms
        FROM (
            SELECT each ->> 0 AS given, (each -> 1)::bigint AS rows_max
            FROM jsonb_array_elements(_asked -> 'streams') each
        ) wanted, LATERAL (
            SELECT *, row_number() OVER (ORDER BY seq DESC) <= rows_max AS fits FROM harness.events
            WHERE journal = _journal AND stream = given AND hashtext(stream) = hashtext(given)
                AND harness.head(stream) = harness.head(given)
            ORDER BY seq DESC LIMIT rows_max + 1
        ) found;
    END IF;

    IF (_asked -> 'last')::boolean THEN
        RETURN QUERY SELECT 'l', stream::text COLLATE "default", seq, task::text COLLATE "default",
            detail, kind, previous::text, at_ms
        FROM harness.events WHERE journal = _journal ORDER BY seq DESC LIMIT 1;
    END IF;
END $$;
