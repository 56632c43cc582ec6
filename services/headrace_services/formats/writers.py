"""Encodes tables as JSON Lines, JSON, CSV, TSV or Parquet. A file's suffix names its format."""

import io
from functools import lru_cache
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Column, Table

DELIMITED = (".csv", ".tsv")
"""The delimited formats, whose header needs all columns before the first row."""
NOT_APPENDABLE = (".parquet", ".json")
"""The formats that cannot be appended to once they are closed."""
TABULAR = (*DELIMITED, ".parquet")
"""The formats that have columns."""
_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-]?[0-9.,]*([eE][+-]?[0-9]+)?$"


class TableWriter:
    """Writes tables to one open file. Any suffix that it does not know gives JSON Lines."""

    def __init__(self, file: BinaryIO, suffix: str, schema: Any, is_started: bool = False) -> None:
        """`schema` has the columns of a tabular format. If `is_started`, the file has its header."""
        self._file = file
        self._suffix = suffix
        self._schema = schema
        self._is_started = is_started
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
                self._parquet.write_table(self._conformed(table))
            case ".csv" | ".tsv":
                self._add_delimited(self._conformed(table))
            case ".json":
                opening = b",\n" if self._is_started else b"[\n"
                items = jsonrows.json_lines(table)[:-1].replace(b"\n", b",\n")
                self._file.write(opening + items)
            case _:
                self._file.write(jsonrows.json_lines(table))
        self._is_started = True

    def _add_delimited(self, table: Table) -> None:
        import pyarrow.csv

        names = _escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
        cells = pa.table([_csv_column(values) for values in table.columns], names)
        options = pyarrow.csv.WriteOptions(
            include_header=not self._is_started,
            delimiter="," if self._suffix == ".csv" else "\t",
        )
        pyarrow.csv.write_csv(cells, self._file, options)

    def _conformed(self, table: Table) -> Table:
        """Return a table with exactly the file's columns and types. An absent column is NULL."""
        columns = []
        for field in self._schema:
            is_present = field.name in table.column_names
            values = table[field.name] if is_present else pa.nulls(table.num_rows, field.type)
            if field.type == tables.JSON:
                columns.append(jsonrows.json_column(values))
            else:
                columns.append(values.cast(field.type))
        return pa.table(columns, schema=self._schema)

    def close(self) -> None:
        """Write whatever ends the format. The file itself stays open."""
        if self._suffix == ".parquet":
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


def split_records(data: bytes, suffix: str) -> list[bytes]:
    """Split CSV or JSON Lines that `TableWriter` has written into records, each with its line break."""
    records = []
    lines = []
    is_quoted = False
    for line in io.BytesIO(data):
        lines.append(line)
        if suffix in DELIMITED and line.count(b'"') % 2:
            is_quoted = not is_quoted
        if not is_quoted:
            records.append(b"".join(lines))
            lines.clear()
    return records


@lru_cache(256)
def _parquet_holds(arrow_type: Any) -> bool:
    """Return whether Parquet has a type. It has none for an interval or a struct without fields."""
    import pyarrow.parquet

    try:
        pyarrow.parquet.ParquetWriter(io.BytesIO(), pa.schema([("column", arrow_type)])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True


def _csv_column(values: Column) -> Column:
    """Prepare a column for CSV, in which times and nested values are spelt as in JSON."""
    arrow_type = values.type
    if pa.types.is_string(arrow_type):
        return _escape_formulas(values)
    if (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_boolean(arrow_type)
        or pa.types.is_decimal(arrow_type)
        or pa.types.is_null(arrow_type)
    ):
        return values
    texts = jsonrows.json_column(values).cast(pa.string())
    if arrow_type == tables.JSON or pa.types.is_nested(arrow_type):
        return texts
    return pc.utf8_trim(texts, '"')


def _escape_formulas(texts: Column) -> Column:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    risky = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", texts, ""), texts)
