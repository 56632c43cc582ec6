"""A lookup table in a file, which the operator names under `[tables]` in headrace.toml.

The rows are cached in memory, and read again when the file's inode, size or time of change differs. A
file that has only just changed may be half written, so the cached rows serve until it has settled. A
file that is missing, empty or cut short makes the table unavailable, and lookups then wait for it.
"""

import os
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from headrace_dscl.elements.document import Stream
from headrace_engine.rows import null_padding
from headrace_engine.rows.tables import Table
from headrace_engine.workflow.lookup_tables import TableError
from headrace_services.connectors.table_parts import TableParts, TableTooLargeError
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.jsonlines import BOM
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import Content, Fields, InputError, reason_of
from headrace_services.formats.sections import CsvRecords

_SETTLE_S = 1.0
"""A file that has changed more recently than this may be half written."""


class _BadRecordError(Exception):
    """A complete record cannot be read, so waiting for the rest of the file would not help."""


class _Version(NamedTuple):
    """What tells one state of a file from another."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> _Version:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class _Cached(NamedTuple):
    """The rows of one version of the file."""

    version: _Version
    rows: Table


class FileTable:
    """A callable that returns a file's present rows. It blocks, and any thread may call it."""

    def __init__(self, name: str, path: Path) -> None:
        self._name = name
        self._path = path
        self._lock = threading.Lock()
        self._cache: dict[str, _Cached] = {}
        """By declaration, as documents may give one file's fields different types."""
        self._too_large: dict[str, tuple[_Version, str]] = {}
        """By declaration: the version that was last refused for its size, and the reason."""

    def __call__(self, declaration: Stream | None, memory_bytes: int = sys.maxsize) -> Table:
        """Return the rows, with the types that the declaration gives them, or raise `TableError`."""
        declared = Declared().updated(declaration)
        problem = f"cannot read the table {self._name!r} from {self._path.name}"
        with self._lock:
            try:
                return self._rows(declared, memory_bytes)
            except TableTooLargeError as error:
                raise TableError(self._name, "error", f"{problem}: {error}", error.hint) from None
            except _BadRecordError as error:
                hint = "mend the file, and resume"
                raise TableError(self._name, "error", f"{problem}: {error}", hint) from None
            except (InputError, OSError) as error:
                message = f"{problem}: {reason_of(error)}"
                hint = "see the file, and [tables] in headrace.toml"
                is_being_written = isinstance(error, BlockingIOError)
                may_be_misnamed = not self._cache and not is_being_written
                raise TableError(
                    self._name, "unavailable", message, hint, may_be_misnamed
                ) from None

    def _rows(self, declared: Declared, memory_bytes: int) -> Table:
        status = self._path.stat()
        version = _Version.of(status)
        unsettled_s = _SETTLE_S - abs(time.time() - status.st_mtime)
        cached = self._cache.get(repr(declared))
        if cached and (cached.version == version or unsettled_s > 0):
            return cached.rows
        refused, reason = self._too_large.get(repr(declared), (None, ""))
        if refused == version:
            raise TableTooLargeError(reason)
        time.sleep(max(unsettled_s, 0))
        try:
            rows = self._load(declared, TableParts(memory_bytes, cached.rows if cached else None))
        except TableTooLargeError as error:
            self._too_large[repr(declared)] = version, str(error)
            raise
        finally:
            self._check_not_written_since(version)
        self._cache[repr(declared)] = _Cached(version, rows)
        return rows

    def _check_not_written_since(self, before: _Version) -> None:
        """Raise if the file was changed in place. If it was replaced, either file was complete."""
        after = _Version.of(self._path.stat())
        if after.inode == before.inode and after != before:
            raise BlockingIOError("it is being written")

    def _load(self, declared: Declared, parts: TableParts) -> Table:
        source = ByteSource(str(self._path))
        try:
            reader = reader_for(source, declared)
            fields: Fields = declared.shapes
            line = reader.lines_before
            for chunk in reader.chunks(0):
                decoded = reader.decode(chunk.content, fields, 0)
                if decoded.rejects:
                    # Without the row, a lookup would give NULL and nobody would know why.
                    reject = decoded.rejects[0]
                    reason = f"{reader.unit} {line + reject.line + 1}: {reject.reason}"
                    is_cut_short = reader.unit == "line" and not _ends_a_line(chunk.content)
                    raise InputError(reason) if is_cut_short else _BadRecordError(reason)
                fields = decoded.fields
                line += decoded.lines
                for part in decoded.tables:
                    parts.add(part)
        finally:
            source.close()
        if not parts.row_count and not source.head.removeprefix(BOM).strip():
            # A writer that has failed leaves such a file, so it does not show that there are no rows.
            raise InputError(
                "it is empty; a table with no rows is a CSV header, or [] in a .json file"
            )
        return parts.joined(null_padding.concat_events)


def _ends_a_line(content: Content) -> bool:
    """Return whether the last record of a chunk of text has its line break."""
    text = content.sections[-1].records if isinstance(content, CsvRecords) else content
    return bool(text.endswith(b"\n"))
