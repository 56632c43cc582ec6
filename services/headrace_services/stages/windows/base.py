"""What all kinds of window share: admitting a batch's rows, and building the output rows.

An input row may itself be revised or retracted later, as the rows of an earlier window are. Such a
row keeps its `identity` in the state. To take it back, the machine adds a tombstone: a row with the
same identity whose `alive` is false.
"""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.rows import columns, object_tags, tables
from headrace_engine.rows.columns import key_names
from headrace_engine.rows.tables import ARRIVED, AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.streaming.state_backend.revisions import Revisions, revisable
from headrace_engine.streaming.state_backend.state_table import AT
from headrace_services.stages.keys import remembered_keys, times_us
from headrace_services.stages.watermarks import WatermarkTracker, with_watermarks
from headrace_services.stages.windows.aggregator import Aggregator, is_sortable
from headrace_services.stages.windows.carrying import carried_inputs
from headrace_services.stages.windows.spec import BOUNDS, WindowSpec

FLUSH_BYTES = 16 * 2**20
"""About how much state one step turns into rows. What else is due follows in further steps."""


class Admitted(NamedTuple):
    """What a batch adds to the windows. Each row has its key's parts, and its time in `t_us`."""

    tombstones: Table | None
    """One for each earlier row that the batch revises or retracts."""
    rows: Table | None
    """The inputs of the new rows that were not refused."""


class Emitted(NamedTuple):
    """The output for some windows."""

    rows: Table
    retracted: Table
    """The identities of the windows that were emitted before and no longer exist."""


class WindowMachine(Machine):
    """The base of the machines of `<window>`. A subclass assigns rows to windows and closes them."""

    def __init__(self, spec: WindowSpec, state: State) -> None:
        self._by = spec.by
        self._revisions = Revisions(state)
        self.aggregator = Aggregator(spec)
        self.tracker = WatermarkTracker(state, spec.watermark)
        self.inputs = self.aggregator.inputs
        self.tagged_inputs = carried_inputs(self.aggregator.calls)
        self.outputs = self.aggregator.outputs

    def survey(self, batch: Batch) -> Batch:
        needed = [name for name in tables.STORED_HIDDEN if name in batch.rows.column_names]
        return with_watermarks(replace(batch, rows=batch.rows.select(needed)))

    def order(self, rows: Table) -> list[str]:
        if is_sortable(rows, self._by):
            return [AS_OF, *self._by]
        return [AS_OF, IDENTITY]

    def admit(self, batch: Batch, first_us: int, outcome: Outcome, moment: Moment) -> Admitted:
        """Return what a batch adds to the windows, and put its dead letters in `outcome`.

        A row whose time is before `first_us` is too late, because its window has expired.
        """
        inputs = batch.inputs
        count = inputs.num_rows
        location = {}
        if count:
            location = {name: inputs[name] for name in key_names(inputs)}
            location["t_us"] = times_us(inputs)
            if revisable(inputs) is not None:
                location[columns.KEY] = columns.keys_of(inputs)
        withdrawn = self._revisions.swap(inputs, location, batch.gone, moment)
        tombstones = self._tombstones(withdrawn, first_us) if withdrawn else None
        if not count:
            return Admitted(tombstones, None)

        outcome.refused = self.tracker.refusals(location["t_us"], first_us)
        rows = {name: inputs[name] for name in (*tables.visible(inputs), ARRIVED) if name != "t"}
        rows["t_us"] = location["t_us"]
        identities = revisable(inputs)
        if identities is not None:
            rows |= {"identity": identities, "alive": tables.repeat(True, count)}
        progress = self.tracker.progress
        if not self.aggregator.mergeable:
            rows["seq"] = pa.arange(progress.row_count, progress.row_count + count)
        progress.row_count += count
        return Admitted(tombstones, tables.without(pa.table(rows), outcome.refused))

    def _tombstones(self, withdrawn: Table, first_us: int) -> Table:
        tombstones = {name: withdrawn[name] for name in (*key_names(withdrawn), "t_us")}
        tombstones[columns.KEY] = remembered_keys(withdrawn)
        tombstones["identity"] = withdrawn[IDENTITY]
        tombstones["alive"] = tables.repeat(False, withdrawn.num_rows)
        too_late = self.tracker.refusals(tombstones["t_us"], first_us)
        return tables.without(pa.table(tombstones), too_late)

    def emit(
        self, results: Table, starts_us: Column, ends_us: Column, revised: Column, moment: Moment
    ) -> Emitted:
        """Turn the results of `Aggregator.finish` into output rows and retractions."""
        output = {name: results[f"k{index}"] for index, name in enumerate(self._by)}
        for name, bounds_us in zip(BOUNDS, (starts_us, ends_us), strict=True):
            output[name] = bounds_us.cast(tables.TIME)
        for index, name in enumerate(self.aggregator.calls.values()):
            output[name] = results[f"v{index}"]
        output["revision"] = results["revision"]
        output[AS_OF] = starts_us
        output[REVISED] = revised
        output[IDENTITY] = window_identities(results["key"], starts_us, moment)
        output[ARRIVED] = tables.repeat(moment.now_us, results.num_rows)
        table = pa.table(output)
        retracted = table.select([IDENTITY, AS_OF]).filter(pc.and_not(revised, results["alive"]))
        return Emitted(table.filter(results["alive"]), retracted)


def with_output(outcome: Outcome, emitted: list[Emitted]) -> Outcome:
    """Put all that a step has emitted in its outcome, and return the outcome."""
    rows = tables.concat_unmarked([part.rows for part in emitted] or [tables.table_of([], 0)])
    outcome.rows = object_tags.without_tags(rows, tables.visible(rows))
    retracted = [part.retracted for part in emitted if part.retracted]
    if retracted:
        outcome.gone = tables.concat_unmarked(retracted)
    return outcome


def window_identities(keys: Column, starts_us: Column, moment: Moment) -> Column:
    """Return the identity by which later stages know each window's row when it is revised."""
    return columns.joined(moment.name[:8], starts_us, keys)


def apply_tombstones(state: Table) -> Table:
    """Set `alive` to false in each row of state that has since been revised or retracted."""
    if "alive" not in state.column_names:
        return state
    alive = pc.fill_null(state["alive"].cast(pa.bool_()), True)
    if not pc.all(alive).as_py():
        alive = pc.and_(alive, columns.is_last(columns.joined(state["identity"], state[AT])))
    return tables.with_column(state, "alive", alive)
