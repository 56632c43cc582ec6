"""The file in which a process leaves evidence of what it was computing when it died.

It is no part of the store: it belongs to one node, need not survive a power cut, and is in no
backup. A process deletes it at any end that it sees coming, which it can do even when commits fail.
So a file that is found at a start shows a sudden death. `crashes/guard.py` explains its use.
"""

import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headrace_broker.computing import MARKS_BYTES, Marks
from headrace_engine.storage.directory import CRASH_FILE, open_private

_FILE_BYTES = 2**15
_LENGTH_BYTES = 2
_NOTES_START = MARKS_BYTES + _LENGTH_BYTES


class Remains(NamedTuple):
    """What a process has left in its crash file."""

    computing: frozenset[int]
    notes: bytes


def read(directory: Path) -> Remains | None:
    """Return what the last process has left, or None if it saw its end coming."""
    try:
        content = (directory / CRASH_FILE).read_bytes()
    except OSError:
        return None
    if len(content) != _FILE_BYTES:
        return None
    length = int.from_bytes(content[MARKS_BYTES:_NOTES_START], "little")
    marks = Marks(memoryview(content)[:MARKS_BYTES])
    return Remains(marks.computing(), content[_NOTES_START : _NOTES_START + length])


def discard(directory: Path) -> None:
    """Make the coming end of this process count as no evidence."""
    with suppress(OSError):
        (directory / CRASH_FILE).unlink()


class CrashFile:
    """A new crash file, mapped into memory: the marks, and then the notes of whoever reads them."""

    def __init__(self, directory: Path) -> None:
        discard(directory)
        try:
            with open(directory / CRASH_FILE, "xb+", opener=open_private) as file:
                # Without blocks of its own, a mapped file would fault on a full disk.
                file.write(bytes(_FILE_BYTES))
                file.flush()
                os.fsync(file.fileno())
                self._memory = mmap.mmap(file.fileno(), _FILE_BYTES)
        except OSError:  # A server must start on a full disk. It then leaves no evidence.
            self._memory = mmap.mmap(-1, _FILE_BYTES)
        self.marks = Marks(memoryview(self._memory)[:MARKS_BYTES])

    def write_notes(self, notes: bytes) -> None:
        record = len(notes).to_bytes(_LENGTH_BYTES, "little") + notes
        self._memory[MARKS_BYTES : MARKS_BYTES + len(record)] = record
