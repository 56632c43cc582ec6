"""Encodes tables as JSON Lines, JSON, CSV, TSV or Parquet. A file's suffix names its format."""

import io
from functools import lru_cache, partial
from typing import Any, BinaryIO

import pyarrow as pa

from headrace_engine.rows import event_json, tables
from headrace_engine.rows.tables import Table
from headrace_services.formats import file_schema

SEPARATORS = {".csv": ",", ".tsv": "\t"}
DELIMITED = tuple(SEPARATORS)
"""The delimited formats, whose header needs all columns before the first row."""
NOT_APPENDABLE = (".parquet", ".json")
"""The formats that cannot be appended to once they are closed."""
TABULAR = (*DELIMITED, ".parquet")
"""The formats that have columns."""
_ROW_GROUP_ROWS = 2**16
_ROW_GROUP_BYTES = 2**24


class TableWriter:
    """Writes tables to one open file. Any suffix that it does not know gives JSON Lines."""

    def __init__(self, file: BinaryIO, suffix: str, schema: Any, is_started: bool = False) -> None:
        """`schema` has the columns of a tabular format. If `is_started`, the file has its header."""
        self._file = file
        self._suffix = suffix
        self._schema = schema
        self._is_started = is_started
        self._row_group: list[Table] = []
        """For Parquet: the rows that are not written yet. A row group for each batch could be tiny."""
        self._row_group_rows = 0
        self._row_group_bytes = 0
        if suffix == ".parquet":
            import pyarrow.parquet

            self._schema = pa.schema(
                field if _parquet_holds(field.type) else field.with_type(tables.JSON)
                for field in schema
            )
            self._parquet = pyarrow.parquet.ParquetWriter(file, self._schema, compression="zstd")

    def add(self, table: Table) -> None:
        """Write a table's rows."""
        match self._suffix:
            case ".parquet":
                self._add_to_row_group(file_schema.conformed(table, self._schema))
            case ".csv" | ".tsv":
                self._add_delimited(table)
            case ".json":
                opening = b",\n" if self._is_started else b"[\n"
                items = event_json.json_lines(table)[:-1].replace(b"\n", b",\n")
                self._file.write(opening + items)
            case _:
                self._file.write(event_json.json_lines(table))
        self._is_started = True

    def _add_delimited(self, table: Table) -> None:
        from headrace_services.formats.csv_writing import csv_bytes

        given = tables.columns_of(event_json.without_nested_padding(table))
        nulls = pa.nulls(table.num_rows)
        cells = pa.table({name: given.get(name, nulls) for name in self._schema.names})
        self._file.write(csv_bytes(cells, SEPARATORS[self._suffix], not self._is_started))

    def _add_to_row_group(self, table: Table) -> None:
        self._row_group.append(table)
        self._row_group_rows += table.num_rows
        self._row_group_bytes += table.nbytes
        if self._row_group_rows >= _ROW_GROUP_ROWS or self._row_group_bytes >= _ROW_GROUP_BYTES:
            self._end_row_group()

    def _end_row_group(self) -> None:
        if self._row_group:
            self._parquet.write_table(pa.concat_tables(self._row_group))
        self._row_group = []
        self._row_group_rows = 0
        self._row_group_bytes = 0

    def close(self) -> None:
        """Write whatever ends the format. The file itself stays open."""
        if self._suffix == ".parquet":
            self._end_row_group()
            self._parquet.close()
        elif self._suffix == ".json":
            self._file.write(b"\n]\n" if self._is_started else b"[]\n")


def encode(table: Table, suffix: str, is_started: bool = False) -> bytes:
    """Return a table as a whole file or, with `is_started`, as the bytes to append to one."""
    buffer = io.BytesIO()
    writer = TableWriter(buffer, suffix, table.select(tables.visible(table)).schema, is_started)
    writer.add(table)
    writer.close()
    return buffer.getvalue()


def read_record(file: BinaryIO, suffix: str) -> bytes:
    """Read one record of CSV or JSON Lines that `TableWriter` has written, with its line break."""
    lines = [file.readline()]
    quotes = lines[0].count(b'"')
    while suffix in DELIMITED and quotes % 2 and lines[-1]:
        lines.append(file.readline())
        quotes += lines[-1].count(b'"')
    return b"".join(lines)


def split_records(data: bytes, suffix: str) -> list[bytes]:
    return list(iter(partial(read_record, io.BytesIO(data), suffix), b""))


@lru_cache(256)
def _parquet_holds(arrow_type: Any) -> bool:
    """Return whether Parquet has a type. It has none for an interval or a struct without fields."""
    import pyarrow.parquet

    try:
        pyarrow.parquet.ParquetWriter(io.BytesIO(), pa.schema([("column", arrow_type)])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True
