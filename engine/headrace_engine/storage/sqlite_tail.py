"""Reading the embedded store's tail: the pointers in SQLite, and the log files that they refer to.

A batch may also be *inline*, with its bytes in the table `batches`. Format 1 stored all batches so,
and a backup does, which keeps its database one self-contained file. The store's writer moves inline
batches to log files before it does anything else, so only tools that read ever see them.

The functions here block. A writer in another process may be at work meanwhile.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from headrace_engine.storage import BatchRecord, FileMismatch, commit_count, log_files
from headrace_engine.storage.checksums import require_data
from headrace_engine.storage.log_files import Pointer

_CHUNK_BYTES = 2**23
_LOCATE = """SELECT stream, part, start, stop, {} FROM {}
    WHERE stream = :stream AND part = 0 AND stop > :start"""
_LOCATE_INLINE = _LOCATE.format("NULL, rowid, length(data)", "batches")
_LOCATE_IN_FILES = _LOCATE.format("file, position, length", "batch_pointers")


class FileUsage(NamedTuple):
    """How much of a log file is still needed."""

    name: str
    size: int
    batch_bytes: int
    """The size of all the batches that were committed to the file."""
    live_bytes: int
    """The size of those that a pointer still refers to."""


def has_pointers(db: sqlite3.Connection) -> bool:
    """Return whether the database has the tables of sqlite_tail.sql."""
    sql = "SELECT 1 FROM sqlite_master WHERE name = 'batch_pointers'"
    return bool(db.execute(sql).fetchall())


def locate(
    db: sqlite3.Connection, stream: str, start: int, stop: int, bytes_max: int
) -> tuple[list[Pointer], list[BatchRecord]]:
    """Find what `LogStore.batches` returns: pointers to some batches, and those that are inline."""
    sources = [_LOCATE_INLINE, _LOCATE_IN_FILES] if has_pointers(db) else [_LOCATE_INLINE]
    sql = f"{' UNION ALL '.join(sources)} ORDER BY stop"
    pointers = []
    inline = []
    size_bytes = 0
    with closing(db.execute(sql, {"stream": stream, "start": start})) as rows:
        for pointer in map(Pointer._make, rows):
            if pointer.file:
                pointers.append(pointer)
            else:
                with db.blobopen("batches", "data", pointer.position, readonly=True) as blob:
                    inline.append(pointer.batch(blob.read()))
            size_bytes += pointer.length
            if pointer.stop >= stop or size_bytes >= bytes_max:
                break
    return pointers, inline


def pointers_into(db: sqlite3.Connection, file: str) -> list[Pointer]:
    sql = "SELECT * FROM batch_pointers WHERE file = ? ORDER BY position"
    return [Pointer(*row) for row in db.execute(sql, (file,))]


def usage(db: sqlite3.Connection) -> list[FileUsage]:
    """Return the usage of every listed file, oldest first."""
    sql = """SELECT name, size, batch_bytes, coalesce(live_bytes, 0) FROM log_files
        LEFT JOIN (SELECT file, sum(length) AS live_bytes FROM batch_pointers GROUP BY file)
        ON file = name ORDER BY name"""
    return [FileUsage(*row) for row in db.execute(sql)]


def read_in_chunks(folder: Path, pointers: Iterable[Pointer]) -> Iterator[list[BatchRecord]]:
    """Yield batches, a few megabytes at a time. Raise `DamagedError` if a file lacks one."""
    chunk: list[Pointer] = []
    size_bytes = 0
    for pointer in pointers:
        chunk.append(pointer)
        size_bytes += pointer.length
        if size_bytes >= _CHUNK_BYTES:
            yield require_data(log_files.read(folder, chunk))
            chunk = []
            size_bytes = 0
    if chunk:
        yield require_data(log_files.read(folder, chunk))


def batches_in_files(db: sqlite3.Connection, folder: Path) -> Iterator[BatchRecord]:
    """Yield every batch that the database points to. No file may be deleted meanwhile."""
    rows = db.execute("SELECT * FROM batch_pointers ORDER BY file, position")
    for batches in read_in_chunks(folder, map(Pointer._make, rows)):
        yield from batches


def make_inline(copy: sqlite3.Connection, folder: Path) -> None:
    """Make a copy of the database independent of the log files, by copying their batches into it."""
    if has_pointers(copy):
        copy.execute("BEGIN")
        copy.executemany("INSERT INTO batches VALUES (?,?,?,?,?)", batches_in_files(copy, folder))
        copy.execute("DELETE FROM batch_pointers")
        copy.execute("DELETE FROM log_files")
        copy.execute("COMMIT")


def compare_files(db: sqlite3.Connection, folder: Path) -> FileMismatch:
    """Return how the log files differ from what the database says of them."""
    # The order of these reads keeps the work of a running server from looking like a mismatch.
    before = usage(db) if has_pointers(db) else []
    present = log_files.names_in(folder)
    newest = {file.name: log_files.last_commit(folder / file.name, file.size) for file in before}
    after = usage(db) if has_pointers(db) else []
    commits = commit_count.in_database(db)

    needed = {file.name for file in before if file.live_bytes}
    needed &= {file.name for file in after if file.live_bytes}
    unlisted = present - {file.name for file in after}
    unknown = {name for name in unlisted if (folder / name).exists()}
    # A crash can leave the frame of one unfinished commit, which was never acknowledged.
    ahead = {name for name, commit in newest.items() if commit > commits + 1}
    return FileMismatch(
        missing=[f"{folder.name}/{name}" for name in sorted(needed - present)],
        unknown=[f"{folder.name}/{name}" for name in sorted(unknown)],
        ahead=[f"{folder.name}/{name}" for name in sorted(ahead)],
    )
