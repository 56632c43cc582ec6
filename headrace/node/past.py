"""Alerts as their stream has them, and the values around one. It looks back only so far."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.declare import within
from headrace_dscl.elements.common import Step
from headrace_dscl.expressions.evaluate import field_of
from headrace_engine.engine import Engine
from headrace_engine.log.streams import Stream
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.stages import ALERTS
from headrace_engine.streaming.sql_operator import sift
from headrace_engine.streaming.state_backend.columns import key_text
from headrace_engine.workflow.run import Run
from headrace_services.alerting.element import Alert, Source
from headrace_services.alerting.events import SOURCE
from headrace_services.alerting.manager import channel_name
from headrace_services.stages.keys import inputs_of, times_us

_ALERTS_MAX, _EVENTS_MAX, _POINTS = 100_000, 200_000, 150


async def _newest_first(stream: Stream) -> AsyncIterator[Table]:
    stop, step, floor = stream.head.size, 64, max(stream.head.first, stream.head.size - _ALERTS_MAX)
    while stop > floor:
        start, step = max(stop - step, floor), step * 4
        for part in reversed(await stream.parts(start, stop)):
            if SOURCE in part.column_names:
                yield part
        stop = start


async def resolved(engine: Engine, name: str | None, limit: int) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    async for part in _newest_first(engine.log[ALERTS]):
        wanted = pc.equal(part["state"], "resolved")
        part = part.filter(pc.and_(wanted, pc.equal(part["name"], name)) if name else wanted)
        found += reversed(jsonrows.records(part[max(len(part) - limit + len(found), 0) :]))
        if len(found) >= limit:
            break
    return found


async def alert(engine: Engine, alert_id: str) -> tuple[dict[str, Any], int]:
    """Its firing, with when it resolved; and when its cause arrived."""
    ended = None
    async for part in _newest_first(engine.log[ALERTS]):
        own = part.filter(pc.equal(part["id"], alert_id))
        for place, event in reversed(list(enumerate(jsonrows.records(own)))):
            if event["state"] == "resolved":
                ended = event["time"]
                continue
            source = msgspec.json.decode(own[SOURCE][place].as_py(), type=Source)
            about = {
                "document": source.document or None,
                "activity": source.activity or None,
                "to": [*map(channel_name, source.to)],
            }
            return event | about | {
                "state": "resolved" if ended else "firing",
                "resolved": ended,
            }, own[ARRIVED][place].as_py()
    raise UnknownError(f"none of the last {_ALERTS_MAX:,} alerts has the id {alert_id!r}")


async def series(run: Run | None, event: dict[str, Any], arrived_us: int) -> dict[str, Any]:
    """Of the numbers that its condition names, from the first stream of its pipeline that has them."""
    rule = run.network.steps.get(event["activity"]) if run else None
    if run and isinstance(rule, Alert) and rule.when:
        pipeline = next(p for p in run.network.pipelines if rule in p.walk())
        names = [
            name
            for name in rule.when.named("name")
            if type(field_of(event["row"], name)) in (int, float)
        ]
        time = rule.time or "window_start" * ("window_start" in event["row"])
        written = [
            name
            for step in within(pipeline, Step)
            for name in step.streams_written()
            if name != ALERTS
        ]
        known = {name.lower() for name in (*event["key"], *names, time) if name}
        for name in [pipeline.source, *written] if names else ():
            stream = run.engine.log[name]
            middle = await stream.first_since(arrived_us)
            start, stop = (
                max(middle - _EVENTS_MAX // 2, stream.head.first),
                min(middle + _EVENTS_MAX // 2, stream.head.size),
            )
            parts = []
            async for _, part in stream.scan(start, stop):
                if known <= {*map(str.lower, part.column_names)}:
                    parts.append(
                        await run.engine.work_on(part.nbytes, _of_key, part, known, event["key"])
                    )
            if rows := await run.engine.work(_points, parts, time, names, arrived_us):
                return {
                    "columns": ["time", *names],
                    "rows": rows,
                    "fired": field_of(event["row"], time)
                    if time == "window_start"
                    else event["time"],
                }
    return {"columns": [], "rows": [], "fired": event["time"]}


def _of_key(part: Table, known: set[str], key: dict[str, Any]) -> Table:
    rows = part.select([name for name in part.column_names if name.lower() in (*known, ARRIVED)])
    wanted = key_text([tables.column_of([value]) for value in key.values()], 1)[0]
    keys = key_text([field_of(tables.columns_of(rows), name) for name in key], len(rows))
    return rows.filter(pc.equal(keys, wanted))


def _points(parts: list[Table], time: str, names: list[str], arrived_us: int) -> list[list[Any]]:
    if not parts:
        return []
    rows = tables.concat(parts)
    middle = pc.sum(pc.less_equal(rows[ARRIVED], arrived_us)).as_py() or 0
    rows, times, _, _ = sift(
        inputs_of((), time), rows[max(middle - _POINTS, 0) : middle + _POINTS], {}
    )
    if not rows:
        return []
    columns = {
        f"v{place}": field_of(tables.columns_of(rows), name) for place, name in enumerate(names)
    }
    shown = pa.table({"t": times_us(times).cast(tables.TIME)} | columns)
    return [list(point.values()) for point in jsonrows.records(shown)]
