"""A sink that writes numbered part files. A part is written once, and never replaced.

A part is named after the offset of its first event. A file that already has that name was left by a
crash, by the store that this store is a copy of, or by someone else. If the file begins with the
events that are due, they count as delivered. Otherwise the new part gets `_1`, `_2` and so on after
its number.

A part has the columns of the part before it, with types that are at least as wide. So a reader that
takes the newest part's schema can read them all.
"""

import asyncio
import io
import itertools
import os
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from headrace_engine.log.streams import BATCH_ROWS_MAX
from headrace_engine.rows import null_padding, tables
from headrace_engine.rows.tables import RETRACTED, SHARED_FIELDS, Table
from headrace_engine.storage.directory import sync_directory
from headrace_engine.storage.keys import SinkKey
from headrace_engine.tasks import Scope
from headrace_services.connectors.files import matching
from headrace_services.connectors.sink_context import OFFSET, SinkTaskContext
from headrace_services.formats import file_schema, writers

_PART_S = 5.0
"""How long a part gathers events, unless it is full."""


class _Match(NamedTuple):
    """How much of an existing part is the events that are due."""

    offset: int
    """The part holds the events up to this offset."""
    has_more: bool
    """Whether it holds anything else."""


_OTHER_DATA = _Match(0, has_more=True)


async def write_parts(context: SinkTaskContext, pattern: Path) -> None:
    """Write the stream's events to parts without end. The `*` in `pattern` stands for the number."""
    suffix = pattern.suffix.lower()
    while await context.stream.wait_for_event(context.delivered, Scope()):
        start = context.delivered
        if context.stream.head.end_offset - start < BATCH_ROWS_MAX:
            await context.linger(_PART_S)
        stop = min(context.stream.head.end_offset, start + BATCH_ROWS_MAX)
        batches = await _read(context, start, stop)
        await context.engine.journal.durable()
        taken, free = _paths(pattern, start)
        written_to = start
        for path in taken:
            found = await asyncio.to_thread(_match, path, batches, context.maybe_sent)
            written_to = max(written_to, found.offset)
            if found.has_more:
                context.report_repeats(f"{path} has rows that the backup does not know")
        if written_to > start:
            await asyncio.to_thread(sync_directory, pattern.parent)
            context.advance(written_to)
            continue
        context.end_restore_check()
        if suffix in writers.TABULAR and not any(map(_has_fields, batches)):
            _refuse_empty(context, batches)
        elif batches:
            context.maybe_sent = max(context.maybe_sent, stop)
            earlier = context.tree.get(SinkKey.PART_SCHEMA, bytes)
            schema = await asyncio.to_thread(_write, free, batches, earlier)
            if schema != earlier:
                context.tree.set(SinkKey.PART_SCHEMA, schema)
        context.advance(stop)


async def _read(context: SinkTaskContext, start: int, stop: int) -> list[Table]:
    batches = []
    while (start := context.stream.skip_lost(start)) < stop:
        encodable, start = await context.read(start, stop - start)
        if encodable:
            batches.append(encodable)
    return batches


def _has_fields(events: Table) -> bool:
    return bool(null_padding.with_own_fields(events).num_columns)


def _refuse_empty(context: SinkTaskContext, batches: list[Table]) -> None:
    for events in batches:
        for offset in events[OFFSET].to_pylist():
            context.refuse(
                offset, b"{}", "it has no fields, and a part without columns has no rows"
            )


def _paths(pattern: Path, offset: int) -> tuple[list[Path], Path]:
    """Return the existing parts that are named after an offset, and the next free name for it."""
    taken: list[Path] = []
    for count in itertools.count():
        number = f"{offset:012d}_{count}" if count else f"{offset:012d}"
        path = pattern.with_name(pattern.name.replace("*", number))
        if not os.path.lexists(path):
            break
        taken.append(path)
    return taken, path


def _encode(batches: list[Table], suffix: str, schema: Any) -> bytes:
    """Encode a part. Only a tabular format has use for the schema."""
    buffer = io.BytesIO()
    writer = writers.TableWriter(buffer, suffix, schema)
    for events in batches:
        writer.add(events)
    writer.close()
    return buffer.getvalue()


def _with_retracted(batches: list[Table]) -> list[Table]:
    """Give all batches the column `retracted` if any has a retraction."""
    if all(tables.flag(events, RETRACTED) is None for events in batches):
        return batches
    return [tables.with_retracted(null_padding.concat_events(batches))]


def _schema_for(batches: list[Table], earlier: bytes | None) -> Any:
    """Return a schema that holds the batches, and has the columns of the earlier part."""
    schema = tables.unpack(earlier).schema if earlier else file_schema.EMPTY
    if len(schema) > SHARED_FIELDS:  # The names of fields may be data, and have no end.
        schema = file_schema.EMPTY
    fields = [null_padding.with_own_fields(events) for events in batches]
    return reduce(file_schema.extended, [*fields, *fields], schema)


def _write(path: Path, batches: list[Table], earlier: bytes | None) -> bytes | None:
    """Write a part. Take the stored schema of the part before it, and return its own."""
    suffix = path.suffix.lower()
    batches = _with_retracted(batches)
    schema = _schema_for(batches, earlier) if suffix in writers.TABULAR else file_schema.EMPTY
    partial = path.with_name(f".partial.{path.name}")
    with partial.open("wb") as file:
        file.write(_encode(batches, suffix, schema))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    sync_directory(path.parent)
    return tables.pack(pa.Table.from_batches([], schema)) if len(schema) else None


def _match(path: Path, batches: list[Table], maybe_sent: int) -> _Match:
    """Compare an existing part with the events that are due."""
    suffix = path.suffix.lower()
    try:
        records = matching.values_in(path.read_bytes(), suffix)
    except IsADirectoryError, FileNotFoundError, ValueError:
        return _OTHER_DATA
    expected = []
    remaining = len(records)
    for events in batches:
        # An event that cannot have been sent is a new one, however like an old one it looks.
        count = min(remaining, sum(offset < maybe_sent for offset in events[OFFSET].to_pylist()))
        if count:
            expected.append(events.slice(0, count))
            remaining -= count
    if not expected:
        return _OTHER_DATA
    due = _with_retracted(expected)
    ours = _encode(due, suffix, _schema_for(due, None))
    if matching.values_in(ours, suffix) != records[: len(records) - remaining]:
        return _OTHER_DATA
    return _Match(int(expected[-1][OFFSET][-1].as_py()) + 1, has_more=remaining > 0)
