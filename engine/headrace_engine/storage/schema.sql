-- The tables of the SQLite store. The comment on each table says when its rows are deleted.

-- One row, for fencing. Opening the store raises the epoch, and a commit under an older epoch is refused.
-- Retention: it does not grow.
CREATE TABLE owner (epoch INTEGER NOT NULL);
INSERT INTO owner VALUES (0);

-- The source text of each run's document.
-- Retention: whenever runs are deleted, so are the documents that no run refers to.
CREATE TABLE documents (digest TEXT PRIMARY KEY, source BLOB NOT NULL);

-- One row for each run: `RunRecord`.
-- Retention: a server deletes a run some time after it has finished or was cancelled. While it deletes
-- the run's other rows, this one has the state 'deleted'.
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

-- The history of attempts: `AttemptRecord`. `record` is MessagePack, because one value binds in a
-- fraction of the time that a dozen do.
-- Retention: attempts are deleted with their run. Failures, and calls whose number may be unbounded,
-- share a ring of slots, in which the newest overwrites the oldest.
CREATE TABLE attempts (
    run TEXT NOT NULL,
    slot INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (run, slot)
) WITHOUT ROWID;

-- The tables below keep a rowid because their values can be large: without one, SQLite reads a
-- whole value to compare its key.

-- The values of state trees: runs' positions, variables and counters, streams' offsets, the manifest.
-- Retention: the entries of a loop iteration, a call or a batch are deleted when it ends, and a run's
-- other entries with the run. An alert is deleted when it resolves, a notification when it is
-- delivered, and a silence when it ends.
CREATE TABLE entries (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (owner, key)
);

-- Keyed state.
-- Retention: a stage deletes what it no longer needs, and the rest is deleted when its pipeline ends.
-- Receipts for idempotency keys are deleted after a day. Marks on dead letters stay, as their stream does.
CREATE TABLE cells (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (owner, key)
);

-- Inline batches: `BatchRecord`. Only a backup or a store of format 1 has any.
-- Retention: the store's writer moves them to log files, to which the tables of sqlite_tail.sql refer.
CREATE TABLE batches (
    stream TEXT NOT NULL,
    part INTEGER NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (stream, part, stop)
);
