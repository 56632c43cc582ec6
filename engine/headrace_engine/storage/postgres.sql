-- The tables of the PostgreSQL store, and the procedure that commits a transaction.
-- schema.sql says what each table holds, and when its rows are deleted.

CREATE SCHEMA headrace;

-- One row: the leader's lease. Each claim raises the epoch, and a commit under an older epoch is refused.
-- `store` is the random id in the name of the segment store.
CREATE TABLE headrace.owner (
    format integer NOT NULL,
    store text NOT NULL,
    epoch bigint NOT NULL DEFAULT 0,
    holder text,
    token text NOT NULL DEFAULT '',
    until timestamptz NOT NULL DEFAULT '-infinity'
);

-- The standbys. `build` is empty, except in a row that a node of format 1 wrote.
-- Retention: a row is deleted an hour after it has expired.
CREATE TABLE headrace.helpers (url text PRIMARY KEY, build text NOT NULL, until timestamptz NOT NULL);

CREATE TABLE headrace.documents (digest text COLLATE "C" PRIMARY KEY, source bytea NOT NULL);

CREATE TABLE headrace.runs (
    id text COLLATE "C" PRIMARY KEY,
    name text COLLATE "C" NOT NULL,
    document text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    started float8 NOT NULL,
    ended float8,
    fault bytea,
    wake float8,
    parent text COLLATE "C"
);
-- An index row has at most 2,704 bytes and a name may be longer, so only a prefix is indexed.
CREATE INDEX ON headrace.runs (left(name, 200), id);
CREATE INDEX ON headrace.runs (parent, id) WHERE parent IS NOT NULL;
CREATE INDEX ON headrace.runs (state, wake);

CREATE TABLE headrace.attempts (run text COLLATE "C", slot bigint, record bytea NOT NULL, PRIMARY KEY (run, slot));

-- Entries and keyed state. `name` is one byte for the kind, the owner, the byte 255, and the key. So any
-- text fits, and sorts by code point. The index has a name's first 1,024 bytes (`head`), and a hash of
-- the whole name if it is longer (`tail`).
CREATE TABLE headrace.items (name bytea NOT NULL, value bytea);
CREATE FUNCTION headrace.head(name bytea) RETURNS bytea IMMUTABLE LANGUAGE sql RETURN substr(name, 1, 1024);
CREATE FUNCTION headrace.tail(name bytea) RETURNS bytea IMMUTABLE LANGUAGE sql
    RETURN CASE WHEN length(name) > 1024 THEN sha256(name) ELSE '' END;
CREATE UNIQUE INDEX ON headrace.items (headrace.head(name), headrace.tail(name));

CREATE TABLE headrace.batches (
    stream text COLLATE "C" NOT NULL,
    part integer NOT NULL,
    start bigint NOT NULL,
    stop bigint NOT NULL,
    data bytea NOT NULL
);
CREATE UNIQUE INDEX ON headrace.batches (md5(stream), part, stop);

-- Compressing costs more than the writing that it saves.
ALTER TABLE headrace.items ALTER value SET STORAGE EXTERNAL;
ALTER TABLE headrace.batches ALTER data SET STORAGE EXTERNAL;

-- Applies one `Changes`, if `own_epoch` is still the current epoch. A commit is this one statement, so
-- a node that freezes is never in the middle of a transaction, holding locks.
-- `dropped` is always empty. It is there because a store of format 1 keeps its procedure, which takes it.
CREATE PROCEDURE headrace.apply(
    own_epoch bigint, new_documents headrace.documents[], new_runs headrace.runs[],
    new_attempts headrace.attempts[], cleared bytea[], dropped text[], deleted bytea[],
    new_items headrace.items[], new_batches headrace.batches[], trimmed text[], trimmed_to bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    prefix bytea;
BEGIN
    -- A takeover waits for this lock, and a renewal does not.
    PERFORM FROM headrace.owner WHERE epoch = own_epoch FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'another node has taken over';
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    IF new_documents <> '{}' THEN
        INSERT INTO headrace.documents SELECT * FROM unnest(new_documents) ON CONFLICT DO NOTHING;
    END IF;
    IF new_runs <> '{}' THEN
        INSERT INTO headrace.runs SELECT * FROM unnest(new_runs) ON CONFLICT (id) DO UPDATE
        SET (name, document, state, started, ended, fault, wake, parent) = (
            excluded.name, excluded.document, excluded.state, excluded.started, excluded.ended,
            excluded.fault, excluded.wake, excluded.parent);
    END IF;
    IF new_attempts <> '{}' THEN
        INSERT INTO headrace.attempts SELECT * FROM unnest(new_attempts)
        ON CONFLICT (run, slot) DO UPDATE SET record = excluded.record;
    END IF;
    FOREACH prefix IN ARRAY cleared LOOP
        DELETE FROM headrace.items
        WHERE headrace.head(name) BETWEEN headrace.head(prefix) AND headrace.head(prefix || '\xffff'::bytea)
            AND substr(name, 1, length(prefix)) = prefix;
    END LOOP;
    IF deleted <> '{}' THEN
        DELETE FROM headrace.items USING unnest(deleted) AS gone
        WHERE headrace.head(name) = headrace.head(gone) AND headrace.tail(name) = headrace.tail(gone);
    END IF;
    IF new_items <> '{}' THEN
        INSERT INTO headrace.items SELECT * FROM unnest(new_items)
        ON CONFLICT (headrace.head(name), headrace.tail(name)) DO UPDATE SET value = excluded.value;
    END IF;
    IF new_batches <> '{}' THEN
        INSERT INTO headrace.batches SELECT * FROM unnest(new_batches);
    END IF;
    FOR place IN 1 .. cardinality(trimmed) LOOP
        DELETE FROM headrace.batches
        WHERE md5(stream) = md5(trimmed[place]) AND stream = trimmed[place] AND part = 0 AND stop <= trimmed_to[place];
    END LOOP;
END $$;

-- This index makes a change of epoch a change of key, which `FOR KEY SHARE` above blocks. So a takeover
-- waits for a commit that is under way.
CREATE UNIQUE INDEX ON headrace.owner (epoch);
