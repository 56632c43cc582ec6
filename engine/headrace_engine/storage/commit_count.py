"""A count of the SQLite database's commits, kept in a file outside the database.

SQLite treats a damaged or missing write-ahead log like one that a crash cut short, and silently goes
back to an earlier commit. To detect that, each commit stores its number both in the database and in
this file. The file is written after the commit and is not synced, so it is never ahead of a sound
database.
"""

import mmap
import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from headrace_engine.storage.directory import COMMIT_COUNT, open_private, sync_directory
from headrace_engine.storage.keys import Owner, ServerKey

ENTRY_KEY = Owner.STORE, ServerKey.COMMIT_COUNT
"""The entry that holds the count inside the database."""
_BYTES = 8


def read(directory: Path) -> int:
    """Return the count in a data directory's file, or 0 if there is no such file."""
    with suppress(FileNotFoundError):
        return int.from_bytes((directory / COMMIT_COUNT).read_bytes()[:_BYTES], "little")
    return 0


def in_database(db: sqlite3.Connection) -> int:
    """Return the count inside the database. Format 1 has none, which counts as 0."""
    rows = db.execute("SELECT value FROM entries WHERE owner = ? AND key = ?", ENTRY_KEY).fetchall()
    return int(rows[0][0]) if rows else 0


class CommitCount:
    """Writes the count. The file is mapped into memory, so a commit costs no extra system call."""

    def __init__(self, directory: Path, count: int) -> None:
        self.count = count
        handle = open_private(str(directory / COMMIT_COUNT), os.O_CREAT | os.O_RDWR)
        try:
            os.write(handle, count.to_bytes(_BYTES, "little"))
            os.fsync(handle)
            self._file = mmap.mmap(handle, _BYTES)
        finally:
            os.close(handle)
        sync_directory(directory)

    def add_one(self) -> None:
        self.count += 1
        self._file[:] = self.count.to_bytes(_BYTES, "little")

    def close(self) -> None:
        self._file.close()
