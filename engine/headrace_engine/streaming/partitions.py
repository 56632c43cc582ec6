"""A stateful stage whose keys are spread over partitions.

Each batch is split by the stage's own key. Every partition has its own machine and its own keyed
state, and takes its step on a worker thread. Their rows are then put back in the order that a
single machine would have given, and the state of all partitions commits with the batch.
"""

import asyncio

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.engine import Engine
from headrace_engine.rows import tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, PLACE, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State, StatefulStage
from headrace_engine.storage.keys import StateKey
from headrace_engine.streaming.keyed_state import StageState
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.transaction import BatchTransaction

_Part = tuple[Batch, Column]
"""With the places that its rows had in the whole."""


def count_for(state: State, declared: int) -> int:
    """A stage keeps the count that its state began with."""
    if kept := state.get([StateKey.PARTITION_COUNT]):
        return int(kept[StateKey.PARTITION_COUNT])
    if declared == 1 or state.scan("", "\U0010ffff", 1):
        return 1
    state.put(StateKey.PARTITION_COUNT, b"%d" % declared)
    return declared


class Partitions:
    def __init__(
        self, engine: Engine, stage: StatefulStage, whole: Machine, state: StageState, count: int
    ) -> None:
        """`whole` takes no step. It only says how to split and merge."""
        self._engine, self._stage, self._whole, self._state = engine, stage, whole, state
        self._states = [StageState(engine, f"{state.owner}\n{part}") for part in range(count)]
        self._machines: list[Machine | None] = [None] * count
        self.homes: list[str | None] = [""] * count
        """The node of each partition, as the API reports it. The empty text is the leader itself."""

    async def step(self, batch: Batch, moment: Moment, work: BatchTransaction) -> Outcome:
        parts, others = await self._engine.work(self._split, batch, moment)

        def step_partition(number: int) -> Outcome:
            machine = self._machines[number] or self._stage.machine(self._states[number])
            self._machines[number] = machine
            own = replace(parts[number][0], other=others[number][0] if others else None)
            return machine.step(own, replace(moment, partition=number, partitions=len(parts)))

        outcomes = await asyncio.gather(
            *(state.work(work, step_partition, number) for number, state in enumerate(self._states))
        )
        return await self._state.work(work, self._merge, outcomes, parts, others, moment)

    def _split(self, batch: Batch, moment: Moment) -> tuple[list[_Part], list[_Part]]:
        count, whole = len(self._states), self._whole
        places = pc.add(tables.places(batch.rows.num_rows), moment.number << 32)
        placed = replace(batch, rows=batch.rows.append_column(PLACE, places), other=None)
        others = _parts(whole.survey(batch.other), count) if batch.other else []
        return _parts(whole.survey(placed), count), others

    def _merge(
        self, outcomes: list[Outcome], parts: list[_Part], others: list[_Part], moment: Moment
    ) -> Outcome:
        merged = Outcome(are_same=all(o.are_same or o.rows is None for o in outcomes))
        made = []
        for part, (outcome, (batch, places)) in enumerate(zip(outcomes, parts, strict=True)):
            merged.refused |= {places[at].as_py(): why for at, why in outcome.refused.items()}
            for at, why in outcome.refused_other.items():
                merged.refused_other[others[part][1][at].as_py()] = why
            is_passing = outcome.rows is None
            made.append(tables.without(batch.rows, outcome.refused) if is_passing else outcome.rows)
        merged.wake_us = min((o.wake_us for o in outcomes if o.wake_us is not None), default=None)
        merged.more = any(outcome.more for outcome in outcomes)
        held = self._state.get([StateKey.HELD_ROWS]) if moment.final else {}
        if held:
            self._state.delete(StateKey.HELD_ROWS)
        rows = tables.concat([*map(tables.unpack, held.values()), *made])
        if lost := [outcome.gone for outcome in outcomes if outcome.gone]:
            gone = tables.concat(lost)
            if IDENTITY in rows.column_names:  # A row may only have moved to another partition.
                gone = gone.filter(pc.invert(columns.among(gone[IDENTITY], rows[IDENTITY])))
            merged.gone = gone or None
        if rows.num_rows:
            order = self._whole.order(rows) or [AS_OF] * bool(rows[PLACE].null_count) + [PLACE]
            rows = rows.sort_by([(name, "ascending") for name in order])
            if merged.more:
                unfinished = [some for some, o in zip(made, outcomes, strict=True) if o.more]
                rows = self._hold_back(rows, order[0], unfinished)
        merged.rows = rows.drop_columns([PLACE] * (PLACE in rows.column_names))
        return merged

    def _hold_back(self, rows: Table, by: str, unfinished: list[Table]) -> Table:
        """Keep for a later step the rows that some partition may yet give earlier ones than."""
        count = 0
        if all(unfinished):
            reached = min(pc.max(some[by]).as_py() for some in unfinished)
            count = pc.search_sorted(rows[by], pa.scalar(reached)).as_py()
        self._state.put(StateKey.HELD_ROWS, tables.pack(rows.slice(count)))
        return rows.slice(0, count)


def _parts(batch: Batch, count: int) -> list[_Part]:
    rows, inputs, places = batch.rows, batch.inputs, tables.places(batch.rows.num_rows)
    if not rows.num_rows:
        return [(batch, places)] * count
    # The low bits, as a ledger's addresses are made of the high ones.
    low = pc.bit_wise_and(columns.hashes(columns.keys_of(inputs)), 2**24 - 1)
    homes = pc.shift_right(pc.multiply(low, count), 24)
    order = pc.sort_indices(homes).cast(pa.int64())
    cuts = pc.search_sorted(homes.take(order), pa.arange(0, count + 1)).to_pylist()
    revised, found = tables.flag(rows, REVISED), []
    for part in range(count):
        places, gone = order[cuts[part] : cuts[part + 1]], batch.gone
        if revised is not None:
            # A revision may have another key than the row that it replaces.
            left = rows.select([IDENTITY, AS_OF]).filter(
                pc.and_(revised, pc.not_equal(homes, part))
            )
            gone = tables.concat([left] if gone is None else [gone.select([IDENTITY, AS_OF]), left])
        own = replace(batch, rows=rows.take(places), inputs=inputs.take(places), gone=gone or None)
        found.append((own, places))
    return found
