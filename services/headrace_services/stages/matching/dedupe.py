"""The machine of `<dedupe>`.

A state table holds the key and time of each row that was kept. A row is a duplicate if a kept row
has its key and is less than `within` away in time. Rows are judged in their order of arrival, so
the result does not depend on batch boundaries.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.columns import keys_of
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend.revisions import revisable
from headrace_engine.streaming.state_backend.state_table import AT, UNTIL, StateTable
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.matching.key_migration import DedupeMigration
from headrace_services.stages.matching.pairing import near
from headrace_services.stages.watermarks import unusable


class DedupeMachine(Machine):
    """Passes on the first row of each key, and drops its duplicates."""

    def __init__(
        self, state: State, *, by: Sequence[str], time: str, within_s: float | None, retain_s: float
    ) -> None:
        self.inputs = inputs_of(by, time)
        self._time = time
        self._within_us = round(within_s * 1e6) if within_s else None
        # By arrival time no row is ever late, so a key need not be remembered beyond `within`.
        self._retain_us = round(retain_s * 1e6) if time else 0
        self._slots = columns.Slots(self._within_us)
        self._kept = StateTable(state, StateTableName.DEDUPE_KEYS)
        self.key_migration = DedupeMigration(self._slots)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        inputs = batch.inputs
        if not inputs.num_rows:
            return Outcome()
        keys = keys_of(inputs)
        times = times_us(inputs)
        refused = unusable(times, self._time)
        rows = {"key": keys, "t_us": times, "index": tables.indices(len(keys))}
        rows[AT] = self._slots.address(self._slots.of(times), columns.hashes(keys))
        if self._within_us:
            rows[UNTIL] = pc.add(inputs[ARRIVED], self._within_us + self._retain_us)
            self._kept.expire(pc.min(inputs[ARRIVED]).as_py())
        identities = revisable(inputs)
        if identities is not None:
            rows["identity"] = identities
        new = tables.without(pa.table(rows), refused)

        revisions = []
        distance_us = self._within_us and self._within_us - 1
        duplicates = near(self._kept, self._slots, new, distance_us)
        if duplicates:
            indices, earlier = duplicates
            if identities is not None and "identity" in earlier.column_names:
                # A revision of the row that was kept is no duplicate of it.
                is_same = pc.equal(new["identity"].take(indices), earlier["identity"])
                revisions.append(pc.unique(new["index"].take(indices).filter(is_same)))
            new = new.filter(pc.invert(columns.among(tables.indices(new.num_rows), indices)))
        new = new.take(self._firsts(new))
        self._kept.add(new.drop_columns("index"))

        passing = pa.concat_arrays([*revisions, columns.contiguous(new["index"])]).sort()
        output = batch.rows if len(passing) == len(keys) else batch.rows.take(passing)
        return Outcome(output, are_same=True, refused=refused)

    def _firsts(self, rows: Table) -> Column:
        """Dedupe some rows among themselves, and return the indices of those to keep."""
        groups = columns.codes(rows["key"])
        times = columns.contiguous(rows["t_us"])
        indices = tables.indices(rows.num_rows)
        first_of_key = pc.index_in(groups, groups).cast(pa.int64())
        firsts = indices.filter(pc.equal(indices, first_of_key))
        within_us = self._within_us
        if not within_us:
            return firsts

        # A row that is far from its key's first depends on which rows before it were kept. Such
        # rows are rare, so they are judged one by one.
        apart = pc.abs(pc.subtract(times, times.take(first_of_key)))
        far = indices.filter(pc.greater_equal(apart, within_us))
        kept_times: dict[int, list[int]] = defaultdict(list)
        also_kept = []
        for index, group, time in zip(
            far.to_pylist(), groups.take(far).to_pylist(), times.take(far).to_pylist(), strict=True
        ):
            others = kept_times[group]
            at = bisect_left(others, time)
            if all(abs(other - time) >= within_us for other in others[max(at - 1, 0) : at + 1]):
                others.insert(at, time)
                also_kept.append(index)
        return pa.concat_arrays([firsts, pa.array(also_kept, pa.int64())])
