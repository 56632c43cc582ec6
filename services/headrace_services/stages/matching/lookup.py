"""The step of a lookup. A table is held in memory, and a stream's latest rows in the stage's state."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.stages.keys import inputs_of
from headrace_services.stages.matching.elements import Lookup
from headrace_services.stages.matching.pairing import as_column, has_key

_ABOUT = (IDENTITY, AS_OF)


class LookingUp(Machine):
    def __init__(self, stage: Lookup, state: State) -> None:
        self.inputs, self.other_inputs = (inputs_of(side) for side in zip(*stage.on, strict=True))
        self._name, self._latest, self._revisions = (
            stage.name,
            StateTable(state, StateTableName.LOOKUP_ROWS),
            Revisions(state),
        )
        self._table: Table | None = None

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        if batch.other and batch.other.is_table:
            rows = _keyed(batch.other)
            self._table = (
                rows and rows.filter(columns.is_last(rows[NAME])).sort_by(AT).combine_chunks()
            )
        elif batch.other:
            self._take(batch.other, moment)
        if not batch.rows.num_rows:
            return Outcome()
        keys = keys_of(batch.inputs)
        wanted = pc.unique(columns.hashes(keys))
        table = self._table
        found = (
            table.take(columns.matches(columns.whole(table[AT]), wanted)[1])
            if table
            else self._latest.find(wanted)
        )
        values = (
            as_column(columns.unwrap(found)).take(pc.index_in(keys, columns.whole(found[NAME])))
            if found
            else pa.nulls(len(keys))
        )
        return Outcome(tables.with_column(batch.rows, self._name, values), are_same=True)

    def _take(self, other: Batch, moment: Moment) -> None:
        notes = {"key": keys_of(other.inputs)} if other.rows.num_rows else {}
        if old := self._revisions.swap(other.rows, notes, other.gone, moment):
            held = self._latest.find(columns.hashes(old["key"]))
            if held and IDENTITY in held.column_names:
                self._latest.delete(held.filter(columns.among(held[IDENTITY], old[IDENTITY])))
        if not (rows := _keyed(other)):
            return
        if AS_OF in rows.column_names:
            # The revision of an older window is not the latest row.
            held = self._latest.find(rows[AT])
            rows = tables.concat([held, rows] if held else [rows]).sort_by(AS_OF)
        self._latest.put(rows.filter(columns.is_last(rows[NAME])))


def _keyed(other: Batch) -> Table | None:
    if not other.rows.num_rows:
        return None
    keys, rows = keys_of(other.inputs), other.rows
    about = {name: rows[name] for name in _ABOUT if name in rows.column_names}
    keyed = pa.table(columns.wrap(rows) | about | {NAME: keys, AT: columns.hashes(keys)})
    return keyed.filter(has_key(other.inputs))
