"""Fields that a stream's events used to have."""

from typing import Any, NamedTuple

import pyarrow.compute as pc

from headrace_dscl.declare import Element
from headrace_dscl.expressions import Expression
from headrace_engine.log.streams import Stream
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import ARRIVED, Table

_LAST, _FIRST = 5000, 200
_ALWAYS, SURE_AFTER = 0.95, 10
"""A field that this share of events had has gone once that many lack it, or at once if another has come."""


class Gone(NamedTuple):
    field: str
    successor: str | None
    had: int
    """How many of the events looked at had it."""
    since_us: int
    before: dict[str, Any]
    after: dict[str, Any]


async def last_event(stream: Stream) -> Table | None:
    size = stream.head.size
    last = await stream.parts(max(size - 1, stream.head.first), size)
    return last[0] if last else None


async def sample(stream: Stream) -> list[Table]:
    first, size = stream.head.first, stream.head.size
    late = max(size - _LAST, first)
    return await stream.parts(first, min(first + _FIRST, late)) + await stream.parts(late, size)


def gone(parts: list[Table]) -> list[Gone]:
    if not parts:
        return []
    rows, spans = tables.concat(parts), {}
    for name in tables.visible(rows):
        if len(places := pc.indices_nonzero(pc.is_valid(rows[name]).combine_chunks())):
            spans[name] = places[0].as_py(), places[-1].as_py() + 1, len(places)
    found = []
    for name, (start, stop, count) in spans.items():
        new = [
            n
            for n, (first, _, had) in spans.items()
            if first >= stop
            and had >= _ALWAYS * (len(rows) - stop)
            and rows[n].type == rows[name].type
        ]
        if count >= _ALWAYS * (stop - start) and len(rows) - stop >= (1 if new else SURE_AFTER):
            before, after = (
                {key: value for key, value in row.items() if value is not None}
                for row in jsonrows.records(rows.slice(stop - 1, 2))
            )
            found.append(
                Gone(name, next(iter(new), None), count, rows[ARRIVED][stop].as_py(), before, after)
            )
    return found


def names_in(element: Element) -> set[str]:
    """In lower case, all that might be columns."""
    names = set[str]()
    for part in element.walk():
        for value in (getattr(part, field) for field in part.__struct_fields__ if field != "id"):
            for each in value if isinstance(value, tuple) else [value]:
                names.update(
                    each.named("name")
                    if isinstance(each, Expression)
                    else [each] * isinstance(each, str)
                )
    return {name.lower() for name in names}
