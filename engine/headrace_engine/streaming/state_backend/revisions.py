"""Tells a stage what a row was before it was revised or retracted.

A revision carries only its new values. A stage that must undo the old ones, as a sum must, looks
them up here. It is the job that Flink's changelog normalisation does for an upsert stream.
"""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Moment, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable

_SLOTS = columns.Slots(1_000_000)


def revisable(rows: Table) -> Column | None:
    """Return the identity of each row that may be revised, and NULL for the others.

    Return None if no row may be revised.
    """
    if REVISED not in rows.column_names or rows[REVISED].null_count == rows.num_rows:
        return None
    return pc.if_else(pc.is_valid(rows[REVISED]), rows[IDENTITY], None)


def _entries(rows: Table, values: Mapping[str, Column]) -> Table:
    """Return state table rows with those values, addressed by each row's time and identity."""
    identities = rows[IDENTITY]
    addresses = _SLOTS.address(_SLOTS.of(rows[AS_OF]), columns.hashes(identities))
    return pa.table(
        {**values, AT: addresses, NAME: identities, IDENTITY: identities, AS_OF: rows[AS_OF]}
    )


class Revisions:
    """Remembers some values for each row that may be revised, until it no longer can be."""

    def __init__(self, state: State, name: str = StateTableName.REVISIONS) -> None:
        self._state = state
        self._name = name
        self._table: StateTable | None = None
        """Opened on first use, as that reads the state, and most stages never see a revision."""

    def swap(
        self, rows: Table, values: Mapping[str, Column], retractions: Table | None, moment: Moment
    ) -> Table | None:
        """Remember `values`, which has an item for each of `rows`, for the rows that may be revised.

        Return, and forget, what was remembered for the rows that are now revised or retracted,
        with their `IDENTITY` and `AS_OF`. Return None if there is nothing.
        """
        has_revisable = revisable(rows) is not None
        if retractions is None and not has_revisable:
            return None
        if self._table is None:
            self._table = StateTable(self._state, self._name)
        self._table.expire(moment.now_us)
        superseded = _find_superseded(self._table, rows, retractions)
        if moment.is_last:
            return superseded
        if superseded:
            self._table.delete(superseded)
        if has_revisable:
            is_revisable = pc.is_valid(rows[REVISED])
            expiry = tables.repeat(moment.now_us + moment.revisable_us, rows.num_rows)
            kept = pa.table({**values, UNTIL: expiry}).filter(is_revisable)
            keys = rows.select([IDENTITY, AS_OF]).filter(is_revisable)
            self._table.add(_entries(keys, tables.columns_of(kept)))
        return superseded


def _find_superseded(table: StateTable, rows: Table, retractions: Table | None) -> Table | None:
    keys = []
    if retractions is not None:
        keys.append(retractions.select([IDENTITY, AS_OF]))
    is_revised = tables.flag(rows, REVISED)
    if is_revised is not None:
        keys.append(rows.select([IDENTITY, AS_OF]).filter(is_revised))
    if not keys:
        return None
    wanted = _entries(tables.concat_unmarked(keys), {})
    found = table.find(wanted[AT])
    if not found:
        return None
    # Other rows may have the same address.
    return found.filter(columns.among(found[NAME], wanted[NAME])) or None
