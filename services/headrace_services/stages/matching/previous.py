"""The step of a `<previous>`. Rows that may be revised are kept, as a revision also changes the row after."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import column
from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.keys import inputs_of
from headrace_services.stages.matching.elements import Previous


class Lagging(Machine):
    def __init__(self, stage: Previous, state: State) -> None:
        self.inputs = inputs_of(stage.by, v=Expression(stage.of, column(stage.of)))
        self._name, self._revisions = stage.name, Revisions(state)
        self._last, self._history = (
            StateTable(state, StateTableName.PREVIOUS_LAST),
            StateTable(state, StateTableName.PREVIOUS_HISTORY),
        )
        self._state, self._is_by_arrival = state, bool(state.get([StateKey.BY_ARRIVAL]))

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        rows, notes, changed = batch.rows, {}, []
        if rows.num_rows:
            keys = notes["key"] = keys_of(batch.inputs)
            new = pa.table({NAME: keys, AT: columns.hashes(keys), "v": batch.inputs["v"]})
            known = self._last.find(new[AT])
            both = tables.concat([known, new]) if known else new
            before = both["v"].take(
                columns.earlier(both[NAME], both["v"])[both.num_rows - new.num_rows :]
            )
            rows = tables.with_column(rows, self._name, before)
            self._note_last(new)
            if not self._is_by_arrival and (
                IDENTITY not in rows.column_names or rows[IDENTITY].null_count
            ):
                self._is_by_arrival = True
                self._state.put(StateKey.BY_ARRIVAL, b"")
        if self._is_by_arrival:
            return Outcome(rows, are_same=True)
        if old := self._revisions.swap(rows, notes, batch.gone, moment):
            self._history.delete(_addressed(old, old["key"], {}, moment))
            changed.append(old["key"])
        if rows.num_rows and IDENTITY in rows.column_names:
            if not moment.is_last:  # Another row's revision may change any of them.
                flags = (
                    rows[REVISED]
                    if REVISED in rows.column_names
                    else pa.nulls(rows.num_rows, pa.bool_())
                )
                flags = pc.if_else(pc.is_valid(rows[IDENTITY]), pc.fill_null(flags, False), None)
                rows = tables.with_column(rows, REVISED, flags)
            kept = columns.wrap(batch.rows) | {"v": new["v"], "before": before}
            self._history.expire(moment.now_us)
            self._history.add(
                _addressed(rows, keys, kept, moment).filter(pc.is_valid(rows[IDENTITY]))
            )
            if (revised := tables.flag(rows, REVISED)) is not None:
                changed.append(keys.filter(columns.whole(revised)))
        if changed:
            rows = self._retold(
                rows, pc.unique(pa.concat_arrays([columns.whole(k) for k in changed])), moment
            )
        return Outcome(rows, are_same=True)

    def _note_last(self, rows: Table) -> None:
        rows = rows.filter(pc.is_valid(rows["v"]))
        self._last.put(rows.filter(columns.is_last(rows[NAME])))

    def _retold(self, rows: Table, keys: Column, moment: Moment) -> Table:
        """Go through those keys' rows again in order of time: mend the batch's, and add those that change."""
        self._last.delete(pa.table({NAME: keys, AT: (addresses := columns.hashes(keys))}))
        if not (past := self._history.find(addresses)):
            return rows
        past = past.sort_by(AS_OF)
        self._note_last(pa.table({NAME: past["key"], AT: past[AT], "v": past["v"]}))
        earlier = columns.earlier(past["key"], past["v"])
        # What came before a row this old may have expired, so finding nothing says nothing.
        unsure = pc.and_(
            pc.is_null(earlier), pc.less(past[UNTIL], moment.now_us + moment.revisable_us // 2)
        )
        before = past["v"].take(earlier)
        texts = (columns.key_text([values], past.num_rows) for values in (before, past["before"]))
        past = tables.with_column(past, "before", before).filter(
            pc.and_not(pc.not_equal(*texts), unsure)
        )
        if not past:
            return rows
        self._history.put(past)
        if IDENTITY in rows.column_names and rows.num_rows:
            places = pc.index_in(rows[IDENTITY], columns.whole(past[IDENTITY]), skip_nulls=True)
            values = tables.concat(
                [pa.table({"v": past["before"]}), pa.table({"v": rows[self._name]})]
            )["v"]
            own = pa.arange(past.num_rows, past.num_rows + rows.num_rows)
            rows = tables.with_column(
                rows, self._name, values.take(pc.coalesce(places.cast(pa.int64()), own))
            )
            past = past.filter(pc.invert(columns.among(past[IDENTITY], rows[IDENTITY])))
        again = tables.columns_of(columns.unwrap(past)) | {self._name: past["before"]}
        again |= {name: past[name] for name in (IDENTITY, AS_OF)}
        again |= {
            REVISED: tables.repeat(True, past.num_rows),
            ARRIVED: tables.repeat(moment.now_us, past.num_rows),
        }
        return tables.concat([rows, pa.table(again)]).sort_by(AS_OF) if past else rows


def _addressed(rows: Table, keys: Column, more: dict[str, Column], moment: Moment) -> Table:
    own = {IDENTITY: rows[IDENTITY], AS_OF: rows[AS_OF], "key": keys, AT: columns.hashes(keys)}
    until = tables.repeat(moment.now_us + moment.revisable_us, rows.num_rows)
    return pa.table(more | own | {NAME: columns.joined(keys, rows[IDENTITY]), UNTIL: until})
