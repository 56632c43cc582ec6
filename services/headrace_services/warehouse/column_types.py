"""Gives a column one type across all the parts of a stream, without changing any value.

Structs are united member by member, and lists item by item. A leaf has the type that
`rows/uniting.py` names, or else is JSON, in which equal values are written alike. So SQL groups 7
with 7.0. Beside typed times, text that spells a time is that time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from headrace_dscl import decimals, shapes
from headrace_dscl.expressions.sql import SQL_TYPES, named, quote
from headrace_engine.rows import jsonrows, tables, uniting
from headrace_services.warehouse.mixed import times
from headrace_services.warehouse.mixed.numbers import CANONICAL, CANONICAL_VALUE

_DIGITS_MAX = 38
_NANOSECONDS = pa.timestamp("ns", "UTC")
_JSON_WITH_TIMES = pa.json_(pa.large_string())
"""Stands for JSON in which each time is written in UTC. Its storage type only sets it apart."""


class Values(NamedTuple):
    """The values of a column, or of a member or item within it, in one part of a stream."""

    arrow: Any
    select: str | None
    """A SELECT of them as the column `v`, or None if the part has no rows."""

    def inside(self, arrow: Any, sql: str) -> Values:
        return Values(arrow, self.select and f"SELECT {sql} AS v FROM ({self.select})")


def common_type(parts: Sequence[Values], has_rows: Callable[[str], bool]) -> Any:
    """Return the Arrow type that holds all the values. `has_rows` runs a SELECT.

    A part without rows, such as a declaration, has a say only where no event has given a type.
    """
    typed = [part for part in parts if not pa.types.is_null(part.arrow)]
    filled = [part for part in typed if part.select] or typed[-1:]
    types = list(dict.fromkeys(part.arrow for part in filled))
    if not types:
        return pa.null()
    if all(map(pa.types.is_list, types)):
        lists = [part for part in typed if pa.types.is_list(part.arrow)]
        items = [part.inside(part.arrow.value_type, "unnest(v)") for part in lists]
        return pa.list_(common_type(items, has_rows))
    if all(map(pa.types.is_struct, types)):
        return _common_struct(typed, has_rows) or _common_struct(filled, has_rows) or tables.JSON
    if exact := _type_for_tagged(filled, has_rows):
        return exact
    if len(types) == 1:
        return types[0]
    target = uniting.common_leaf_type(types)
    if target is not None and not any(_is_changed(part, target, has_rows) for part in filled):
        return target
    if any(map(pa.types.is_timestamp, types)):
        are_times = all(_has_only_times(part, has_rows) for part in filled)
        return tables.TIME if are_times else _JSON_WITH_TIMES
    return tables.JSON


def _type_for_tagged(parts: Sequence[Values], has_rows: Callable[[str], bool]) -> Any:
    """Return a type of decimals if some JSON has tagged decimals, and all the values fit that type."""
    mixed = [part for part in parts if part.arrow == tables.JSON and part.select]
    types = [tables.DECIMAL if part in mixed else part.arrow for part in parts]
    target = uniting.common_leaf_type(types) if mixed else None
    if target is None or any(_is_changed(part, target, has_rows) for part in parts if part.select):
        return None
    is_tagged = f"ends_with(v::VARCHAR, '{decimals.TAG}')"
    return target if any(has_rows(f"FROM ({p.select}) WHERE {is_tagged}") for p in mixed) else None


def _has_only_times(part: Values, has_rows: Callable[[str], bool]) -> bool:
    if part.arrow != pa.string():
        return bool(part.arrow == tables.TIME)
    is_other = f"v IS NOT NULL AND {times.exact_instant('v')} IS NULL"
    return not has_rows(f"FROM ({part.select}) WHERE {is_other}")


def leaf_kinds(arrow: Any) -> set[str]:
    """Return the kinds of the scalars in a `common_type`, at any depth."""
    if pa.types.is_list(arrow) or pa.types.is_struct(arrow):
        return {kind for n in range(arrow.num_fields) for kind in leaf_kinds(arrow.field(n).type)}
    return {"json" if arrow == _JSON_WITH_TIMES else tables.shape_of(arrow).kind}


def _common_struct(parts: Sequence[Values], has_rows: Callable[[str], bool]) -> Any:
    """Return the struct with the members of all the structs, or None if DuckDB cannot hold it."""
    members: dict[str, list[Values]] = {}
    for part in parts:
        if pa.types.is_struct(part.arrow):
            for number, field in enumerate(part.arrow, 1):
                member = part.inside(field.type, f"struct_extract_at(v, {number})")
                members.setdefault(field.name, []).append(member)
    if not shapes.can_be_struct(members):
        return None
    return pa.struct([(name, common_type(own, has_rows)) for name, own in members.items()])


def _is_changed(part: Values, target: Any, has_rows: Callable[[str], bool]) -> bool:
    misfit = part.arrow != target and _misfit(part.arrow, target)
    return bool(misfit and has_rows(f"FROM ({part.select}) WHERE {misfit}"))


def _misfit(arrow: Any, target: Any) -> str | None:
    """Return a condition on `v` that is true for a value which the target type would change."""
    if target == _NANOSECONDS:
        return f"abs(epoch_us(v)) > {shapes.INTEGER_MAX // 1000}"
    if target == pa.float64():
        return f"v < -{shapes.EXACT_IN_DOUBLE} OR v > {shapes.EXACT_IN_DOUBLE}"
    if not pa.types.is_decimal(target):
        return None
    decimal = f"TRY_CAST(v::VARCHAR AS DECIMAL({target.precision}, {target.scale}))"
    if pa.types.is_floating(arrow):
        return f"{decimal}::VARCHAR::DOUBLE IS DISTINCT FROM v"
    if arrow == tables.JSON:
        is_same = f"{decimal}::VARCHAR::DOUBLE = TRY_CAST(v::VARCHAR AS DOUBLE)"
        return f"v IS NOT NULL AND ({is_same}) IS NOT TRUE"
    return f"v IS NOT NULL AND {decimal} IS NULL"


def null_of(arrow: Any) -> str:
    """Return SQL for a NULL of a type. For an uncommon type it has none, and takes that of others."""
    return f"CAST(NULL AS {_sql_type(arrow)})"


def _sql_type(arrow: Any) -> str:
    if pa.types.is_list(arrow):
        return f"{_sql_type(arrow.value_type)}[]"
    if pa.types.is_struct(arrow):
        return f"STRUCT({', '.join(f'{named(f.name)} {_sql_type(f.type)}' for f in arrow)})"
    if pa.types.is_decimal(arrow) and arrow.precision <= _DIGITS_MAX:
        return f"DECIMAL({arrow.precision}, {arrow.scale})"
    (kind,) = leaf_kinds(arrow)
    is_common = (
        kind in ("integer", "double", "text", "boolean", "date", "json") or arrow == tables.TIME
    )
    return SQL_TYPES.get(kind, '"NULL"') if is_common else '"NULL"'


def converted(sql: str, arrow: Any, target: Any, depth: int = 0) -> str:
    """Return SQL that converts a value of one type to the `common_type` of its column."""
    if pa.types.is_null(arrow):
        return "NULL"
    if target == tables.JSON:
        may_nest = arrow == tables.JSON or pa.types.is_nested(arrow)
        return f"{CANONICAL_VALUE if may_nest else CANONICAL}({_json_text(sql, arrow, depth)})"
    if target == _JSON_WITH_TIMES:
        return times.in_utc(converted(sql, arrow, tables.JSON, depth))
    if (arrow, target) == (pa.string(), tables.TIME):
        return times.instant(sql)
    if arrow == target and _is_read_as_it_is(arrow):
        return sql
    if pa.types.is_list(target):
        item = converted(f"i{depth}", arrow.value_type, target.value_type, depth + 1)
        return f"list_transform({sql}, lambda i{depth}: {item})"
    if pa.types.is_struct(target):
        members = dict.fromkeys(target.names, "NULL")
        for number, field in enumerate(arrow, 1):
            member = f"struct_extract_at({sql}, {number})"
            members[field.name] = converted(member, field.type, target[field.name].type, depth)
        listed = ", ".join(f"{quote(name)}: {value}" for name, value in members.items())
        return f"CASE WHEN {sql} IS NOT NULL THEN {{{listed}}} END"
    if pa.types.is_decimal(target):
        # By way of text, so that the double 0.1 becomes the decimal 0.1.
        return f"{sql}::VARCHAR::DECIMAL({target.precision}, {target.scale})"
    return sql  # A UNION widens integers and times by itself.


def _is_read_as_it_is(arrow: Any) -> bool:
    """Return whether a type has neither JSON nor an untyped leaf."""
    if pa.types.is_list(arrow) or pa.types.is_struct(arrow):
        return all(_is_read_as_it_is(arrow.field(n).type) for n in range(arrow.num_fields))
    return arrow not in (tables.JSON, pa.null())


def _json_text(sql: str, arrow: Any, depth: int) -> str:
    """Return SQL for the JSON of a value, which is NULL if the value is.

    Null members are left out, as whether a struct has them depends on the other events of its file.
    """
    if pa.types.is_list(arrow):
        item = f"coalesce({_json_text(f'i{depth}', arrow.value_type, depth + 1)}, 'null')"
        return jsonrows.array_sql(sql, f"i{depth}", item)
    if pa.types.is_struct(arrow):
        members = []
        for number, field in enumerate(arrow, 1):
            key = quote(msgspec.json.encode(field.name).decode() + ":")
            value = _json_text(f"struct_extract_at({sql}, {number})", field.type, depth)
            members.append(f"{key} || {value}")
        text = f"'{{' || concat_ws(',', {', '.join(members)}) || '}}'"
        return f"CASE WHEN {sql} IS NOT NULL THEN {text} END"
    return jsonrows.json_text_sql(sql, arrow)
