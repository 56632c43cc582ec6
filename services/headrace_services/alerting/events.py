"""The events of the stream `alerts`, made many at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from msgspec.structs import replace

from headrace_dscl.durations import format_duration
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.messages import fill, names_in
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.stages import Moment
from headrace_engine.streaming.state_backend import columns
from headrace_services.alerting.element import Alert

SOURCE = tables.HIDDEN + "source"
"""An event's `Source`, as JSON."""
_SIMPLE = pa.string(), pa.int64(), pa.float64(), pa.bool_(), tables.TIME


class Turn(NamedTuple):
    """A key fires or resolves."""

    id: str
    state: str
    time_us: int
    place: int
    """Of the row that goes with it."""


def new_id(moment: Moment, number: int) -> str:
    """The same when the batch is run again. After a reset, only the time tells batches apart."""
    return xxhash.xxh3_128_hexdigest(
        f"{moment.run} {moment.name} {moment.number} {moment.now_us} {number}".encode()
    )


def remembered(alert: Alert, rows: Table) -> dict[str, Column]:
    """What a key's state keeps of its last row."""
    wanted = [name for name in tables.visible(rows) if name.lower() in alert.remembered]
    return columns.wrap(rows.select(wanted))


def events(alert: Alert, turns: Sequence[Turn], rows: Table, moment: Moment) -> Table:
    ids, states, times_us, places = zip(*turns, strict=True)
    count, rows = len(ids), _taken(rows, places)
    fields = {name: rows[name] for name in tables.visible(rows)}
    key = {name: field_of(fields, name) for name in alert.by}
    key = {name: pa.nulls(count) if part is None else part for name, part in key.items()}
    times = pa.array(times_us, pa.timestamp("us")).cast(pa.string())
    times = pc.utf8_rtrim(pc.utf8_rtrim(pc.utf8_replace_slice(times, 10, 11, "T"), "0"), ".")
    source = replace(alert.source, heritable=moment.inherited)
    return pa.table(
        {
            "id": pa.array(ids, pa.string()),
            "name": tables.repeat(alert.name, count),
            "state": pa.array(states, pa.string()),
            "key": _objects(key, count),
            "severity": tables.repeat(alert.severity, count),
            "message": _messages(alert, rows),
            "time": pc.binary_join_element_wise(times, "Z", ""),
            "run": tables.repeat(moment.run, count),
            "row": _objects(fields, count),
            ARRIVED: tables.repeat(moment.now_us, count),
            SOURCE: tables.repeat(msgspec.json.encode(source).decode(), count),
        }
    )


def _taken(rows: Table, places: Sequence[int]) -> Table:
    """With one more column, as a table of none has no rows."""
    numbers = pa.array(places, pa.int64())
    return pa.table(
        tables.columns_of(rows.take(numbers)) | {ARRIVED: numbers}
        if rows.num_columns
        else {ARRIVED: numbers}
    )


def _objects(fields: dict[str, Column], count: int) -> Column:
    are_distinct = len({*map(str.lower, fields)}) == len(fields) > 0
    if are_distinct and all(values.type in _SIMPLE for values in fields.values()):
        return pa.StructArray.from_arrays([*map(columns.whole, fields.values())], [*fields])
    return tables.column_of(jsonrows.records(pa.table(fields)) if fields else [{}] * count)


def _messages(alert: Alert, rows: Table) -> Column:
    if not alert.message:
        why = alert.when.text if alert.when else f"nothing for {format_duration(alert.absent or 0)}"
        return tables.repeat(f"{alert.name}: {why}", rows.num_rows)
    named = names_in(alert.message)
    used = rows.select([name for name in rows.column_names if name.lower() in {*named, ARRIVED}])
    return pa.array([fill(alert.message, row) for row in jsonrows.records(used)], pa.string())
