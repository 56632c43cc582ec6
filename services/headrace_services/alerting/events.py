"""Builds the events of the stream `alerts`, a batch at a time."""

from collections.abc import Sequence
from itertools import chain
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import replace

from headrace_dscl.durations import format_duration
from headrace_dscl.messages import fill, names_in
from headrace_engine.rows import columns, jsonrows, null_padding, tables, taking
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.stages import Moment
from headrace_engine.streaming.drafts import Draft
from headrace_services.alerting.rule import AlertRule
from headrace_services.stages.keys import values_at

SOURCE = tables.HIDDEN + "source"
"""The hidden column that holds an event's `Source`, as JSON."""
_SIMPLE_TYPES = pa.string(), pa.int64(), pa.float64(), pa.bool_(), tables.TIME


class Transition(NamedTuple):
    """One key's alert fires or resolves."""

    alert_id: str
    state: Literal["firing", "resolved"]
    time_us: int
    row_index: int
    """The row that the event is to show."""


def new_alert_id(moment: Moment, row_index: int) -> str:
    """Return an id that is the same when the batch is run again.

    The time is part of it because batch numbers repeat after a reset.
    """
    batch = f"{moment.number}{moment.part}"
    return xxhash.xxh3_128_hexdigest(
        f"{moment.run} {moment.name} {batch} {moment.now_us} {row_index}".encode()
    )


def remembered_columns(rule: AlertRule, rows: Table) -> dict[str, Column]:
    """Return the columns that a key's state keeps of its last row, wrapped by `columns.wrap`."""
    wanted = [name for name in tables.visible(rows) if name.lower() in rule.remembered]
    return columns.wrap(rows.select(wanted))


class AlertEvents(Draft):
    """The events of one rule's transitions, each of which shows one of `rows`."""

    def __init__(
        self, rule: AlertRule, transitions: Sequence[Transition], rows: Table, moment: Moment
    ) -> None:
        self._rule = rule
        self._transitions = transitions
        self._rows = rows
        self._moment = moment
        self.num_rows = len(transitions)
        self.kind = rule.by, id(rows)

    @classmethod
    def build(cls, drafts: Sequence[AlertEvents]) -> Table:
        first = drafts[0]
        transitions = chain.from_iterable(draft._transitions for draft in drafts)
        ids, states, times_us, row_indices = zip(*transitions, strict=True)
        count = len(ids)
        rows = _take(first._rows, row_indices)
        names: list[str] = []
        severities: list[str] = []
        messages: list[str] = []
        sources: list[str] = []
        for draft in drafts:
            rule = draft._rule
            source = replace(rule.source, heritable=draft._moment.inherited)
            messages += _messages(rule, rows.slice(len(names), draft.num_rows))
            names += [rule.name] * draft.num_rows
            severities += [rule.severity] * draft.num_rows
            sources += [msgspec.json.encode(source).decode()] * draft.num_rows
        events = pa.table(
            {
                "id": pa.array(ids, pa.string()),
                "name": pa.array(names, pa.string()),
                "state": pa.array(states, pa.string()),
                "key": _objects(values_at(rows, first._rule.by), count),
                "severity": pa.array(severities, pa.string()),
                "message": pa.array(messages, pa.string()),
                "time": _iso_times(times_us),
                "run": tables.repeat(first._moment.run, count),
                "row": _objects({name: rows[name] for name in tables.visible(rows)}, count),
                ARRIVED: tables.repeat(first._moment.now_us, count),
                SOURCE: pa.array(sources, pa.string()),
            }
        )
        if null_padding.may_be_padded(events):
            return events.append_column(
                null_padding.MARK, null_padding.marks_within(rows, "row", ["key"])
            )
        return events


def build_events(
    rule: AlertRule, transitions: Sequence[Transition], rows: Table, moment: Moment
) -> Table | None:
    """Return an event for each transition, or None if there are no transitions."""
    if not transitions:
        return None
    return AlertEvents.build([AlertEvents(rule, transitions, rows, moment)])


def _take(rows: Table, row_indices: Sequence[int]) -> Table:
    """Return those rows with at least the column `ARRIVED`, because a table of no columns has no rows."""
    if not rows.num_columns:
        return pa.table({ARRIVED: pa.nulls(len(row_indices))})
    if len(row_indices) == 1 and ARRIVED in rows.column_names:
        return rows.slice(row_indices[0], 1)  # The usual case, and far quicker than `take`.
    indices = pa.array(row_indices, pa.int64())
    return tables.with_column(taking.take(rows, indices), ARRIVED, indices)


def _iso_times(times_us: Sequence[int]) -> Column:
    """Return the times as RFC 3339 text in UTC, with no trailing zeros in the fraction."""
    texts = np.datetime_as_string(np.array(times_us, "datetime64[us]")).tolist()
    return pa.array([text.rstrip("0").rstrip(".") + "Z" for text in texts], pa.string())


def _objects(fields: dict[str, Column], count: int) -> Column:
    """Return one column whose values are objects with these fields."""
    if not fields:
        return tables.column_of([{}] * count)
    are_distinct = len({name.lower() for name in fields}) == len(fields)
    if are_distinct and all(values.type in _SIMPLE_TYPES for values in fields.values()):
        arrays = [columns.contiguous(values) for values in fields.values()]
        return pa.StructArray.from_arrays(arrays, list(fields))
    return tables.column_of(jsonrows.padded_records(pa.table(fields)))


def _messages(rule: AlertRule, rows: Table) -> list[str]:
    if not rule.message:
        reason = rule.when.text if rule.when else f"nothing for {format_duration(rule.absent_s)}"
        return [f"{rule.name}: {reason}"] * int(rows.num_rows)
    needed = {*names_in(rule.message), ARRIVED}
    used = rows.select([name for name in rows.column_names if name.lower() in needed])
    return [fill(rule.message, row) for row in jsonrows.padded_records(used)]
