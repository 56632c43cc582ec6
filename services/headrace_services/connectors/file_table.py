"""A file that the operator has named as a table. It is held in memory, and read again when it changes."""

import os
import threading
import time
from pathlib import Path

from headrace_dscl.elements.document import Stream
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.workflow.lookup_tables import TableError
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.jsonlines import BOM
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import Fields, InputError

_SETTLE_S = 1.0
"""A file that has changed more lately than this may be half written."""


class _BadRecordError(Exception):
    """A complete record cannot be read, so waiting for the rest of the file would not help."""


class FileTable:
    def __init__(self, name: str, path: Path) -> None:
        self._name = name
        self._path = path
        self._lock = threading.Lock()
        self._read: dict[str, tuple[object, Table]] = {}

    def __call__(self, declaration: Stream | None) -> Table:
        declared = Declared().updated(declaration)
        start = f"cannot read the table {self._name!r} from {self._path.name}"
        with self._lock:
            try:
                return self._rows(declared)
            except _BadRecordError as error:
                message = f"{start}: {error}"
                raise TableError(
                    self._name, "error", message, "mend the file, and resume"
                ) from None
            except (InputError, OSError) as error:
                message = f"{start}: {getattr(error, 'strerror', None) or error}"
                hint = "see the file, and [tables] in headrace.toml"
                may_be_misnamed = not (self._read or isinstance(error, BlockingIOError))
                raise TableError(
                    self._name, "unavailable", message, hint, may_be_misnamed
                ) from None

    def _rows(self, declared: Declared) -> Table:
        status = self._path.stat()
        unsettled_s = _SETTLE_S - abs(time.time() - status.st_mtime)
        known = self._read.get(repr(declared))
        if known and (known[0] == _version(status) or unsettled_s > 0):
            return known[1]
        time.sleep(max(unsettled_s, 0))
        try:
            rows = self._load(declared)
        finally:
            self._check_not_written_since(status)
        self._read[repr(declared)] = _version(status), rows
        return rows

    def _check_not_written_since(self, before: os.stat_result) -> None:
        """A file that has been swapped for another as a whole was sound either way."""
        after = self._path.stat()
        if after.st_ino == before.st_ino and _version(after) != _version(before):
            raise BlockingIOError("it is being written")

    def _load(self, declared: Declared) -> Table:
        feed, parts = ByteSource(str(self._path)), []
        try:
            reader = reader_for(feed, declared)
            fields: Fields = declared.shapes
            line = reader.lines_before
            for chunk in reader.chunks(0):
                decoded = reader.decode(chunk.content, fields, 0)
                # Without the row, a lookup would give NULL and nobody would know why.
                for reject in decoded.rejects:
                    reason = f"{reader.unit} {line + reject.line + 1}: {reject.reason}"
                    is_cut_short = reader.unit == "line" and not chunk.content.endswith(b"\n")
                    raise InputError(reason) if is_cut_short else _BadRecordError(reason)
                fields, line = decoded.fields, line + decoded.lines
                parts += decoded.tables
        finally:
            feed.close()
        if not parts and not feed.head.removeprefix(BOM).strip():
            # A writer that has failed leaves such a file, so it does not show that there are no rows.
            raise InputError(
                "it is empty; a table with no rows is a CSV header, or [] in a .json file"
            )
        return tables.concat(parts or [tables.table_of([], 0)])


def _version(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns
