"""The machine of `<previous>`, which is SQL's `lag(… IGNORE NULLS)` for each key.

One state table holds each key's last value. That is all it takes for plain events, whose order is
their order of arrival.

Rows with an identity, such as those of a window, are ordered by their time instead, and may be
revised. Revising or retracting one also changes the row after it. So a second table keeps the
history of such rows, from which the rows that change are emitted again. Once a row without an
identity has come, the stage goes by arrival for good, and keeps no history.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import column
from headrace_engine.rows import columns, null_padding, object_tags, tables
from headrace_engine.rows.columns import keys_of
from headrace_engine.rows.tables import ARRIVED, AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_engine.streaming.state_backend.state_table import AT, NAME, UNTIL, StateTable
from headrace_services.stages.keys import inputs_of


class PreviousMachine(Machine):
    """Adds to each row, as the column `name`, its key's last earlier value of the column `of`."""

    tagged_inputs = ("v",)

    def __init__(self, state: State, *, of: str, by: Sequence[str], name: str) -> None:
        self.inputs = inputs_of(by, v=Expression(of, column(of)))
        self._name = name
        self._state = state
        self._revisions = Revisions(state)
        self._last = StateTable(state, StateTableName.PREVIOUS_LAST)
        self._history = StateTable(state, StateTableName.PREVIOUS_HISTORY)
        """Each row with its own value `v`, and the previous value `before` that it was given."""
        self._is_by_arrival = bool(state.get([StateKey.BY_ARRIVAL]))

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        rows = batch.rows
        notes = {}
        if rows.num_rows:
            keys = keys_of(batch.inputs)
            notes["key"] = keys
            before = self._previous_by_arrival(keys, batch.inputs["v"])
            rows = tables.with_column(rows, self._name, before)
            lacks_identity = IDENTITY not in rows.column_names or rows[IDENTITY].null_count
            if lacks_identity and not self._is_by_arrival:
                self._is_by_arrival = True
                self._state.put(StateKey.BY_ARRIVAL, b"")
        if self._is_by_arrival:
            return self._outcome(rows)

        changed_keys = []
        withdrawn = self._revisions.swap(rows, notes, batch.gone, moment)
        if withdrawn:
            self._history.delete(_as_history(withdrawn, withdrawn["key"], {}, moment))
            changed_keys.append(columns.contiguous(withdrawn["key"]))
        if rows.num_rows:
            if not moment.is_last:  # Another row's revision may change any of these rows.
                rows = _marked_revisable(rows)
            kept = columns.wrap(null_padding.marked(batch.rows), [null_padding.MARK]) | {
                "v": batch.inputs["v"],
                "before": before,
            }
            self._history.expire(moment.now_us)
            self._history.add(_as_history(rows, keys, kept, moment))
            revised = tables.flag(rows, REVISED)
            if revised is not None:
                changed_keys.append(keys.filter(columns.contiguous(revised)))
        if changed_keys:
            corrected = self._recompute(pc.unique(pa.concat_arrays(changed_keys)), moment)
            if corrected:
                rows = self._with_corrections(rows, corrected, moment)
        return self._outcome(rows)

    def _outcome(self, rows: Table) -> Outcome:
        return Outcome(object_tags.without_tags(rows, [self._name]), are_same=True)

    def _previous_by_arrival(self, keys: Column, values: Column) -> Column:
        """Return each new row's previous value in order of arrival, and store the last values."""
        new = pa.table({NAME: keys, AT: columns.hashes(keys), "v": values})
        known = self._last.find(new[AT])
        both = tables.concat_unmarked([known, new]) if known else new
        earlier = columns.earlier(both[NAME], both["v"])
        self._store_last(new)
        return both["v"].take(earlier[both.num_rows - new.num_rows :])

    def _store_last(self, rows: Table) -> None:
        rows = rows.filter(pc.is_valid(rows["v"]))
        self._last.put(rows.filter(columns.is_last(rows[NAME])))

    def _recompute(self, keys: Column, moment: Moment) -> Table | None:
        """Go through the history of some keys in order of time, and correct their state.

        Return the rows of the history whose previous value has changed.
        """
        addresses = columns.hashes(keys)
        self._last.delete(pa.table({NAME: keys, AT: addresses}))
        history = self._history.find(addresses)
        if not history:
            return None
        history = history.sort_by(AS_OF)
        self._store_last(pa.table({NAME: history["key"], AT: history[AT], "v": history["v"]}))
        earlier = columns.earlier(history["key"], history["v"])
        # What came before a row this old may have expired, so finding nothing says nothing.
        is_old = pc.less(history[UNTIL], moment.now_us + moment.revisable_us // 2)
        is_unknown = pc.and_(pc.is_null(earlier), is_old)
        before = history["v"].take(earlier)
        differs = pc.not_equal(
            columns.key_spelling([before], history.num_rows),
            columns.key_spelling([history["before"]], history.num_rows),
        )
        history = tables.with_column(history, "before", before)
        corrected = history.filter(pc.and_not(differs, is_unknown))
        if corrected:
            self._history.put(corrected)
        return corrected

    def _with_corrections(self, rows: Table, corrected: Table, moment: Moment) -> Table:
        """Apply corrections to the batch's own rows, and add the other corrected rows as revisions."""
        if IDENTITY in rows.column_names and rows.num_rows:
            # Concatenating tables finds a type that suits both the corrected and the present values.
            values = tables.concat_unmarked(
                [pa.table({"v": corrected["before"]}), pa.table({"v": rows[self._name]})]
            )["v"]
            of_corrected = pc.index_in(
                rows[IDENTITY], columns.contiguous(corrected[IDENTITY]), skip_nulls=True
            )
            of_present = pa.arange(corrected.num_rows, corrected.num_rows + rows.num_rows)
            indices = pc.coalesce(of_corrected.cast(pa.int64()), of_present)
            rows = tables.with_column(rows, self._name, values.take(indices))
            is_in_batch = columns.among(corrected[IDENTITY], rows[IDENTITY])
            corrected = corrected.filter(pc.invert(is_in_batch))
        if not corrected:
            return rows
        revisions = tables.columns_of(columns.unwrap(corrected)) | {
            self._name: corrected["before"],
            IDENTITY: corrected[IDENTITY],
            AS_OF: corrected[AS_OF],
            REVISED: tables.repeat(True, corrected.num_rows),
            ARRIVED: tables.repeat(moment.now_us, corrected.num_rows),
        }
        return null_padding.concat_events([rows, pa.table(revisions)]).sort_by(AS_OF)


def _marked_revisable(rows: Table) -> Table:
    """Tell later stages that each of these rows, which all have an identity, may be revised."""
    if REVISED in rows.column_names:
        return tables.with_column(rows, REVISED, pc.fill_null(rows[REVISED], False))
    return tables.with_column(rows, REVISED, tables.repeat(False, rows.num_rows))


def _as_history(rows: Table, keys: Column, kept: dict[str, Column], moment: Moment) -> Table:
    """Address rows for the history table, with the columns `kept`."""
    address = {
        IDENTITY: rows[IDENTITY],
        AS_OF: rows[AS_OF],
        "key": keys,
        AT: columns.hashes(keys),
        NAME: columns.joined(keys, rows[IDENTITY]),
        UNTIL: tables.repeat(moment.now_us + moment.revisable_us, rows.num_rows),
    }
    return pa.table(kept | address)
