"""A count of the database's commits, kept outside it.

SQLite takes a write-ahead log that is damaged or missing for one that a crash cut short, and goes
back to an earlier commit without a word. This count shows that. It is written after each commit and
not synced, so it is never ahead of a sound database.
"""

import mmap
import os
from contextlib import suppress
from pathlib import Path

from headrace_engine.storage.directory import COMMIT_COUNT, open_private, sync_directory

_BYTES = 8


def read(directory: Path) -> int:
    with suppress(FileNotFoundError):
        return int.from_bytes((directory / COMMIT_COUNT).read_bytes()[:_BYTES], "little")
    return 0


class CommitCount:
    """The file, mapped into memory so that a commit costs no further system call."""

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
