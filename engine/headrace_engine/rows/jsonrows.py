"""Writes values and tables as JSON.

The `padded_` functions give each row every column and member of its table, as suits the answer to a
query. An event that a user will see goes through `event_json.py`, which leaves that padding out.

With `tags`, a decimal is written so that it can be told from a double (see `json_decimals.py`).
"""

import re
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_broker.kit import decimal_tags
from headrace_dscl import decimals
from headrace_dscl.expressions.operands import untagged
from headrace_dscl.expressions.sql import decimal_text, quote
from headrace_engine.rows import duck
from headrace_engine.rows.schema import JSON, Column, Table, as_json, visible

_FEW_VALUES = 500
"""For up to this many values, starting a query takes longer than going through Python."""
_TAG = decimals.TAG.encode()
_STRING_OR_TAG = re.compile(decimals.STRING_OR_TAG.encode())
_PLAIN = (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.null(), JSON)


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


def _has_exact_text(arrow: Any) -> bool:
    """Whether a type has JSON or a decimal in it, whose digits DuckDB's JSON functions would round."""
    if pa.types.is_list(arrow) or pa.types.is_struct(arrow):
        return any(_has_exact_text(arrow.field(index).type) for index in range(arrow.num_fields))
    return bool(arrow == JSON or pa.types.is_decimal(arrow))


def json_text_sql(sql: str, arrow: Any, depth: int = 0, *, tags: bool = False) -> str:
    """Return SQL for the JSON text of a value. It is NULL if the value is."""
    if not _has_exact_text(arrow):
        return f"CAST(to_json({_value_sql(sql, arrow, depth)}) AS VARCHAR)"
    if pa.types.is_decimal(arrow):
        return f"({decimal_text(sql)} || '{decimals.TAG}')" if tags else decimal_text(sql)
    if pa.types.is_list(arrow):
        item = json_text_sql(f"x{depth}", arrow.value_type, depth + 1, tags=tags)
        return array_sql(sql, f"x{depth}", f"coalesce({item}, 'null')")
    if pa.types.is_struct(arrow):
        members = {
            field.name: json_text_sql(
                f"struct_extract_at({sql}, {number})", field.type, depth, tags=tags
            )
            for number, field in enumerate(arrow, 1)
        }
        return f"CASE WHEN {sql} IS NOT NULL THEN {object_sql(members)} END"
    text = f"CAST({sql} AS VARCHAR)"
    return text if tags else untagged(text)


def array_sql(sql: str, variable: str, item: str) -> str:
    """Return SQL for the text of a list, given SQL for the JSON text of the item `variable`."""
    # The macro `array_to_string` repeats its argument, which in nested lists grows exponentially.
    items = f"list_aggr(list_transform({sql}, lambda {variable}: {item}), 'string_agg', ',')"
    return f"CASE WHEN {sql} IS NOT NULL THEN concat('[', {items}, ']') END"


def object_sql(members: dict[str, str], terminator: str = "") -> str:
    """Return SQL for the text of an object, given SQL for the JSON text of each member."""
    parts = [quote("{")]
    for index, (name, text) in enumerate(members.items()):
        separator = "," if index else ""
        parts.append(quote(f"{separator}{msgspec.json.encode(name).decode()}:"))
        parts.append(f"coalesce({text}, 'null')")
    parts.append(quote("}" + terminator))
    return f"concat({', '.join(parts)})"


def json_column(values: Column, *, tags: bool = False) -> Column:
    """Convert a column of any type to JSON. The result is in chunks, whether the column is or not."""
    if not tags:
        values = decimal_tags.untagged(values)
    if values.type == JSON:
        return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    if len(values) <= _FEW_VALUES and _is_plain(values.type):
        texts = (None if v is None else msgspec.json.encode(v) for v in _python_values(values))
        whole = pa.array([None if text == b"null" else text for text in texts], pa.string())
        return as_json(pa.chunked_array([whole]))
    sql = f"SELECT {json_text_sql('c', values.type, tags=tags)} AS j FROM t"
    return as_json(duck.query(sql, {"c": values})["j"])


def _is_plain(arrow: Any) -> bool:
    """Whether `_python_values` gives the JSON values of an Arrow type."""
    if pa.types.is_list(arrow) or pa.types.is_struct(arrow):
        return all(_is_plain(arrow.field(index).type) for index in range(arrow.num_fields))
    return arrow in _PLAIN


def _python_values(values: Column) -> list[Any]:
    found: list[Any] = values.to_pylist()
    if _has_exact_text(values.type):
        return [_with_raw_json(value, values.type) for value in found]
    return found


def _with_raw_json(value: Any, arrow: Any) -> Any:
    """Mark the JSON texts in a value, so that they are written as they are."""
    if type(value) is list:
        return [_with_raw_json(item, arrow.value_type) for item in value]
    if type(value) is dict:
        return {field.name: _with_raw_json(value[field.name], field.type) for field in arrow}
    return msgspec.Raw(value) if value and arrow == JSON else value


def is_quicker_in_python(table: Table) -> bool:
    is_small = table.num_rows * len(visible(table)) <= _FEW_VALUES
    return is_small and all(map(_is_plain, table.schema.types))


def _objects(table: Table, terminator: str, tags: bool) -> bytes:
    """Return each row's visible columns as a JSON object, followed by the terminator."""
    if not table.num_rows:
        return b""
    names = visible(table)
    if is_quicker_in_python(table):
        text = _objects_by_python(table, names, terminator)
        return text if tags or _TAG not in text else _STRING_OR_TAG.sub(rb"\1", text)
    return _objects_by_sql(table, names, terminator, tags)


def _objects_by_python(table: Table, names: list[str], terminator: str) -> bytes:
    ending = terminator.encode()
    if not names:
        return b"".join(b"{}" + ending for _ in range(table.num_rows))
    columns = [_python_values(table[name]) for name in names]
    rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    return b"".join(msgspec.json.encode(row) + ending for row in rows)


def _objects_by_sql(table: Table, names: list[str], terminator: str, tags: bool) -> bytes:
    columns = {f"c{index}": table[name] for index, name in enumerate(names)}
    members = {
        name: json_text_sql(f"c{index}", table[name].type, tags=tags)
        for index, name in enumerate(names)
    }
    sql = f"SELECT {object_sql(members, terminator)} AS j FROM t"
    texts = duck.query(sql, columns or {"c": table[0]})["j"]
    # DuckDB's chunks are fresh, so the text of each starts its buffer.
    return b"".join(
        memoryview(chunk.buffers()[2])[: pc.sum(pc.binary_length(chunk)).as_py()]
        for chunk in texts.chunks
    )


def padded_lines(table: Table, *, tags: bool = False) -> bytes:
    return _objects(table, "\n", tags)


def padded_array(table: Table, *, tags: bool = False) -> bytes:
    return b"[" + _objects(table, ",", tags)[:-1] + b"]"


def padded_records(table: Table) -> list[dict[str, Any]]:
    """Return the rows as JSON values, but with a `Decimal` for each decimal, at any depth.

    So is a number in a JSON column that has more digits than a double holds.
    """
    is_exact = any(map(_has_exact_text, table.schema.types))
    decode = decimals.decode_exactly if is_exact else msgspec.json.decode
    found: list[dict[str, Any]] = decode(padded_array(table, tags=True))
    return found
