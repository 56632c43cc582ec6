"""The reader of Arrow tables, which are the bodies of requests or the chunks of a Parquet file.

A table brings its own types, and `importing` converts them. A row becomes a dead letter if it has
a malformed value, or does not fit a declared field.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import pyarrow as pa

from headrace_broker.kit import ipc_size, unpacked_size
from headrace_broker.kit.unpacked_size import TooLargeError
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.importing import ColumnTypeError, check_names, imported
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats import declared_fields
from headrace_services.formats.bare_times import with_zone
from headrace_services.formats.declared import Declared
from headrace_services.formats.records import (
    PIECE_BYTES,
    PIECE_RECORDS_MAX,
    Chunk,
    Decoded,
    Fields,
    InputError,
    Reject,
    Unit,
    event_table,
)

_BODY_ROWS_MAX = 10_000_000
_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
_ROW = tables.HIDDEN + "row"

type _Reasons = dict[int, str]
"""Why some rows are rejected, by their indices."""


def read_body(body: bytes, bytes_max: int) -> tuple[Table, int]:
    """Return the table in an Arrow IPC stream or file, and its unpacked size.

    Raises `TooLargeError` rather than take more than `bytes_max`, and otherwise `InputError`.
    """
    open_ipc = pa.ipc.open_file if body.startswith(ipc_size.FILE_MAGIC) else pa.ipc.open_stream
    try:
        if ipc_size.exceeds(body, bytes_max):
            raise TooLargeError(bytes_max)
        table = open_ipc(body).read_all()
        if table.num_rows > _BODY_ROWS_MAX:
            raise InputError(f"it has over {_BODY_ROWS_MAX:,} rows")
        table.validate()
        # Full validation takes time in proportion to the unpacked size.
        size_bytes = unpacked_size.measure(table, bytes_max)
        for values in table.columns:
            for chunk in values.chunks:
                # Text that is not UTF-8 is the fault of its row alone.
                _as_bytes(chunk).validate(full=True)
    except TooLargeError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"it is not sound Arrow: {error}") from None
    # A dictionary may have far more than its rows use.
    return table, max(size_bytes, min(table.get_total_buffer_size(), bytes_max))


def _as_bytes(values: Column) -> Column:
    return values.view(_AS_BYTES[values.type]) if values.type in _AS_BYTES else values


class Arrow:
    """The `Reader` whose chunks are Arrow tables, and whose offsets count rows."""

    unit: Unit = "record"
    lines_before = 0
    title = ""
    header = ""
    dialect = None

    def __init__(self, declared: Declared, row_bytes: int = 0) -> None:
        """`row_bytes` is the mean unpacked size of a row, if no reader has cut the table by size."""
        self._declared = declared
        self._piece_rows = min(PIECE_RECORDS_MAX, 1 + PIECE_BYTES // max(row_bytes, 1))

    def chunks(self, offset: int) -> Iterator[Chunk]:
        """Yield nothing, as a body is one chunk."""
        return iter(())

    def pieces(self, content: Table) -> Iterator[Table]:
        for start in range(0, content.num_rows, self._piece_rows):
            yield content.slice(start, min(self._piece_rows, content.num_rows - start))

    def decode(self, content: Table, fields: Fields, arrived: int) -> Decoded:
        try:
            check_names(content)
            columns, reasons = _import(with_zone(content, self._declared))
        except ColumnTypeError as error:
            raise InputError(str(error)) from None
        rejects = [Reject(row, _original(content, row), why) for row, why in reasons.items()]

        count = content.num_rows
        events = event_table({**columns, _ROW: tables.indices(count)}, count, arrived)
        events, misfits = self._as_declared(tables.without(events, reasons))
        decoded = Decoded(fields, count, rejects=sorted(rejects + misfits))
        if events.num_rows:
            decoded.tables.append(events.drop_columns(_ROW))
        return decoded

    def _as_declared(self, events: Table) -> tuple[Table, list[Reject]]:
        """Convert the declared fields by the rules for JSON, and reject the rows that do not fit."""
        if not events.num_rows:
            return events, []
        converted, reasons = declared_fields.convert_table(events, self._declared)
        misfits = sorted(reasons)
        rejects = []
        if misfits:
            rejected = events.take(misfits)
            originals = jsonrows.padded_lines(rejected).splitlines()
            numbered = zip(rejected[_ROW].to_pylist(), originals, misfits, strict=True)
            rejects = [Reject(row, original, reasons[index]) for row, original, index in numbered]
        return tables.without(pa.table(tables.columns_of(events) | converted), misfits), rejects


def _import(table: Table) -> tuple[Mapping[str, Column], _Reasons]:
    """Convert a table's columns. A malformed value becomes NULL, and its row gets a reason."""
    columns = {}
    reasons: _Reasons = {}
    for name in tables.visible(table):
        values = table[name]
        try:
            columns[name] = imported(name, values)
        except ColumnTypeError:
            raise
        except ValueError:
            parts = list(_bisected(name, values, 0, reasons))
            columns[name] = tables.concat_unmarked(pa.table({name: part}) for part in parts)[name]
    return columns, reasons


def _bisected(name: str, values: Column, first: int, reasons: _Reasons) -> Iterator[Column]:
    """Yield a column in converted parts. `first` is the index of its first row."""
    try:
        yield imported(name, values)
    except ValueError as error:
        if len(values) == 1:
            reasons.setdefault(first, str(error))
            yield pa.nulls(1)
            return
        half = len(values) // 2
        # These are copies, as a slice of a list is validated with the items of all rows.
        yield from _bisected(name, values.take(pa.arange(0, half)), first, reasons)
        yield from _bisected(name, values.take(pa.arange(half, len(values))), first + half, reasons)


def _original(table: Table, row: int) -> bytes:
    """Return a row as JSON, with each malformed value as text."""
    columns = {}
    for name in tables.visible(table):
        value = table[name].slice(row, 1)
        try:
            columns[name] = imported(name, value)
        except ValueError:
            columns[name] = pa.array([_malformed_text(value.combine_chunks())])
    return jsonrows.padded_lines(pa.table(columns)).rstrip()


def _malformed_text(value: Column) -> str:
    """Describe the one value of an array."""
    storage = value.storage if isinstance(value, pa.ExtensionArray) else value
    with suppress(pa.ArrowException):
        return str(storage.cast(pa.binary())[0].as_py().decode(errors="backslashreplace"))
    return str(storage.to_string(window=100, container_window=100, skip_new_lines=True))
