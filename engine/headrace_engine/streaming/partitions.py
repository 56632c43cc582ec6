"""A stateful stage whose keys are spread over partitions, as after Flink's `keyBy`.

Each batch is split by the stage's own key. Every partition has its own machine and its own keyed
state, and takes its step on a worker thread. Their rows are then put back in the order that a
single machine would have given, and the state of all partitions commits with the batch.
"""

import asyncio
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.engine import Engine
from headrace_engine.rows import columns, null_padding, tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, INPUT_ORDER, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State, StatefulStage
from headrace_engine.storage.keys import StateKey
from headrace_engine.streaming.keyed_state import KeyedState
from headrace_engine.streaming.transaction import BatchTransaction

_HELD_BYTES_MAX = 32 * 2**20
"""Rows are held back to keep them in order, but no more than this."""


class _Part(NamedTuple):
    """One partition's share of a batch."""

    batch: Batch
    indices: Column
    """The index that each of its rows has in the whole batch."""


def partition_count(state: State, declared: int) -> int:
    """Return how many partitions a stage has. It keeps the count that its state began with."""
    if stored := state.get([StateKey.PARTITION_COUNT]):
        return int(stored[StateKey.PARTITION_COUNT])
    if declared == 1 or state.scan("", "\U0010ffff", 1):
        return 1
    state.put(StateKey.PARTITION_COUNT, b"%d" % declared)
    return declared


class Partitions:
    """Takes the step of a partitioned stage: splits the batch, steps each part, and merges."""

    def __init__(
        self,
        engine: Engine,
        stage: StatefulStage,
        coordinator: Machine,
        state: KeyedState,
        count: int,
    ) -> None:
        """`coordinator` takes no step. It only says how to split and merge. `state` is its state."""
        self.count = count
        self._engine = engine
        self._stage = stage
        self._coordinator = coordinator
        self._state = state
        self.states = [KeyedState(engine, f"{state.owner}\n{n}") for n in range(count)]
        self._machines: list[Machine | None] = [None] * count
        self._may_hold_rows = True

    async def step(self, batch: Batch, moment: Moment, transaction: BatchTransaction) -> Outcome:
        parts, side_parts = await self._engine.work(self._split, batch, moment)

        def step_partition(number: int) -> Outcome:
            machine = self._machines[number] or self._stage.machine(self.states[number])
            self._machines[number] = machine
            side_batch = side_parts[number].batch if side_parts else None
            return machine.step(
                replace(parts[number].batch, other=side_batch),
                replace(moment, partition=number, partitions=self.count),
            )

        steps = [
            transaction.run_with_state(state, step_partition, number)
            for number, state in enumerate(self.states)
        ]
        outcomes = await asyncio.gather(*steps)
        return await transaction.run_with_state(
            self._state, self._merge, outcomes, parts, side_parts
        )

    def _split(self, batch: Batch, moment: Moment) -> tuple[list[_Part], list[_Part]]:
        """Return the parts of a batch, and those of its side input if it has one."""
        input_order = pc.add(tables.indices(batch.rows.num_rows), moment.number << 32)
        numbered = replace(
            batch, rows=batch.rows.append_column(INPUT_ORDER, input_order), other=None
        )
        side_parts = []
        if batch.other:
            side_parts = _split_by_key(self._coordinator.survey(batch.other), self.count)
        return _split_by_key(self._coordinator.survey(numbered), self.count), side_parts

    def _merge(
        self, outcomes: list[Outcome], parts: list[_Part], side_parts: list[_Part]
    ) -> Outcome:
        merged = Outcome(
            are_same=all(each.are_same or each.rows is None for each in outcomes),
            wake_us=min(
                (each.wake_us for each in outcomes if each.wake_us is not None), default=None
            ),
            more=any(each.more for each in outcomes),
        )
        outputs = []
        for number, (outcome, part) in enumerate(zip(outcomes, parts, strict=True)):
            for index, reason in outcome.refused.items():
                merged.refused[part.indices[index].as_py()] = reason
            for index, reason in outcome.refused_other.items():
                merged.refused_other[side_parts[number].indices[index].as_py()] = reason
            if outcome.rows is None:
                outputs.append(tables.without(part.batch.rows, outcome.refused))
            else:
                outputs.append(outcome.rows)

        rows = null_padding.concat_events(outputs)
        merged.gone = _merge_retractions(outcomes, rows)
        if held := self._take_held_rows():
            rows = null_padding.concat_events([_not_superseded(held, rows, merged.gone), rows])
        if rows.num_rows:
            sort_columns = self._sort_columns(rows)
            rows = rows.sort_by([(name, "ascending") for name in sort_columns])
            if merged.more:
                pairs = zip(outputs, outcomes, strict=True)
                unfinished = [output for output, outcome in pairs if outcome.more]
                rows = self._hold_back(rows, sort_columns[0], unfinished)
        if INPUT_ORDER in rows.column_names:
            rows = rows.drop_columns(INPUT_ORDER)
        merged.rows = rows
        return merged

    def _sort_columns(self, rows: Table) -> list[str]:
        if names := self._coordinator.order(rows):
            return names
        if rows[
            INPUT_ORDER
        ].null_count:  # Some rows come from the stage's state, and not from the batch.
            return [AS_OF, INPUT_ORDER]
        return [INPUT_ORDER]

    def _hold_back(self, rows: Table, sort_column: str, unfinished: list[Table]) -> Table:
        """Return the sorted rows that no partition can still give an earlier row than.

        The others are stored for the next step. `unfinished` has the output of each partition that
        has more to give.
        """
        reached = None
        if all(output.num_rows for output in unfinished):
            reached = pa.scalar(min(pc.max(output[sort_column]).as_py() for output in unfinished))
        # Failing that, let the rows go that are level with the slowest partition, and then all.
        for side in "left", "right":
            ready = 0
            if reached is not None:
                ready = pc.search_sorted(rows[sort_column], reached, side=side).as_py()
            held = rows.slice(ready)
            if held.nbytes <= _HELD_BYTES_MAX:
                self._state.put(StateKey.HELD_ROWS, tables.pack(held))
                self._may_hold_rows = True
                return rows.slice(0, ready)
        return rows

    def _take_held_rows(self) -> Table | None:
        """Remove and return what `_hold_back` has stored."""
        held = self._state.get([StateKey.HELD_ROWS]) if self._may_hold_rows else {}
        self._may_hold_rows = False
        if not held:
            return None
        self._state.delete(StateKey.HELD_ROWS)
        return tables.unpack(held[StateKey.HELD_ROWS])


def _not_superseded(held: Table, rows: Table, retractions: Table | None) -> Table:
    """Drop the held rows that have been revised or retracted meanwhile."""
    for later in rows, retractions:
        if later and IDENTITY in later.column_names and IDENTITY in held.column_names:
            is_superseded = columns.among(held[IDENTITY], later[IDENTITY].drop_null())
            held = held.filter(pc.invert(is_superseded))
    return held


def _merge_retractions(outcomes: list[Outcome], rows: Table) -> Table | None:
    parts = [outcome.gone for outcome in outcomes if outcome.gone]
    if not parts:
        return None
    retractions = tables.concat_unmarked(parts)
    if IDENTITY in rows.column_names:
        # A row may only have moved to another partition.
        has_moved = columns.among(retractions[IDENTITY], rows[IDENTITY])
        retractions = retractions.filter(pc.invert(has_moved))
    return retractions or None


def partitions_of(keys: Column, count: int) -> Column:
    """Return the number of each key's partition."""
    # The low bits of the hash, as a state table's addresses are made of the high ones.
    low_bits = pc.bit_wise_and(columns.hashes(keys), 2**24 - 1)
    return pc.shift_right(pc.multiply(low_bits, count), 24)


def _split_by_key(batch: Batch, count: int) -> list[_Part]:
    rows = batch.rows
    if not rows.num_rows:
        return [_Part(batch, tables.indices(0))] * count
    partition_of_row = partitions_of(columns.keys_of(batch.inputs), count)
    order = pc.sort_indices(partition_of_row).cast(pa.int64())
    bounds = pc.search_sorted(partition_of_row.take(order), pa.arange(0, count + 1)).to_pylist()
    is_revised = tables.flag(rows, REVISED)
    parts = []
    for number in range(count):
        indices = order[bounds[number] : bounds[number + 1]]
        retractions = batch.gone
        if is_revised is not None:
            # A revision may have another key than the row that it replaces, so every other
            # partition gets a retraction for it.
            is_elsewhere = pc.and_(is_revised, pc.not_equal(partition_of_row, number))
            moved = rows.select([IDENTITY, AS_OF]).filter(is_elsewhere)
            given = [] if retractions is None else [retractions.select([IDENTITY, AS_OF])]
            retractions = tables.concat_unmarked([*given, moved])
        share = replace(
            batch,
            rows=rows.take(indices),
            inputs=batch.inputs.take(indices),
            gone=retractions or None,
        )
        parts.append(_Part(share, indices))
    return parts
