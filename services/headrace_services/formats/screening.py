"""Finds the events that cannot be encoded. A stage may make them, and old stores hold some."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa

from headrace_dscl import decimals
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.importing import imported
from headrace_engine.rows.tables import Column, Table

_COMMON = (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.null(), tables.TIME, tables.JSON)
"""The types that are known to have a JSON form."""


def screen(events: Table) -> tuple[Table, dict[int, str]]:
    """Return the events that can be encoded and, by row, why each of the others cannot."""
    reasons: dict[int, str] = {}
    for name in tables.visible(events):
        values = events[name]
        if not _has_json_form(values.type):
            with suppress(ValueError):
                values = imported(name, values)
                events = tables.with_column(events, name, values)
        if _has_json_form(values.type):
            rows = _malformed_rows(values, 0)
            reason = f"the field {name!r} is malformed, as is text that is not UTF-8"
        else:
            rows = [row for row, is_valid in enumerate(values.is_valid().to_pylist()) if is_valid]
            reason = f"the field {name!r} has the type {values.type}, which cannot be written"
            events = tables.with_column(events, name, pa.nulls(events.num_rows))
        reasons |= dict.fromkeys(rows, reason)
    return tables.without(events, reasons), reasons


def describe(event: Table) -> bytes:
    """Return one event as JSON. A malformed value is null, and a value with no JSON form is text."""
    record: dict[str, Any] = {}
    for name in tables.visible(event):
        values = event[name]
        if not _is_well_formed(values):
            record[name] = None
        elif _has_json_form(values.type):
            record |= jsonrows.padded_records(event.select([name]))[0]
        else:
            record[name] = str(values[0])
    return decimals.encode(record)


@lru_cache(256)
def _has_json_form(arrow_type: Any) -> bool:
    if arrow_type in _COMMON:
        return True
    try:
        jsonrows.json_column(pa.nulls(1, arrow_type))
    except SqlError, ValueError, pa.ArrowException:
        return False
    return True


def _malformed_rows(values: Column, first: int) -> list[int]:
    """Find the malformed values by bisection. `first` is the number of the column's first row."""
    if _is_well_formed(values):
        return []
    if len(values) == 1:
        return [first]
    half = len(values) // 2
    # These are copies, as a slice of a list is validated with the items of all rows.
    before = values.take(pa.arange(0, half))
    after = values.take(pa.arange(half, len(values)))
    return _malformed_rows(before, first) + _malformed_rows(after, first + half)


def _is_well_formed(values: Column) -> bool:
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
