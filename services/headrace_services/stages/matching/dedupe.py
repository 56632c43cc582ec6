"""The step of a dedupe. Rows are judged in their order, so the result does not depend on batches."""

from bisect import bisect_left
from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.revisions import revisable
from headrace_engine.streaming.state_backend.state_table import AT, UNTIL, StateTable
from headrace_services.stages.keys import inputs_of, times_us
from headrace_services.stages.matching.elements import Dedupe
from headrace_services.stages.matching.pairing import near
from headrace_services.stages.watermarks import unusable


class Deduplicating(Machine):
    def __init__(self, stage: Dedupe, state: State) -> None:
        self.inputs, self._stage = inputs_of(stage.by, stage.time), stage
        self._within_us = round(stage.within * 1e6) if stage.within else None
        self._slots, self._kept = (
            columns.Slots(self._within_us),
            StateTable(state, StateTableName.DEDUPE_KEYS),
        )

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        inputs, within_us = batch.inputs, self._within_us
        if not inputs.num_rows:
            return Outcome()
        keys, times = keys_of(inputs), times_us(inputs)
        refused = unusable(times, self._stage.time)
        rows = {"key": keys, "t_us": times, "place": tables.places(len(keys))}
        rows[AT] = self._slots.address(self._slots.of(times), columns.hashes(keys))
        if within_us:
            extra_us = round(self._stage.retain * 1e6) if self._stage.time else 0
            rows[UNTIL] = pc.add(inputs[ARRIVED], within_us + extra_us)
            self._kept.expire(pc.min(inputs[ARRIVED]).as_py())
        if (identities := revisable(inputs)) is not None:
            rows["identity"] = identities
        new, passing = tables.without(pa.table(rows), refused), []
        if pairs := near(self._kept, self._slots, new, within_us and within_us - 1):
            places, earlier = pairs
            if identities is not None and "identity" in earlier.column_names:
                # A revision of the row that was kept is no duplicate of it.
                same = pc.equal(new["identity"].take(places), earlier["identity"])
                passing.append(pc.unique(new["place"].take(places).filter(same)))
            new = new.filter(pc.invert(columns.among(tables.places(new.num_rows), places)))
        new = new.take(self._firsts(new))
        self._kept.add(new.drop_columns("place"))
        kept = pa.concat_arrays([*passing, columns.whole(new["place"])]).sort()
        result = batch.rows if len(kept) == len(keys) else batch.rows.take(kept)
        return Outcome(result, are_same=True, refused=refused)

    def _firsts(self, rows: Table) -> Column:
        """The places of the rows that no kept row among them comes before."""
        groups, times = columns.codes(rows["key"]), columns.whole(rows["t_us"])
        places = tables.places(rows.num_rows)
        first = pc.index_in(groups, groups).cast(pa.int64())
        firsts = places.filter(pc.equal(places, first))
        if not (within_us := self._within_us):
            return firsts
        # What a key's first row does not cover is rare, and each such row depends on those before it.
        far = places.filter(
            pc.greater_equal(pc.abs(pc.subtract(times, times.take(first))), within_us)
        )
        kept: dict[int, list[int]] = defaultdict(list)
        more = []
        for place, group, time in zip(
            *(a.to_pylist() for a in (far, groups.take(far), times.take(far))), strict=True
        ):
            at = bisect_left(others := kept[group], time)
            if all(abs(other - time) >= within_us for other in others[max(at - 1, 0) : at + 1]):
                others.insert(at, time)
                more.append(place)
        return pa.concat_arrays([firsts, pa.array(more, pa.int64())])
