"""Ranks the spellings of a key whose state of format 1 cannot be united: a last value, or a model.

That state does not say which spelling was written last. The stream that the stage has read does, so
it is searched from where the stage stands backwards. A spelling whose events have expired is older
than any that is found.
"""

from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_engine.log.streams import Stream
from headrace_engine.rows import columns, projection, tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment, Machine, State, StatefulStage
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.keyed_state import KeyedState
from headrace_engine.streaming.state_backend.key_aliases import Merits
from headrace_engine.streaming.state_backend.state_table import NAME, StateTable
from headrace_engine.streaming.transaction import BatchTransaction

_EVENTS_AT_ONCE = 2**16
_OFFSET = tables.HIDDEN + "offset of a spelling"
_NOT_FOUND = -1


@runtime_checkable
class _Learning(Protocol):
    """A machine that has a model for each key."""

    def points_learnt(self, keys: Collection[str]) -> dict[str, int]:
        """Return how many points the model of each of these keys has learnt."""


async def merits_of(
    rivals: Sequence[set[str]],
    stage: StatefulStage,
    machine: Machine,
    partitions: Sequence[KeyedState],
    transaction: BatchTransaction,
) -> Merits:
    """Rank by points learnt, then by the last event with the stored value, then by any last event."""
    keys = set().union(*rivals)
    learnt = dict.fromkeys(keys, 0)
    last_values: dict[str, str] = {}
    for state in partitions:
        last_values |= await transaction.run_with_state(state, _last_values, state, keys)
        if isinstance(machine, _Learning):
            own = await transaction.run_with_state(state, stage.machine, state)
            assert isinstance(own, _Learning)
            counts = await transaction.run_with_state(state, own.points_learnt, keys)
            learnt = {key: count + counts[key] for key, count in learnt.items()}
    if not (stage.looks_up or last_values or isinstance(machine, _Learning)):
        return {}

    engine = transaction.context.run.engine
    stream, stop = await _input_of(stage, partitions[0], transaction)
    inputs = machine.other_inputs if stage.looks_up else machine.inputs
    # A stage before this one may have removed a key's last event, so its value is looked for too.
    telling = {key: last_values.get(key, key) for key in keys}
    wanted = {*keys, *telling.values()}
    offsets: dict[str, int] = {}
    while rivals and stop > stream.head.start_offset:
        start = max(stop - _EVENTS_AT_ONCE, stream.head.start_offset)
        found: dict[str, int] = {}
        async for offset, events in stream.scan(start, stop):
            found |= await engine.work(_last_offsets, events, offset, inputs, wanted)
        offsets = found | offsets
        rivals = [same for same in rivals if not any(telling[key] in offsets for key in same)]
        stop = start
    return {
        key: (learnt[key], offsets.get(telling[key], _NOT_FOUND), offsets.get(key, _NOT_FOUND))
        for key in keys
    }


async def _input_of(
    stage: StatefulStage, state: KeyedState, transaction: BatchTransaction
) -> tuple[Stream, int]:
    """Return the stream whose events a stage keeps, and the offset up to which it has read them."""
    context = transaction.context
    log = context.run.engine.log
    if stage.looks_up:
        stored = await transaction.run_with_state(state, state.get, [StateKey.OTHER_OFFSET])
        return log[stage.streams_read()[0]], int(stored.get(StateKey.OTHER_OFFSET, 0))
    source = next(
        pipeline.source
        for pipeline in context.network.elements(Pipeline)
        if any(each.id == stage.id for each in within(pipeline, StatefulStage))
    )
    return log[source], transaction.plan.offset


def _last_values(state: State, keys: Collection[str]) -> dict[str, str]:
    """For `<previous>`: return by key the text of that key together with its last value."""
    hashes = columns.hashes(pa.array(keys, pa.string()))
    rows = StateTable(state, StateTableName.PREVIOUS_LAST).find(hashes)
    if not rows:
        return {}
    texts = columns.joined(rows[NAME], columns.key_spelling([rows["v"]], rows.num_rows))
    return dict(zip(rows[NAME].to_pylist(), texts.to_pylist(), strict=True))


def _last_offsets(events: Table, start: int, inputs: Fragment, wanted: set[str]) -> dict[str, int]:
    """Return the last offset of each wanted text: a key, alone or together with the input `v`."""
    numbered = events.append_column(_OFFSET, pa.arange(start, start + events.num_rows))
    rows, _ = projection.apply_where_possible(inputs, numbered, {})
    keys = columns.key_spelling([rows[name] for name in columns.key_names(rows)], rows.num_rows)
    texts = [keys]
    if "v" in rows.column_names:
        texts.append(columns.joined(keys, columns.key_spelling([rows["v"]], rows.num_rows)))
    found: dict[str, int] = {}
    for each in texts:
        is_wanted = pc.is_in(each, pa.array(wanted, pa.string()))
        offsets = rows[_OFFSET].filter(is_wanted).to_pylist()
        found |= zip(each.filter(is_wanted).to_pylist(), offsets, strict=True)
    return found
