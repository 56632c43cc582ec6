"""Encodes a table as CSV that reads back as it was written: text is quoted, and numbers are bare."""

import io
import re

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Column, Table
from headrace_services.formats.quoting import ESCAPED_FORMULA

_NUMBER = r"^[+-]?[0-9.,]*([eE][+-]?[0-9]+)?$"
_BARE = "\ufdd1"
"""Starts a cell that Arrow gets as text, and whose quotes are then taken off."""
_NEEDLESS_QUOTES = re.compile(f'"{_BARE}([-+.0-9eE]++|true|false)"(?!")'.encode())


def csv_bytes(table: Table, separator: str, with_header: bool) -> bytes:
    """Return a table's rows as delimited text."""
    names = _escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
    cells = pa.table([_cells(values) for values in table.columns], names)
    options = pyarrow.csv.WriteOptions(include_header=with_header, delimiter=separator)
    written = io.BytesIO()
    pyarrow.csv.write_csv(cells, written, options)
    return _NEEDLESS_QUOTES.sub(rb"\1", written.getvalue())


def _cells(values: Column) -> Column:
    """Prepare a column for CSV, in which times and nested values are spelt as in JSON."""
    arrow_type = values.type
    if pa.types.is_string(arrow_type):
        return _escape_formulas(values)
    if (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_boolean(arrow_type)
        or pa.types.is_null(arrow_type)
    ):
        return values
    texts = jsonrows.json_column(values).cast(pa.string())
    if arrow_type == tables.JSON or pa.types.is_decimal(arrow_type):
        return _mixed_cells(texts)
    if pa.types.is_nested(arrow_type):
        return texts
    return pc.utf8_trim(texts, '"')


def _mixed_cells(json_texts: Column) -> Column:
    """Give each JSON value the cell that it would have in a column of its own type."""
    is_text = pc.starts_with(json_texts, '"')
    is_nested = pc.match_substring_regex(json_texts, r"^[\[{]")
    spellings = pc.unique(json_texts.filter(is_text))
    decoded = pa.array(map(msgspec.json.decode, spellings.to_pylist()), pa.string())
    texts = _escape_formulas(decoded).take(pc.index_in(json_texts, spellings))
    scalars = pc.if_else(pc.equal(json_texts, "null"), None, json_texts)
    bare = pc.binary_join_element_wise(_BARE, scalars, "")
    return pc.if_else(is_text, texts, pc.if_else(is_nested, json_texts, bare))


def _escape_formulas(texts: Column) -> Column:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    risky = pc.and_not(
        pc.match_substring_regex(texts, f"^{ESCAPED_FORMULA}"),
        pc.match_substring_regex(texts, _NUMBER),
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", texts, ""), texts)
