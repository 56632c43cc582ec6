"""Rows as JSON. Files, request bodies and Python services all get theirs from here."""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions.sql import quote
from headrace_engine.rows import duck, tables
from headrace_engine.rows.tables import Column, Table

_FEW_VALUES = 500
"""Up to here, starting a query takes longer than going through Python."""
_PLAIN = (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.null())


def _value(sql: str, arrow: Any, depth: int = 0) -> str:
    """SQL for a value that DuckDB writes as valid and exact JSON."""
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
        return f"CAST({_decimal(sql)} AS JSON)"
    if pa.types.is_binary(arrow) or pa.types.is_large_binary(arrow):
        return f"base64({sql})"
    if (
        pa.types.is_list(arrow)
        and (item := _value(f"x{depth}", arrow.value_type, depth + 1)) != f"x{depth}"
    ):
        return f"list_transform({sql}, lambda x{depth}: {item})"
    if pa.types.is_struct(arrow):
        fields = (
            f"{quote(field.name)}, {_value(f'struct_extract_at({sql}, {place})', field.type, depth)}"
            for place, field in enumerate(arrow, 1)
        )
        return f"CASE WHEN {sql} IS NOT NULL THEN json_object({', '.join(fields)}) END"
    return sql


def _decimal(sql: str) -> str:
    return f"regexp_replace(CAST({sql} AS VARCHAR), '^(-?)[.]', '\\10.')"


def json_column(values: Column) -> Column:
    if values.type == tables.JSON:
        return values
    return duck.query(f"SELECT to_json({_value('c', values.type)}) AS j FROM t", {"c": values})["j"]


def _is_plain(arrow: Any, outermost: bool = True) -> bool:
    """Whether its Python values are its JSON values."""
    if pa.types.is_list(arrow) or pa.types.is_struct(arrow):
        return all(_is_plain(arrow.field(place).type, False) for place in range(arrow.num_fields))
    return arrow in _PLAIN or (outermost and arrow == tables.JSON)


def _objects(table: Table, ending: str) -> bytes:
    if not table.num_rows:
        return b""
    names = tables.visible(table)
    if table.num_rows * len(names) <= _FEW_VALUES and all(map(_is_plain, table.schema.types)):
        lists = [table[name].to_pylist() for name in names]
        for values, name in zip(lists, names, strict=True):
            values[:] = (
                [value and msgspec.Raw(value) for value in values]
                if table[name].type == tables.JSON
                else values
            )
        rows = (
            (dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True))
            if names
            else [{}] * table.num_rows
        )
        return b"".join(msgspec.json.encode(row) + ending.encode() for row in rows)
    columns = {f"c{place}": table[name] for place, name in enumerate(names)}
    parts = [quote("{")]
    for place, (name, (key, values)) in enumerate(zip(names, columns.items(), strict=True)):
        # Joined as text, as `json_object` would make a double of a decimal.
        value = (
            key
            if values.type == tables.JSON
            else f"CAST(to_json({_value(key, values.type)}) AS VARCHAR)"
        )
        if pa.types.is_decimal(values.type):
            value = _decimal(key)
        parts += [
            quote("," * bool(place) + msgspec.json.encode(name).decode() + ":"),
            f"coalesce({value}, 'null')",
        ]
    sql = f"SELECT concat({', '.join(parts)}, {quote('}' + ending)}) AS j FROM t"
    texts = duck.query(sql, columns or {"c": table[0]})["j"]
    # DuckDB's chunks are fresh, so the text of each starts its buffer.
    return b"".join(
        memoryview(chunk.buffers()[2])[: pc.sum(pc.binary_length(chunk)).as_py()]
        for chunk in texts.chunks
    )


def json_lines(table: Table) -> bytes:
    return _objects(table, "\n")


def json_array(table: Table) -> bytes:
    return b"[" + _objects(table, ",")[:-1] + b"]"


def records(table: Table) -> list[dict[str, Any]]:
    return msgspec.json.decode(json_array(table), type=list[dict[str, Any]])
