"""Opening the SQLite database of a data directory: the lock, the checks, the schema and the epoch.

The checks refuse a directory whose database is missing, out of date or too new. They run before any
connection that can write is opened, because SQLite would delete the files that recovery needs.
"""

import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from headrace_engine.storage import (
    FORMAT_VERSION,
    StoreError,
    StoreFullError,
    commit_count,
    log_files,
)
from headrace_engine.storage.directory import (
    COMMIT_COUNT,
    DATABASE,
    SEGMENTS,
    TAIL,
    WRITE_AHEAD_LOG,
    has_content,
)
from headrace_engine.storage.manifest import FileName
from headrace_engine.storage.migrations import refuse_newer
from headrace_engine.storage.segment_store import SegmentStore

_SQLITE_MIN = (3, 27)
"""The first version with VACUUM INTO."""
_TAIL_SCHEMA = Path(__file__).with_name("sqlite_tail.sql")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The error numbers of a write that has no room."""
NO_ROOM = "SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"
"""SQLite's errors for the same. It reports a quota or a file size limit as an I/O error."""
_FREE_SPACE = "free some space (or lift the file size limit), and nothing is lost"


def refuse_old_sqlite() -> None:
    if sqlite3.sqlite_version_info < _SQLITE_MIN:
        raise StoreError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and Headrace needs "
            f"{'.'.join(map(str, _SQLITE_MIN))} or later"
        )


def refuse_lost_database(directory: Path, segment_store: SegmentStore) -> None:
    """Raise `StoreError` if the directory has other files of a store, but no database.

    A new database would look like the loss of everything, and SQLite would delete the old
    write-ahead log.
    """
    if has_content(directory / DATABASE):
        return
    remains = []
    if any(FileName.parse(file) for file in segment_store.files()):
        remains.append(f"{SEGMENTS}/")
    if log_files.names_in(directory / TAIL):
        remains.append(f"{TAIL}/")
    if has_content(directory / WRITE_AHEAD_LOG):
        remains.append(WRITE_AHEAD_LOG)
    if commit_count.read(directory):
        remains.append(COMMIT_COUNT)
    if remains:
        raise StoreError(
            f"{directory} has {' and '.join(remains)} of a store, but no {DATABASE}. "
            f"Nothing was deleted. Put {DATABASE} back, or restore a backup to a new directory. "
            "To start empty, use another directory; segments are Parquet files, which any tool reads"
        )


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Hold the directory's exclusive lock. Raise `StoreError` if another process has it."""
    handle = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(
                f"the data directory {directory} is in use by another Headrace process; "
                "wait for that to end, or use another directory"
            ) from None
        yield
    finally:
        os.close(handle)


def checked_commit_count(directory: Path) -> int:
    """Return the database's count of commits. Raise `StoreError` if it has lost some or is too new.

    The connection is read-only: closing one that can write would delete a damaged write-ahead log.
    """
    expected = commit_count.read(directory)
    stored = 0
    uri = f"{(directory / DATABASE).resolve().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as db:
        version = pragma(db, "user_version")
        refuse_newer(version, directory)
        if version:
            stored = commit_count.in_database(db)
    if stored < expected:
        raise StoreError(
            f"{directory / DATABASE} lacks its last {expected - stored:,} commits: it is an "
            f"older copy or another store's, or {WRITE_AHEAD_LOG} is damaged or missing. Put the "
            f"right files back, or restore a backup to a new directory. To go on without those "
            f"commits, delete {COMMIT_COUNT}"
        )
    return stored


def connect(directory: Path) -> sqlite3.Connection:
    """Open a connection that any thread may use, and that syncs every commit."""
    db = sqlite3.connect(
        directory / DATABASE,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
    )
    # Only with `fullfsync` does a sync reach the platter on macOS.
    db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY")
    # Some builds, such as Debian's, fill each freed page with zeros unless told otherwise. To delete
    # a value would then take as much space in the write-ahead log as the value has.
    db.executescript("PRAGMA secure_delete = FAST")
    return db


def pragma(db: sqlite3.Connection, name: str) -> Any:
    """Return the value of one of SQLite's settings or counters."""
    return db.execute(f"PRAGMA {name}").fetchall()[0][0]


def take_over(db: sqlite3.Connection, directory: Path) -> int:
    """Create the schema if the database is new. Then raise the epoch, and return it."""
    if pragma(db, "user_version") == 0:
        if pragma(db, "schema_version"):
            raise StoreError(f"{directory / DATABASE} is not Headrace's")
        db.executescript(f"""
            PRAGMA page_size = 8192;
            PRAGMA auto_vacuum = INCREMENTAL;
            PRAGMA journal_mode = WAL;
            BEGIN;
            {Path(__file__).with_name("schema.sql").read_text()}
            {_TAIL_SCHEMA.read_text()}
            PRAGMA user_version = {FORMAT_VERSION};
            COMMIT;
        """)
    db.execute("PRAGMA journal_mode = WAL")  # A copy from a backup is not in this mode.
    try:
        db.execute("UPDATE owner SET epoch = epoch + 1")
    except sqlite3.OperationalError as error:
        # A server must start on a full disk. The directory's lock is then the only guard.
        if error.sqlite_errorname not in NO_ROOM:
            raise
    return int(db.execute("SELECT epoch FROM owner").fetchall()[0][0])


def create_tail_tables(db: sqlite3.Connection) -> None:
    """Add the tables that format 1 lacks, in the open transaction."""
    # `executescript` would commit that transaction.
    for statement in _TAIL_SCHEMA.read_text().split(";\n"):
        db.execute(statement)


@contextmanager
def as_store_errors(directory: Path) -> Iterator[None]:
    """Turn a failure of the file system or of SQLite into a `StoreError` that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise StoreFullError(
                f"cannot use the store in {directory}: the disk is full ({error.strerror}); "
                + _FREE_SPACE
            ) from error
        raise StoreError(f"cannot use the data directory {directory}: {error.strerror}") from error
    except sqlite3.Error as error:
        is_full = getattr(error, "sqlite_errorname", "") in NO_ROOM
        raise (StoreFullError if is_full else StoreError)(_describe(error, directory)) from error


def _describe(error: sqlite3.Error, directory: Path) -> str:
    code = getattr(error, "sqlite_errorname", "")
    if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return f"{directory / DATABASE} is damaged ({error}); restore a backup to a new directory"
    problem = f"cannot use the store in {directory}"
    if code == "SQLITE_FULL":
        return f"{problem}: the disk is full; {_FREE_SPACE}"
    if code.startswith("SQLITE_IOERR"):
        return f"{problem}: {error}, so the disk may be full; {_FREE_SPACE}"
    return f"{problem}: {error}"
