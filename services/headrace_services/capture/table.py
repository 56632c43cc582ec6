"""A file that the operator has named as a table. It is held in memory, and read again when it changes."""

import threading
import time
from pathlib import Path

from headrace_broker.faults import failed
from headrace_dscl.elements.document import Stream
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_services.capture.declared import Declared
from headrace_services.capture.feed import Feed, explained
from headrace_services.capture.reading import reader_for
from headrace_services.capture.records import Fields, InputError

_SETTLE_S = 1.0
"""A file that has changed more lately than this may be half written."""


class FileTable:
    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path, self._lock = name, path, threading.Lock()
        self._read: dict[str, tuple[object, Table]] = {}

    def __call__(self, declaration: Stream | None) -> Table:
        declared = Declared().updated(declaration)
        try:
            with self._lock, explained():
                about = self._path.stat()
                version = about.st_ino, about.st_size, about.st_mtime_ns
                known = self._read.get(repr(declared))
                if not known or (
                    known[0] != version and abs(time.time() - about.st_mtime) > _SETTLE_S
                ):
                    known = self._read[repr(declared)] = version, self._load(declared)
                return known[1]
        except InputError as error:
            message = f"cannot read the table {self._name!r} from {self._path.name}: {error}"
            raise failed("error", message, "mend the file, and resume") from None

    def _load(self, declared: Declared) -> Table:
        feed, parts = Feed(str(self._path)), []
        try:
            reader = reader_for(feed, declared)
            fields: Fields = declared.shapes
            line = reader.lines_before
            for chunk in reader.chunks(0):
                decoded = reader.decode(chunk.content, fields, 0)
                # Without the row, a lookup would give NULL and nobody would know why.
                for reject in decoded.rejects:
                    raise InputError(f"{reader.unit} {line + reject.line + 1}: {reject.reason}")
                fields, line = decoded.fields, line + decoded.lines
                parts += decoded.tables
        finally:
            feed.close()
        return tables.concat(parts or [tables.table_of([], 0)])
