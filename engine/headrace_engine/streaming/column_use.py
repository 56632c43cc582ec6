"""Which columns of its events a pipeline gets.

Two things make those differ from the columns that a batch of events has:

- **Projection pushdown.** If a pipeline ends in, or passes through, a stage that drops the columns that
  it does not read, only the columns that are read until then are parsed and carried. A dead letter
  must hold its whole row all the same, so its other fields are fetched when it is made.
- **Padding.** A batch has only the fields that its events have. If the pipeline has seen a column
  before, and names it or calls a service, a batch that lacks the column gets it as NULL. So a service's
  frame has it, and the name no longer means a *twin*: a column in another letter case.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from headrace_dscl.declare import Element, within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.paths import columns_for
from headrace_dscl.shapes import NULL, Shape
from headrace_engine.log.batches import Wanted
from headrace_engine.rows import null_padding, tables
from headrace_engine.rows.tables import HIDDEN, SHARED_FIELDS, Column, Table
from headrace_engine.stages import SqlStage, StatefulStage

SOURCE_ROW = HIDDEN + "source row"
"""In a batch that has been projected: the index of the row's event in the batch."""
_TYPED_PADDING = ("boolean", "integer", "double", "text", "time", "date")
_indices = lru_cache(maxsize=2)(tables.indices)
"""The pipelines of one stream have batches of the same size."""


class ColumnUse:
    """What a pipeline's declaration shows about the columns that it uses."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._calls_services = any(within(pipeline, InvokeStage))
        self._mentioned = {part for name in _mentions(pipeline) for part in columns_for(name)}
        self._read: set[str] = set()
        """The names, as they are written, that the projected stages read from the events."""
        self._fields: set[str] = set()
        """The fields that those names may mean."""
        self.projected_stages: set[str] = set()
        """The ids of the stages that get rows without some of their fields."""
        self.wanted: Wanted = None
        """The fields to read from the stream."""
        if self._trace(pipeline) and not self._calls_services:
            self.wanted = frozenset(self._fields)
        else:
            self.projected_stages.clear()

    def _trace(self, pipeline: Pipeline) -> bool:
        """Collect what the stages read. Return whether the other columns can reach nothing."""
        derived: set[str] = set()
        for stage in pipeline.stages:
            if stage.requirements or stage.handlers:
                return False  # A handler may pass a row on as it came.
            self.projected_stages.add(stage.id)
            if isinstance(stage, SqlStage):
                fragment = stage.fragment()
                for expression in fragment.expressions:
                    self._note_read(expression.paths, derived)
                derived |= fragment.columns.keys()
                if fragment.keep is None:
                    continue
                self._note_read(fragment.keep, derived)
                return True
            read = stage.columns_read() if isinstance(stage, StatefulStage) else None
            self._note_read(read or (), derived)
            return read is not None
        return not pipeline.to

    def _note_read(self, names: Collection[str], derived: set[str]) -> None:
        self._read |= {name for name in names if derived.isdisjoint(columns_for(name))}
        self._fields |= {part for name in names for part in columns_for(name)} - derived

    def can_project(self, rows: Table, known: Collection[str]) -> bool:
        """Return whether each name that is read is a known column, or has a value from the first row.

        If not, it may mean a twin in another letter case, or a message may suggest another column.
        """
        names = set(rows.column_names)

        def is_settled(column: str) -> bool:
            return column in known or (column in names and rows[column][0].is_valid)

        return self.wanted is not None and all(
            any(map(is_settled, columns_for(name))) for name in self._read
        )

    def before_first_values(
        self, rows: Table, seen: Collection[str]
    ) -> tuple[int, tuple[str, ...]]:
        """Return how many rows may form a batch, and the columns that they are to be without.

        A name means a twin until its own column has had a value. So a batch ends before that value.
        """
        names = tables.visible(rows)
        spellings = Counter(map(str.lower, names))
        count = rows.num_rows
        withheld = []
        for name in self._mentioned.intersection(names).difference(seen):
            if spellings[name.lower()] > 1 and not rows[name][0].is_valid:
                first = pc.index(rows[name].is_valid(), True).as_py()
                count = min(count, first) if first > 0 else count
                withheld.append(name)
        return count, tuple(sorted(withheld))

    def projected(self, rows: Table) -> Table:
        """Return the wanted and the hidden columns of a batch, and the column `SOURCE_ROW`."""
        assert self.wanted is not None
        return tables.with_only(rows, self.wanted).append_column(
            SOURCE_ROW, _indices(rows.num_rows)
        )

    def newly_seen(self, rows: Table, seen: Mapping[str, Shape]) -> dict[str, Shape]:
        """Return the columns of a batch that later batches are to be padded with, beyond `seen`."""
        names = tables.visible(rows)
        if not self._calls_services or len(seen.keys() | names) > SHARED_FIELDS:
            names = [name for name in names if name in self._mentioned]
        found = {}
        for name in names:
            if name in self._mentioned and rows[name].null_count == rows.num_rows:
                continue  # The name may still mean a twin.
            if seen.get(name, NULL) == NULL:
                shape = tables.shape_of(rows.schema.field(name).type)
                is_typed = self._calls_services and shape.kind in _TYPED_PADDING
                if is_typed or name not in seen:
                    found[name] = shape if is_typed else NULL
        return found


def padded(rows: Table, padding: Mapping[str, Shape]) -> Table:
    """Give a batch each of these columns that it lacks, as NULL."""
    if padding:
        rows = null_padding.marked(rows)
    for name, shape in padding.items():
        if name not in rows.column_names:
            rows = rows.append_column(name, pa.nulls(rows.num_rows, tables.arrow_type(shape)))
    return rows


def with_all_fields(rows: Table, events: Table, indices: Column) -> Table:
    """Give projected rows the fields that they lack, from the whole events with those indices."""
    whole = events.take(pc.index_in(rows[SOURCE_ROW], indices))
    return null_padding.completed(rows, whole)


def _mentions(value: object) -> Iterator[str]:
    """Yield all that may be the name of a column in an element, at any depth."""
    match value:
        case str():
            yield value
        case Expression():
            yield from value.paths
        case Element():
            yield from _mentions(astuple(value))
        case tuple():
            for inner in value:
                yield from _mentions(inner)
