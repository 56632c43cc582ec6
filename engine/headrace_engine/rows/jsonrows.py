"""Writes rows as JSON, in one way for output files, request bodies and Python services."""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.sql import quote
from headrace_engine.rows import duck
from headrace_engine.rows.schema import JSON, Column, Table, visible

_FEW_VALUES = 500
"""For up to this many values, starting a query takes longer than going through Python."""
_PLAIN = (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.null())


def _value_sql(sql: str, arrow: Any, depth: int = 0) -> str:
    """Return SQL for a value that DuckDB writes as valid and exact JSON."""
    if pa.types.is_floating(arrow):
        return f"CASE WHEN isfinite({sql}) THEN {sql} END"
    if pa.types.is_timestamp(arrow):
        plain = (
            f"CAST({sql} AS TIMESTAMP_NS)"
            if arrow.unit == "ns"
            else f"make_timestamp(epoch_us({sql}))"
        )
        return f"replace(CAST({plain} AS VARCHAR), ' ', 'T') || 'Z'"
    if pa.types.is_decimal(arrow):
        return f"CAST({_decimal_sql(sql)} AS JSON)"
    if pa.types.is_binary(arrow) or pa.types.is_large_binary(arrow):
        return f"base64({sql})"
    if pa.types.is_list(arrow):
        item = f"x{depth}"
        converted = _value_sql(item, arrow.value_type, depth + 1)
        if converted != item:
            return f"list_transform({sql}, lambda {item}: {converted})"
    if pa.types.is_struct(arrow):
        members = []
        for number, field in enumerate(arrow, 1):
            value = _value_sql(f"struct_extract_at({sql}, {number})", field.type, depth)
            members.append(f"{quote(field.name)}, {value}")
        return f"CASE WHEN {sql} IS NOT NULL THEN json_object({', '.join(members)}) END"
    return sql


def _decimal_sql(sql: str) -> str:
    """Return SQL for a decimal as text, with the zero before the point that JSON requires."""
    return f"regexp_replace(CAST({sql} AS VARCHAR), '^(-?)[.]', '\\10.')"


def json_column(values: Column) -> Column:
    """Convert a column of any type to JSON."""
    if values.type == JSON:
        return values
    sql = f"SELECT to_json({_value_sql('c', values.type)}) AS j FROM t"
    return duck.query(sql, {"c": values})["j"]


def _is_plain(arrow: Any, outermost: bool = True) -> bool:
    """Whether the Python values of an Arrow type are its JSON values."""
    if pa.types.is_list(arrow) or pa.types.is_struct(arrow):
        return all(_is_plain(arrow.field(index).type, False) for index in range(arrow.num_fields))
    return arrow in _PLAIN or (outermost and arrow == JSON)


def _objects(table: Table, terminator: str) -> bytes:
    """Return each row's visible columns as a JSON object, followed by the terminator."""
    if not table.num_rows:
        return b""
    names = visible(table)
    if table.num_rows * len(names) <= _FEW_VALUES and all(map(_is_plain, table.schema.types)):
        return _objects_by_python(table, names, terminator)
    return _objects_by_sql(table, names, terminator)


def _objects_by_python(table: Table, names: list[str], terminator: str) -> bytes:
    ending = terminator.encode()
    if not names:
        return b"".join(b"{}" + ending for _ in range(table.num_rows))
    columns = []
    for name in names:
        values = table[name].to_pylist()
        if table[name].type == JSON:
            values = [msgspec.Raw(text) if text else text for text in values]
        columns.append(values)
    rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    return b"".join(msgspec.json.encode(row) + ending for row in rows)


def _objects_by_sql(table: Table, names: list[str], terminator: str) -> bytes:
    # The object is joined as text, as `json_object` would make a double of a decimal.
    columns = {}
    parts = [quote("{")]
    for index, name in enumerate(names):
        alias = f"c{index}"
        columns[alias] = table[name]
        separator = "," if index else ""
        parts.append(quote(f"{separator}{msgspec.json.encode(name).decode()}:"))
        parts.append(f"coalesce({_text_sql(alias, columns[alias].type)}, 'null')")
    parts.append(quote("}" + terminator))
    sql = f"SELECT concat({', '.join(parts)}) AS j FROM t"
    texts = duck.query(sql, columns or {"c": table[0]})["j"]
    # DuckDB's chunks are fresh, so the text of each starts its buffer.
    return b"".join(
        memoryview(chunk.buffers()[2])[: pc.sum(pc.binary_length(chunk)).as_py()]
        for chunk in texts.chunks
    )


def _text_sql(sql: str, arrow: Any) -> str:
    """Return SQL for the JSON text of a value."""
    if arrow == JSON:
        return sql
    if pa.types.is_decimal(arrow):
        return _decimal_sql(sql)
    return f"CAST(to_json({_value_sql(sql, arrow)}) AS VARCHAR)"


def json_lines(table: Table) -> bytes:
    return _objects(table, "\n")


def json_array(table: Table) -> bytes:
    return b"[" + _objects(table, ",")[:-1] + b"]"


def records(table: Table) -> list[dict[str, Any]]:
    return msgspec.json.decode(json_array(table), type=list[dict[str, Any]])
