"""The stored states of the keys for which a condition alert is pending or firing.

Nearly always there are few such keys. They are then a dictionary in memory, stored as one value, so
that a step neither reads the store nor pays for the sorted runs of a `StateTable`. When they become
many, or when one rests on a row that may be retracted, they all move to a state table. They stay
there until it is empty again.
"""

from collections.abc import Collection, Mapping

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.tables import IDENTITY, Column, Table
from headrace_engine.stages import State
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.alerting import format_1

FEW_KEYS = 512

type KeyState = tuple[int, str | None]
"""Since when a key has been hot, and its alert's id if it is firing. See `format_1` for several."""


class ActiveKeys:
    """The state of each active key, by the key's text."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._many = StateTable(state, StateTableName.ALERT_STATES)
        format_1.unite_conditions(state, self._many)
        stored = state.get([StateKey.ACTIVE_KEYS]).get(StateKey.ACTIVE_KEYS, b"{}")
        self._few = msgspec.json.decode(stored, type=dict[str, KeyState])

    @property
    def is_in_memory(self) -> bool:
        return self._many.is_empty

    @property
    def is_empty(self) -> bool:
        return not self._few and self._many.is_empty

    def keys(self, most: int) -> Column | None:
        """Return all active keys and perhaps some others, or None if over `most` must be read."""
        if self.is_in_memory:
            return pa.array(list(self._few), pa.string())
        return self._many.names(most)

    def find(self, keys: Collection[str]) -> dict[str, KeyState]:
        """Return the states of those of the keys that are active."""
        if self.is_in_memory:
            return {key: self._few[key] for key in keys if key in self._few}
        found = self._many.find(_addressed(keys)[AT])
        if not found:
            return {}
        states = zip(found["since"].to_pylist(), found["id"].to_pylist(), strict=True)
        return dict(zip(found[NAME].to_pylist(), states, strict=True))

    def update(
        self, states: Mapping[str, KeyState], ended: Collection[str], rows: Table | None
    ) -> None:
        """Set the states of some keys, and make the `ended` keys inactive.

        If those states rest on rows that may be retracted, `rows` has the `IDENTITY` of each, and
        whatever else `retract` is to return.
        """
        if self.is_in_memory and rows is None:
            self._few.update(states)
            for key in ended:
                del self._few[key]
            if len(self._few) > FEW_KEYS:
                self._move_to_table()
            else:
                self._save_few()
            return
        self._move_to_table()
        self._put(states, rows)
        if ended:
            self._many.delete(pa.table(_addressed(ended)))

    def shift(self, step_us: int) -> None:
        """Add to each stored time."""
        if self._few:
            self._few = {
                key: (since_us + step_us, alert_id)
                for key, (since_us, alert_id) in self._few.items()
            }
            self._save_few()
            return
        for states in self._many.by_shard():
            self._many.put(tables.with_column(states, "since", pc.add(states["since"], step_us)))

    def retract(self, identities: Column) -> Table | None:
        """End the states that rest on these rows. Return each one's `id`, and what it had of its row."""
        parts = [
            states.filter(columns.among(states[IDENTITY], identities))
            for states in self._many.by_shard()
            if IDENTITY in states.column_names
        ]
        if not parts:
            return None
        ended = tables.concat_unmarked(parts)
        self._many.delete(ended)
        return ended

    def _save_few(self) -> None:
        if self._few:
            self._state.put(StateKey.ACTIVE_KEYS, msgspec.json.encode(self._few))
        else:
            self._state.delete(StateKey.ACTIVE_KEYS)

    def _move_to_table(self) -> None:
        if self._few:
            self._put(self._few, None)
            self._few = {}
            self._save_few()

    def _put(self, states: Mapping[str, KeyState], rows: Table | None) -> None:
        if not states:
            return
        times_us, ids = zip(*states.values(), strict=True)
        stored = _addressed(states)
        if rows is not None:
            stored |= tables.columns_of(rows)
        stored |= {"since": pa.array(times_us, pa.int64()), "id": pa.array(ids, pa.string())}
        self._many.put(pa.table(stored))


def _addressed(keys: Collection[str]) -> dict[str, Column]:
    names = pa.array(list(keys), pa.string())
    return {AT: columns.hashes(names), NAME: names}
