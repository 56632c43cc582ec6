"""What a row was before it was revised or retracted, for those who must take that back."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Moment, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable

_SLOTS = columns.Slots(1_000_000)


def revisable(rows: Table) -> Column | None:
    """The identity of each row that may be revised, and NULL for the others. None if none may."""
    if REVISED not in rows.column_names or rows[REVISED].null_count == rows.num_rows:
        return None
    return pc.if_else(pc.is_valid(rows[REVISED]), rows[IDENTITY], None)


def _addressed(rows: Table, more: Mapping[str, Column]) -> Table:
    at = _SLOTS.address(_SLOTS.of(rows[AS_OF]), columns.hashes(rows[IDENTITY]))
    return pa.table(
        {**more, AT: at, NAME: rows[IDENTITY], IDENTITY: rows[IDENTITY], AS_OF: rows[AS_OF]}
    )


class Revisions:
    def __init__(self, state: State, name: str = StateTableName.REVISIONS) -> None:
        self._state, self._name = state, name
        self._state_table: StateTable | None = None

    def swap(
        self, rows: Table, notes: Mapping[str, Column], gone: Table | None, moment: Moment
    ) -> Table | None:
        """Keep some columns for each row that may be revised. Gives those that were kept, with the
        identity, for the rows that these replace or that are gone."""
        if gone is None and revisable(rows) is None:
            return None
        self._state_table = state_table = self._state_table or StateTable(self._state, self._name)
        state_table.expire(moment.now_us)
        until = moment.now_us + moment.revisable_us
        stale = [] if gone is None else [gone.select([IDENTITY, AS_OF])]
        if (revised := tables.flag(rows, REVISED)) is not None:
            stale.append(rows.select([IDENTITY, AS_OF]).filter(revised))
        old = None
        if stale and (
            found := state_table.find((wanted := _addressed(tables.concat(stale), {}))[AT])
        ):
            old = found.filter(columns.among(found[NAME], wanted[NAME]))
        if moment.is_last:
            return old or None
        if old:
            state_table.delete(old)
        if revisable(rows) is not None:
            may = pc.is_valid(rows[REVISED])
            kept = pa.table({**notes, UNTIL: tables.repeat(until, rows.num_rows)}).filter(may)
            state_table.add(
                _addressed(rows.select([IDENTITY, AS_OF]).filter(may), tables.columns_of(kept))
            )
        return old or None
