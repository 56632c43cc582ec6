"""Unites the rows that format 1 has stored for one key of a join or a dedupe under several spellings."""

from collections.abc import Sequence

import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.columns import EARLIEST_US, Slots
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import State
from headrace_engine.storage.keys import StateKey
from headrace_engine.storage.keys import StateTableName as Name
from headrace_engine.streaming.state_backend.key_migration import FORMER_KEY, Rekey, Released
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.keys import values_at
from headrace_services.stages.matching.pairing import near
from headrace_services.stages.rekeying import take_rekeyed, with_columns
from headrace_services.stages.watermarks import load_progress, save_progress

_SIDES = Name.JOIN_LEFT, Name.JOIN_RIGHT
_PAIR_KEYS = [StateKey.UNITED_PAIRS + side for side in _SIDES]


class DedupeMigration:
    """The `KeyMigration` of `<dedupe>`. Its state has keys, but not the values that made them."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots

    def release(self, state: State, keys: Column, rekey: Rekey) -> Released:
        kept = StateTable(state, Name.DEDUPE_KEYS)
        rows = take_rekeyed(kept, keys, rekey, lambda rows: rekey.parts_of_stored(rows["key"]))
        return {Name.DEDUPE_KEYS: rows}

    def adopt(self, state: State, rows: Released) -> None:
        if kept := rows.get(Name.DEDUPE_KEYS):
            kept = with_columns(kept, {AT: _address(self._slots, kept["key"], kept["t_us"])})
            StateTable(state, Name.DEDUPE_KEYS).add(kept.drop_columns(FORMER_KEY))


class JoinMigration:
    """The `KeyMigration` of `<join>`.

    Stored rows of different spellings become partners. The next step emits those pairs.
    """

    def __init__(
        self, key_paths: Sequence[Sequence[str]], slots: Slots, within_us: int | None
    ) -> None:
        """`key_paths` has the columns of the key on each side."""
        self._key_paths = dict(zip(_SIDES, key_paths, strict=True))
        self._key_paths[Name.JOIN_WAITING] = self._key_paths[Name.JOIN_LEFT]
        self._slots = slots
        self._within_us = within_us

    def release(self, state: State, keys: Column, rekey: Rekey) -> Released:
        released = {name: self._take(state, name, keys, rekey) for name in self._key_paths}
        for side in _SIDES:
            if rows := released[side]:
                released[_revisions(side)] = self._take_revisions(state, side, rows)
        if waiting := released[Name.JOIN_WAITING]:
            is_open = pc.greater_equal(waiting[UNTIL], load_progress(state).closed)
            released[Name.JOIN_WAITING] = waiting.filter(is_open)
        return released

    def _take(self, state: State, name: str, keys: Column, rekey: Rekey) -> Table | None:
        paths = self._key_paths[name]

        def parts_of(rows: Table) -> list[Column]:
            values = values_at(columns.unwrap(rows), paths)
            return [values[path] for path in paths]

        rows = take_rekeyed(StateTable(state, name), keys, rekey, parts_of)
        if not rows:
            return None
        at = _address(self._slots, rows["key"], rows["t_us"])
        if name == Name.JOIN_WAITING:
            return with_columns(rows, {"home": at})
        if NAME in rows.column_names:
            rows = with_columns(rows, {NAME: columns.joined(rows["id"], at)})
        return with_columns(rows, {AT: at})

    def _take_revisions(self, state: State, side: str, rows: Table) -> Table | None:
        """Remove and return the remembered locations of these rows, as they are now."""
        table = StateTable(state, _revisions(side))
        found = table.extract(lambda stored: columns.among(stored["was id"], rows["id"]))
        if not found:
            return None
        rows = rows.take(pc.index_in(found["was id"], columns.contiguous(rows["id"])))
        location = {f"was {name}": rows[name] for name in ("key", AT, NAME)}
        return with_columns(found, location | {"key": rows["key"]})

    def adopt(self, state: State, rows: Released) -> None:
        for side in _SIDES:
            if own := rows.get(side):
                StateTable(state, side).add(own.drop_columns(FORMER_KEY))
            if revisions := rows.get(_revisions(side)):
                StateTable(state, _revisions(side)).add(revisions.drop_columns("key"))
        waiting = rows.get(Name.JOIN_WAITING)
        paired = self._store_pairs(state, rows.get(Name.JOIN_LEFT), rows.get(Name.JOIN_RIGHT))
        if waiting and paired:
            waiting = waiting.filter(pc.invert(columns.among(waiting["id"], paired["id"])))
        if waiting:
            progress = load_progress(state)
            deadlines_us = pc.max_element_wise(waiting[UNTIL], progress.closed)
            progress.newest = max(progress.newest, pc.max(deadlines_us).as_py() + 1)
            save_progress(state, progress)
            waiting = with_columns(waiting, {AT: pc.subtract(deadlines_us, EARLIEST_US)})
            StateTable(state, Name.JOIN_WAITING).put(waiting.drop_columns(FORMER_KEY))

    def _store_pairs(self, state: State, left: Table | None, right: Table | None) -> Table | None:
        """Store the pairs that format 1 has kept apart, and return their left rows."""
        if not (left and right):
            return None
        has_expired = pc.less_equal(left[UNTIL], load_progress(state).expired)
        left = left.filter(pc.invert(pc.fill_null(has_expired, False)))
        found = near(StateTable(state, Name.JOIN_RIGHT), self._slots, left, self._within_us)
        if not found:
            return None
        left = left.take(found.indices)
        right = right.take(pc.index_in(found.stored["id"], columns.contiguous(right["id"])))
        is_new = pc.not_equal(left[FORMER_KEY], right[FORMER_KEY])
        for key, side in zip(_PAIR_KEYS, (left, right), strict=True):
            state.put(key, tables.pack(side.filter(is_new).drop_columns(FORMER_KEY)))
        return left.filter(is_new)


class UnitedPairs:
    """The pairs that `JoinMigration` has found, until a step emits them."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._stored = state.get(_PAIR_KEYS)

    def after(
        self, pairs: Sequence[Table] | None, withdrawn: Sequence[Table | None]
    ) -> Sequence[Table] | None:
        """Return a step's new pairs, and those stored that have no withdrawn row. Each is by side."""
        if not self._stored:
            return pairs
        sides = [tables.unpack(self._stored.pop(key)) for key in _PAIR_KEYS]
        is_kept = tables.repeat(True, sides[0].num_rows)
        for key, rows, gone in zip(_PAIR_KEYS, sides, withdrawn, strict=True):
            self._state.delete(key)
            if gone:
                is_kept = pc.and_not(is_kept, columns.among(rows["id"], gone["id"]))
        sides = [rows.filter(is_kept) for rows in sides]
        if not sides[0]:
            return pairs
        return (
            [tables.concat_unmarked(both) for both in zip(pairs, sides, strict=True)]
            if pairs
            else sides
        )


def _revisions(side: str) -> str:
    return f"{side} {Name.REVISIONS}"


def _address(slots: Slots, keys: Column, times_us: Column) -> Column:
    return slots.address(slots.of(times_us), columns.hashes(keys))
