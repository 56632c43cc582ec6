-- Each table says what ends the life of its rows.

-- One row. Opening the store raises the epoch, and a commit under an older one is refused.
-- Retention: it does not grow.
CREATE TABLE owner (epoch INTEGER NOT NULL);
INSERT INTO owner VALUES (0);

-- Retention: until no run refers to it; pruned whenever runs are deleted.
CREATE TABLE documents (digest TEXT PRIMARY KEY, source BLOB NOT NULL);

-- Retention: a server deletes a run some time after it has finished or was cancelled.
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    document TEXT NOT NULL,
    state TEXT NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    fault BLOB,
    wake REAL,
    parent TEXT
) WITHOUT ROWID;
CREATE INDEX runs_by_name ON runs (name);
CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX runs_by_state ON runs (state, wake);

-- Retention: they go with their run. Failures, and calls that may have no end, share a ring.
-- `record` is MessagePack: one value binds in a fraction of the time that a dozen do.
CREATE TABLE attempts (
    run TEXT NOT NULL,
    slot INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (run, slot)
) WITHOUT ROWID;

-- The tables below keep a rowid because their values can be large: without one, SQLite reads a
-- whole value to compare its key.

-- Positions, variables, counts, the heads of streams and the catalogue of segments.
-- Retention: the entries of a turn, a call or a batch go when it ends; the rest go with the run.
-- An alert goes when it resolves, a notice when it is delivered, a silence when it ends.
CREATE TABLE entries (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (owner, key)
);

-- Retention: the stage deletes what it no longer needs, and the rest goes when its pipeline ends.
-- Receipts for idempotency keys go after a day; marks on dead letters stay, as their stream does.
CREATE TABLE cells (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (owner, key)
);

-- The log. `data` is an Arrow IPC stream of the events from `start` up to `stop`, and a checksum.
-- Retention: until compaction has moved them to segments, where a stream keeps everything.
CREATE TABLE batches (
    stream TEXT NOT NULL,
    part INTEGER NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (stream, part, stop)
);
