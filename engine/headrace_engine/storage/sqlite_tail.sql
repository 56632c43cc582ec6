-- The tables that say where the tail of each stream is. Format 1 lacks them.

-- Every log file that may exist. A file is listed before it is created, and only listed files are
-- deleted. `size` is where its last committed frame ends. `batch_bytes` counts all the batches that
-- were committed to it, including those that no pointer refers to any more.
-- Retention: a row is deleted after its file.
CREATE TABLE IF NOT EXISTS log_files (
    name TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    batch_bytes INTEGER NOT NULL
) WITHOUT ROWID;

-- One row for each batch in a log file: `log_files.Pointer`.
-- Retention: a pointer is deleted when compaction has moved its events to a segment.
CREATE TABLE IF NOT EXISTS batch_pointers (
    stream TEXT NOT NULL,
    part INTEGER NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    file TEXT NOT NULL,
    position INTEGER NOT NULL,
    length INTEGER NOT NULL,
    PRIMARY KEY (stream, part, stop)
) WITHOUT ROWID;
