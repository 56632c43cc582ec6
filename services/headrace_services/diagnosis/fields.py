"""Detects schema drift: fields that a stream's events used to have, and have no more."""

from typing import Any, NamedTuple

import pyarrow.compute as pc

from headrace_dscl.declare import Element
from headrace_dscl.expressions import Expression
from headrace_engine.log.streams import Stream
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import ARRIVED, Table

_FIRST_EVENTS = 200
_LAST_EVENTS = 5000
_ALWAYS = 0.95
"""A field counts as always present if this share of the events have it."""
SURE_AFTER = 10
"""Such a field has gone once this many events lack it, or at once if another has taken its place."""


class MissingField(NamedTuple):
    """A field that the stream's latest events lack."""

    name: str
    successor: str | None
    """A field of the same type that has appeared since, which suggests a rename."""
    count_before: int
    """How many of the sampled events had the field."""
    since_us: int
    last_row_with: dict[str, Any]
    first_row_without: dict[str, Any]


class _Presence(NamedTuple):
    """The range of sampled rows in which a field occurs, and how many rows have it."""

    start: int
    stop: int
    rows: int


async def last_event(stream: Stream) -> Table | None:
    """Return a stream's last event as a table of one row, or None if the stream is empty."""
    size = stream.head.end_offset
    last = await stream.read_all(max(size - 1, stream.head.start_offset), size)
    return last[0] if last else None


async def sample(stream: Stream) -> list[Table]:
    """Return a stream's oldest events and its newest."""
    first = stream.head.start_offset
    size = stream.head.end_offset
    newest_from = max(size - _LAST_EVENTS, first)
    oldest = await stream.read_all(first, min(first + _FIRST_EVENTS, newest_from))
    return oldest + await stream.read_all(newest_from, size)


def find_missing(parts: list[Table]) -> list[MissingField]:
    """Return the fields that have gone from a `sample`."""
    if not parts:
        return []
    rows = tables.concat_unmarked(parts)
    presences = {}
    for name in tables.visible(rows):
        indices = pc.indices_nonzero(pc.is_valid(rows[name]).combine_chunks())
        if len(indices):
            presences[name] = _Presence(indices[0].as_py(), indices[-1].as_py() + 1, len(indices))

    found = []
    for name, (start, stop, count) in presences.items():
        rows_without = len(rows) - stop
        successors = [
            other
            for other, presence in presences.items()
            if presence.start >= stop
            and presence.rows >= _ALWAYS * rows_without
            and rows[other].type == rows[name].type
        ]
        rows_needed = 1 if successors else SURE_AFTER
        # A field that a few events in the middle have had is optional, and has not gone.
        was_usual = count >= _ALWAYS * (stop - start) and (start == 0 or count >= SURE_AFTER)
        if was_usual and rows_without >= rows_needed:
            before, after = map(_without_nulls, jsonrows.padded_records(rows.slice(stop - 1, 2)))
            successor = successors[0] if successors else None
            since_us = rows[ARRIVED][stop].as_py()
            found.append(MissingField(name, successor, count, since_us, before, after))
    return found


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value is not None}


def names_in(element: Element) -> set[str]:
    """Return, in lower case, every word in an element's attributes that might name a column."""
    names: set[str] = set()
    for part in element.walk():
        for field in part.__struct_fields__:
            if field == "id":
                continue
            value = getattr(part, field)
            items = value if isinstance(value, tuple) else (value,)
            for item in items:
                if isinstance(item, Expression):
                    names.update(item.named("name"))
                elif isinstance(item, str):
                    names.add(item)
    return {name.lower() for name in names}
