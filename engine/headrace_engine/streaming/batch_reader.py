"""Reads the events of a pipeline's batch, with the columns that `column_use.py` says it is to get."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import pyarrow.compute as pc
from msgspec import Struct

from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.shapes import Shape
from headrace_engine.log import streams
from headrace_engine.log.batches import Wanted
from headrace_engine.log.streams import Stream
from headrace_engine.rows import null_padding, tables
from headrace_engine.rows.sharing import shared
from headrace_engine.rows.tables import IDENTITY, SHARED_FIELDS, Table
from headrace_engine.storage import SegmentStoreError
from headrace_engine.storage.keys import PipelineKey
from headrace_engine.streaming.column_use import (
    SOURCE_ROW,
    ColumnUse,
    padded,
    with_all_fields,
)
from headrace_engine.workflow.context import Context

_DISK_POLL_S = 1.0
_FULL = 0.75
"""A batch takes no further read once it has this share of the last one that would fit."""
_READS_MAX = 256
"""Events of different schemas come in separate reads. A batch may join so many."""
_UNKNOWN_ROW_BYTES = 1024


class ColumnChanges(Struct, frozen=True, omit_defaults=True):
    """How a batch's columns differ from its events'. That depends on earlier batches, so it is stored."""

    padding: dict[str, Shape] = {}
    """The columns that earlier batches had and this one lacks."""
    withheld: tuple[str, ...] = ()
    """The columns that it is read without, as they have a twin and have had no value yet."""


class OwnRows(NamedTuple):
    """A batch's rows of the pipeline's own stream."""

    rows: Table
    stop: int
    """The offset after them."""
    columns: ColumnChanges


def _joined(parts: list[Table], wanted: Wanted) -> Table:
    """Make one table of some reads, which may have been parsed for different fields."""
    if not parts:
        return tables.table_of([], 0)
    if wanted is not None and not _are_alike(parts):
        parts = [tables.with_only(part, wanted) for part in parts]
    return tables.concat_unmarked(parts) if _are_alike(parts) else _united(*parts)


def _are_alike(parts: list[Table]) -> bool:
    return all(part.schema == parts[0].schema for part in parts[1:])


@shared
def _united(*parts: Table) -> Table:
    return null_padding.concat_events(parts)


class BatchReader:
    """Reads ranges of offsets for one pipeline, and remembers the columns that it has seen."""

    def __init__(self, pipeline: Pipeline, context: Context, *, can_cut: bool) -> None:
        """`can_cut` is false if all the events must be in one batch."""
        self._pipeline_id = pipeline.id
        self._context = context
        self._can_cut = can_cut
        self._stream = context.run.engine.log[pipeline.source]
        self._use = ColumnUse(pipeline)
        self.wanted = self._use.wanted
        self._seen = context.tree.get(PipelineKey.COLUMNS, dict[str, Shape]) or {}
        self.row_bytes = _UNKNOWN_ROW_BYTES
        """The mean size of the events that were read last."""

    async def read_own(
        self, start: int, stop: int, stored: ColumnChanges | None, *, exactly: bool
    ) -> OwnRows:
        """Read the pipeline's own stream, as `read` does. A batch that is read again has `stored`."""
        use = self._use
        known = stored.padding if stored else self._seen
        rows, stop = await self.read(self._stream, start, stop, use.wanted, exactly=exactly)
        if not rows.num_rows:
            return OwnRows(rows, stop, ColumnChanges())
        if use.wanted is not None and not use.can_project(rows, known):
            rows, stop = await self.read(self._stream, start, stop, None, exactly=exactly)

        withheld = stored.withheld if stored else ()
        if self._can_cut and not stored:
            count, withheld = use.before_first_values(rows, self._seen)
            if count < rows.num_rows:
                stop = self._stream.offset_after(start, count)
                rows, stop = await self.read(self._stream, start, stop, None, exactly=True)
        rows = rows.drop_columns([name for name in withheld if name in rows.column_names])

        if use.can_project(rows, known):
            rows = use.projected(rows)
        present = set(rows.column_names)
        padding = {name: shape for name, shape in known.items() if name not in present}
        if new := use.newly_seen(rows, self._seen):
            self._seen = self._seen | new
            self._context.tree.set(PipelineKey.COLUMNS, self._seen)
        return OwnRows(padded(rows, padding), stop, ColumnChanges(padding, withheld))

    async def with_all_fields(self, rows: Table, stage: str, start: int) -> Table:
        """Give the rows that have failed at a stage any fields that their batch was read without.

        `start` is the batch's first offset.
        """
        if stage not in self._use.projected_stages or SOURCE_ROW not in rows.column_names:
            return rows
        indices = pc.unique(rows[SOURCE_ROW].drop_null()).sort()
        offsets = [self._stream.offset_after(start, index) for index in indices.to_pylist()]
        if not offsets:
            return rows  # They are all replayed dead letters.
        events = await self._when_readable(partial(self._stream.pick, offsets))
        return with_all_fields(rows, null_padding.concat_events(events), indices)

    async def read(
        self, stream: Stream, start: int, stop: int, wanted: Wanted, *, exactly: bool
    ) -> tuple[Table, int]:
        """Return the events from `start` to `stop`, and the offset after them.

        Unless `exactly` is set, return only as many of them as make a good batch.
        """
        parts: list[Table] = []
        names: set[str] = set()
        size_bytes = 0
        row_count = 0
        bytes_max = streams.BATCH_BYTES_MAX * (stream.shared_scan.scale_at(start) - 1 + _FULL)
        while True:
            start = min(stream.skip_lost(start), stop)
            is_enough = len(parts) >= _READS_MAX or size_bytes >= bytes_max
            if start == stop or (is_enough and not exactly):
                break
            part = await self._when_readable(partial(stream.read, start, stop - start, wanted))
            names.update(part.column_names)
            if parts and not exactly and (len(names) > SHARED_FIELDS or IDENTITY in names):
                break  # The batch would be mostly NULL, or might have an identity twice.
            parts.append(part)
            start += part.num_rows
            size_bytes += part.nbytes
            row_count += part.num_rows
            self.row_bytes = size_bytes // row_count
        return _joined(parts, wanted), start

    async def _when_readable[T](self, read: Callable[[], Awaitable[T]]) -> T:
        """Read stored events. On a live stream, wait for as long as that fails."""
        while True:
            try:
                return await read()
            except SegmentStoreError as error:
                if not self._context.run.engine.inputs.is_live:
                    raise
                await self.wait_for_disk(str(error))

    async def wait_for_disk(self, reason: str) -> None:
        """Pause for a moment, and meanwhile show the pipeline as waiting for this reason."""
        with self._context.waiting("disk", self._pipeline_id, reason):
            await self._context.scope.sleep(_DISK_POLL_S)
