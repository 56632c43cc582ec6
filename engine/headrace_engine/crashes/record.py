"""The evidence about deaths that one process finds, and leaves for the next."""

from contextlib import suppress
from pathlib import Path

import msgspec

from headrace_engine.crashes.suspects import Evidence
from headrace_engine.storage import crash_file


class CrashRecord:
    """A node's crash file. Make it once the store is open, and `close` it at any end."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._is_closed = False
        self.evidence = Evidence()
        if remains := crash_file.read(directory):
            with suppress(msgspec.DecodeError):  # A power cut can leave anything in the file.
                self.evidence = msgspec.msgpack.decode(remains.notes, type=Evidence)
            self.evidence.add_death(remains.computing)
        self._file = crash_file.CrashFile(directory)
        self.marks = self._file.marks
        self.save()

    def save(self) -> None:
        """Make a change to `evidence` outlast the process."""
        self._file.write_notes(msgspec.msgpack.encode(self.evidence))

    def close(self) -> None:
        """From now on, the end of the process is no evidence against any work."""
        if not self._is_closed:  # Later on, the file may be that of the next process.
            self._is_closed = True
            crash_file.discard(self._directory)
