"""The machine of `<unnest>`.

Its only state is the length of the list in each row that may be revised. When such a row is
retracted, or revised to a shorter list, the rows of the elements that are gone are retracted.
"""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import decimals, shapes
from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.expressions.tree import column
from headrace_dscl.values import show
from headrace_engine.growth_quota import GrowthQuota
from headrace_engine.rows import columns, jsonrows, null_padding, tables, value_sizes
from headrace_engine.rows.tables import AS_OF, IDENTITY, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_services.stages.keys import inputs_of

_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class UnnestMachine(Machine):
    """Emits a copy of each row for each element of its list in the column `of`."""

    def __init__(self, state: State, *, of: str, name: str) -> None:
        self.inputs = inputs_of((), v=Expression(of, column(of)))
        self._of = of
        self._name = name
        self._revisions = Revisions(state)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        outcome = Outcome(batch.rows)
        notes = {}
        if batch.rows.num_rows:
            sizes, elements = self._flatten(columns.contiguous(batch.inputs["v"]), outcome.refused)
            outcome.rows = self._expand(batch.rows, sizes, elements, moment.quota)
            notes["size"] = sizes
        withdrawn = self._revisions.swap(batch.rows, notes, batch.gone, moment)
        if withdrawn:
            outcome.gone = _retracted(withdrawn, outcome.rows)
        return outcome

    def _flatten(self, lists: Column, refused: dict[int, str]) -> tuple[Column, Column]:
        """Return the length of each list, and all their elements. Refuse a value that is no list."""
        if pa.types.is_list(lists.type):
            return pc.fill_null(pc.list_value_length(lists), 0).cast(pa.int64()), lists.flatten()
        sizes = []
        elements = []
        texts = jsonrows.json_column(lists, tags=True).cast(pa.string())
        for index, text in enumerate(texts.to_pylist()):
            value = text and decimals.decode_tagged(text)
            if isinstance(value, list):
                elements += value
                sizes.append(len(value))
                continue
            sizes.append(0)
            if value is not None:
                refused[index] = f"rejected: {self._of} is {show(value)}, not a list"
        return pa.array(sizes, pa.int64()), tables.column_of(elements)

    def _expand(self, rows: Table, sizes: Column, elements: Column, quota: GrowthQuota) -> Table:
        # The document may spell the list's column in another letter case than the rows do.
        spellings = [name for name in rows.column_names if name.lower() == self._of.lower()]
        list_name = self._of if self._of in spellings or not spellings else spellings[0]
        name = self._name or list_name
        indices, numbers = columns.expand_ranges(tables.repeat(0, len(sizes)), sizes)
        marks = null_padding.marks_of_items(rows, self._of, name, sizes, indices)
        rows = null_padding.unmarked(rows)
        if name in spellings:
            # The list is dropped first, or it would be copied once for each of its elements.
            rows = tables.with_column(rows, name, pa.nulls(len(sizes)))
        if name == list_name:
            rows = _without_nested(rows, name)
        quota.charge(value_sizes.taken_bytes(rows, indices) - value_sizes.table_bytes(rows))
        output = tables.with_column(rows.take(indices), name, elements)
        output = output.append_column(null_padding.MARK, marks)
        if IDENTITY in output.column_names:
            output = tables.with_column(output, IDENTITY, columns.joined(output[IDENTITY], numbers))
        return output


def _without_nested(rows: Table, path: str) -> Table:
    """Set to NULL each field that a path may mean."""
    spellings = {name: name for name in rows.column_names}
    for outer, fields in paths.readings(tuple(path.split(".")))[1:]:
        if name := field_of(spellings, outer):
            cleared = _cleared(columns.contiguous(rows[name]), fields)
            rows = tables.with_column(rows, name, cleared)
    return rows


def _cleared(values: Column, fields: tuple[str, ...]) -> Column:
    """Return a column in which the field at the end of `fields` is NULL."""
    if not fields:
        return pa.nulls(len(values))
    if values.type == tables.JSON:
        decoded = (text and _decode(text) for text in values.cast(pa.string()).to_pylist())
        return tables.column_of([_cleared_value(value, fields) for value in decoded], shapes.JSON)
    if not pa.types.is_struct(values.type):
        return values
    members = dict(zip(values.type.names, values.flatten(), strict=True))
    if name := field_of({name: name for name in members}, fields[0]):
        members[name] = _cleared(members[name], fields[1:])
    return tables.struct_column(members, values.is_null())


def _cleared_value(value: Any, fields: tuple[str, ...]) -> Any:
    if not fields:
        return None
    if isinstance(value, dict) and (name := field_of({name: name for name in value}, fields[0])):
        return value | {name: _cleared_value(value[name], fields[1:])}
    return value


def _retracted(withdrawn: Table, output: Table) -> Table | None:
    """Return the identities of the withdrawn rows' elements that no row of `output` revises."""
    indices, numbers = columns.expand_ranges(
        tables.repeat(0, withdrawn.num_rows), withdrawn["size"]
    )
    identities = columns.joined(withdrawn[IDENTITY].take(indices), numbers)
    retracted = pa.table({IDENTITY: identities, AS_OF: withdrawn[AS_OF].take(indices)})
    if IDENTITY in output.column_names:
        retracted = retracted.filter(pc.invert(columns.among(identities, output[IDENTITY])))
    return retracted or None
