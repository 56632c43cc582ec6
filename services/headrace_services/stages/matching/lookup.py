"""The machine of `<lookup>`.

The other input is a table or a stream. A table comes whole, and is held in memory until its next
version comes. Of a stream, the latest row of each key is kept in a state table. A row gets what is
there when it passes, and is not revised when the other input changes later.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, null_padding, tables, value_sizes
from headrace_engine.rows.columns import keys_of
from headrace_engine.rows.null_marks import Entry, Kind
from headrace_engine.rows.tables import AS_OF, IDENTITY, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.stages.keys import inputs_of
from headrace_services.stages.matching.pairing import ColumnPair, as_column, has_key
from headrace_services.stages.matching.table_index import TableIndex


class LookupMachine(Machine):
    """Adds to each row, as the column `name`, the row of the other input that has its key."""

    def __init__(self, state: State, *, on: Sequence[ColumnPair], name: str) -> None:
        own_key, other_key = zip(*on, strict=True)
        self.inputs = inputs_of(own_key)
        self.other_inputs = inputs_of(other_key)
        self._other_key = other_key
        self._name = name
        self._entry = Entry(Kind.IMPLIED, (name,)).text
        self._latest = StateTable(state, StateTableName.LOOKUP_ROWS)
        self._revisions = Revisions(state)
        self._table: TableIndex | None = None
        """Set if the other input is a table that has rows."""

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        if batch.other and batch.other.is_table:
            self._table = None  # The old version can go before the new one is indexed.
            self._table = TableIndex.of(batch.other, self._other_key)
        elif batch.other:
            self._update_latest(batch.other, moment)
        if not batch.rows.num_rows:
            return Outcome()
        keys = keys_of(batch.inputs)
        found = self._find(pc.unique(columns.hashes(keys)))
        values = pa.nulls(len(keys))
        within = tables.repeat("", len(keys))
        if found:
            indices = pc.index_in(keys, columns.contiguous(found[NAME]))
            partners = null_padding.from_state(columns.unwrap(found))
            moment.quota.charge(value_sizes.taken_bytes(partners, indices))
            values = as_column(partners).take(indices)
            if null_padding.may_be_padded(partners):
                marks = null_padding.marks_within(partners, self._name, ())
                within = marks.take(indices).fill_null("")
        rows = tables.with_column(batch.rows, self._name, values)
        if null_padding.may_be_padded(rows):
            entries = pc.binary_join_element_wise(self._entry, within, "")
            rows = null_padding.with_entries(rows, {self._name: entries})
        return Outcome(rows, are_same=True)

    def _find(self, addresses: Column) -> Table | None:
        if not self._table:
            return self._latest.find(addresses)
        rows = _as_stored(self._table.find(addresses))
        return rows.filter(columns.is_last(rows[NAME])) if rows else None

    def _update_latest(self, other: Batch, moment: Moment) -> None:
        notes = {"key": keys_of(other.inputs)} if other.rows.num_rows else {}
        withdrawn = self._revisions.swap(other.rows, notes, other.gone, moment)
        if withdrawn:
            held = self._latest.find(columns.hashes(withdrawn["key"]))
            if held and IDENTITY in held.column_names:
                self._latest.delete(held.filter(columns.among(held[IDENTITY], withdrawn[IDENTITY])))
        rows = _as_stored(other)
        if not rows:
            return
        if AS_OF in rows.column_names:
            # The revision of an older window is not the latest row.
            held = self._latest.find(rows[AT])
            rows = tables.concat_unmarked([held, rows] if held else [rows]).sort_by(AS_OF)
        self._latest.put(rows.filter(columns.is_last(rows[NAME])))


def _as_stored(other: Batch) -> Table | None:
    """Address the other input's rows by key, leaving out those whose key has a NULL in it."""
    rows = other.rows
    if not rows.num_rows:
        return None
    keys = keys_of(other.inputs)
    hidden = {name: rows[name] for name in (IDENTITY, AS_OF) if name in rows.column_names}
    fields = columns.wrap(null_padding.marked(rows), [null_padding.MARK])
    stored = pa.table(fields | hidden | {NAME: keys, AT: columns.hashes(keys)})
    return stored.filter(has_key(other.inputs))
