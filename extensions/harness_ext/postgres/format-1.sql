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
