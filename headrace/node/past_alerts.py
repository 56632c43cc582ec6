"""Reading past alerts from the stream `alerts`, and the values around the time that one fired.

The alert manager knows only the alerts that are firing. For the others, this module reads the
stream backwards, and gives up after a fixed number of events.
"""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple, cast

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace.schemas import alerts as schemas
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.expressions import paths
from headrace_dscl.expressions.evaluate import field_of
from headrace_engine.engine import Engine
from headrace_engine.log.streams import Stream
from headrace_engine.rows import event_json, jsonrows, tables
from headrace_engine.rows.columns import key_text
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.stages import ALERTS
from headrace_engine.streaming.sql_operator import apply_where_possible
from headrace_engine.workflow.run import Run
from headrace_services.alerting.element import Alert
from headrace_services.alerting.events import SOURCE
from headrace_services.alerting.manager import channel_name
from headrace_services.alerting.rule import Source
from headrace_services.stages.keys import inputs_of, times_us, values_at

_ALERTS_SEARCHED_MAX = 100_000
_EVENTS_EACH_SIDE_MAX = 100_000
_POINTS_EACH_SIDE_MAX = 150


class PastAlert(NamedTuple):
    """An alert as the stream has it, and when the event that made it fire arrived."""

    alert: schemas.Alert
    arrived_us: int


async def _newest_first(stream: Stream) -> AsyncIterator[Table]:
    """Yield the stream's latest batches of alerts, last batch first, reading more each time."""
    oldest = max(stream.head.start_offset, stream.head.end_offset - _ALERTS_SEARCHED_MAX)
    stop = stream.head.end_offset
    count = 64
    while stop > oldest:
        start = max(stop - count, oldest)
        for part in reversed(await stream.read_all(start, stop)):
            if SOURCE in part.column_names:
                yield part
        stop = start
        count *= 4


def _events(part: Table) -> list[schemas.Alert]:
    return cast(list[schemas.Alert], event_json.records(part))


async def resolved(engine: Engine, name: str | None, limit: int) -> list[schemas.Alert]:
    """Return the events of the latest alerts to resolve, newest first."""
    events: list[schemas.Alert] = []
    async for part in _newest_first(engine.log[ALERTS]):
        is_wanted = pc.equal(part["state"], "resolved")
        if name:
            is_wanted = pc.and_(is_wanted, pc.equal(part["name"], name))
        wanted = part.filter(is_wanted)
        room = limit - len(events)
        events += reversed(_events(wanted[max(len(wanted) - room, 0) :]))
        if len(events) >= limit:
            break
    return events


async def find(engine: Engine, alert_id: str) -> PastAlert:
    """Return the event with which an alert fired, with its present state and when it resolved."""
    resolved_at = None
    async for part in _newest_first(engine.log[ALERTS]):
        rows = part.filter(pc.equal(part["id"], alert_id))
        for index, alert in reversed(list(enumerate(_events(rows)))):
            if alert["state"] == "resolved":
                resolved_at = alert["time"]
                continue
            source = msgspec.json.decode(rows[SOURCE][index].as_py(), type=Source)
            alert["state"] = "resolved" if resolved_at else "firing"
            alert["document"] = source.document or None
            alert["activity"] = source.activity or None
            alert["to"] = [channel_name(destination) for destination in source.to]
            alert["resolved"] = resolved_at
            return PastAlert(alert, rows[ARRIVED][index].as_py())
    raise UnknownError(f"none of the last {_ALERTS_SEARCHED_MAX:,} alerts has the id {alert_id!r}")


async def series(run: Run | None, past: PastAlert) -> schemas.Series:
    """Return the numbers that an alert's condition reads, for its key, around its firing.

    They come from the first stream that has all their columns: the pipeline's input, or else one
    of its outputs. If there is none, the series is empty.
    """
    alert = past.alert
    empty: schemas.Series = {"columns": [], "rows": [], "fired": alert["time"]}
    rule = run.network.steps.get(alert["activity"] or "") if run else None
    if not (run and isinstance(rule, Alert) and rule.when):
        return empty
    row = alert["row"]
    names = [name for name in rule.when.paths if type(paths.value_at(row, name)) in (int, float)]
    if not names:
        return empty

    time_column = rule.time
    if not time_column and "window_start" in row:
        time_column = "window_start"
    columns = {name for name in (*alert["key"], *names, time_column) if name}
    pipeline = next(pipeline for pipeline in run.network.pipelines if rule in pipeline.walk())
    for stream in _streams_of(pipeline):
        parts = await _rows_around(run.engine, stream, past, columns)
        points = await run.engine.work(_points, parts, time_column, names, past.arrived_us)
        if points:
            fired = field_of(row, time_column) if time_column == "window_start" else alert["time"]
            return {"columns": ["time", *names], "rows": points, "fired": fired}
    return empty


def _streams_of(pipeline: Pipeline) -> list[str]:
    outputs = [name for step in within(pipeline, Step) for name in step.streams_written()]
    return [pipeline.source, *(name for name in outputs if name != ALERTS)]


async def _rows_around(
    engine: Engine, stream_name: str, past: PastAlert, columns: set[str]
) -> list[Table]:
    """Return the stream's rows of the alert's key that arrived around its firing."""
    stream = engine.log[stream_name]
    middle = await stream.offset_for_time(past.arrived_us)
    start = max(middle - _EVENTS_EACH_SIDE_MAX, stream.head.start_offset)
    stop = min(middle + _EVENTS_EACH_SIDE_MAX, stream.head.end_offset)
    parts = []
    async for _, part in stream.scan(start, stop):
        if all(paths.can_read(name, part.column_names) for name in columns):
            key = past.alert["key"]
            parts.append(await engine.work_on(part.nbytes, _rows_of_key, part, columns, key))
    return parts


def _rows_of_key(part: Table, columns: set[str], key: dict[str, Any]) -> Table:
    rows = pa.table(values_at(part, list(columns)) | {ARRIVED: part[ARRIVED]})
    wanted = key_text([tables.column_of([value]) for value in key.values()], 1)[0]
    keys = key_text([rows[name] for name in key], len(rows))
    return rows.filter(pc.equal(keys, wanted))


def _points(
    parts: list[Table], time_column: str, names: list[str], arrived_us: int
) -> list[list[Any]]:
    """Return the rows nearest to the arrival, each as its time and then its values of `names`."""
    if not parts:
        return []
    rows = tables.concat_unmarked(parts)
    middle = pc.sum(pc.less_equal(rows[ARRIVED], arrived_us)).as_py() or 0
    nearest = rows[max(middle - _POINTS_EACH_SIDE_MAX, 0) : middle + _POINTS_EACH_SIDE_MAX]
    rows, times, _, _ = apply_where_possible(inputs_of((), time_column), nearest, {})
    if not rows:
        return []
    values = {f"v{index}": rows[name] for index, name in enumerate(names)}
    points = pa.table({"t": times_us(times).cast(tables.TIME)} | values)
    return [list(point.values()) for point in jsonrows.padded_records(points)]
