"""What all kinds of window share: which rows come in, and the form of those that go out."""

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.rows import tables
from headrace_engine.rows.tables import ARRIVED, AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import key_names
from headrace_engine.streaming.state_backend.revisions import Revisions, revisable
from headrace_engine.streaming.state_backend.state_table import AT
from headrace_services.stages.keys import times_us
from headrace_services.stages.watermarks import WatermarkTracker, with_clock
from headrace_services.stages.windows.element import BOUNDS, Window
from headrace_services.stages.windows.folding import Folding, is_sortable

FLUSH_BYTES = 16 * 2**20
"""About how much state one of the final steps turns into rows."""


class Windows(Machine):
    def __init__(self, window: Window, state: State) -> None:
        self.window, self.folding, self.clock = (
            window,
            Folding(window),
            WatermarkTracker(state, window),
        )
        self.inputs, self.outputs = self.folding.inputs, self.folding.outputs
        self._revisions = Revisions(state)

    def survey(self, batch: Batch) -> Batch:
        needed = [name for name in tables.TRAVELLING if name in batch.rows.column_names]
        return with_clock(replace(batch, rows=batch.rows.select(needed)))

    def order(self, rows: Table) -> list[str]:
        by = self.window.by
        return [AS_OF, *(by if is_sortable(rows, by) else [IDENTITY])]

    def admit(
        self, batch: Batch, first_us: int, outcome: Outcome, moment: Moment
    ) -> tuple[Table | None, Table | None]:
        """The earlier rows to take back, and the inputs of the new ones that have a window to go to.

        Each has its time in `t_us`. One that may be revised has its `identity`, and is `alive` or not.
        """
        inputs, marks, notes = batch.inputs, self.clock.marks, {}
        if count := inputs.num_rows:
            notes = {name: inputs[name] for name in key_names(inputs)} | {"t_us": times_us(inputs)}
        withdrawn = self._revisions.swap(inputs, notes, batch.gone, moment)
        if withdrawn:
            kept = {name: withdrawn[name] for name in (*key_names(withdrawn), "t_us")}
            kept |= {
                "identity": withdrawn[IDENTITY],
                "alive": tables.repeat(False, withdrawn.num_rows),
            }
            withdrawn = tables.without(pa.table(kept), self.clock.refusals(kept["t_us"], first_us))
        if not count:
            return withdrawn, None
        outcome.refused = self.clock.refusals(notes["t_us"], first_us)
        rows = {name: inputs[name] for name in (*tables.visible(inputs), ARRIVED) if name != "t"}
        rows["t_us"] = notes["t_us"]
        if (identities := revisable(inputs)) is not None:
            rows |= {"identity": identities, "alive": tables.repeat(True, count)}
        if not self.folding.mergeable:
            rows["seq"] = pa.arange(marks.rows, marks.rows + count)
        marks.rows += count
        return withdrawn, tables.without(pa.table(rows), outcome.refused)

    def rows(
        self, found: Table, starts_us: Column, ends_us: Column, revised: Column, moment: Moment
    ) -> tuple[Table, Table]:
        """From what `Folding.finish` gives: the windows' rows, and those that have ceased to exist."""
        made = {name: found[f"k{place}"] for place, name in enumerate(self.window.by)}
        made |= {
            name: us.cast(tables.TIME)
            for name, us in zip(BOUNDS, (starts_us, ends_us), strict=True)
        }
        made |= {name: found[f"v{place}"] for place, name in enumerate(self.folding.calls.values())}
        made |= {"revision": found["revision"], AS_OF: starts_us, REVISED: revised}
        made[IDENTITY] = identities(found["key"], starts_us, moment)
        table = pa.table(made | {ARRIVED: tables.repeat(moment.now_us, found.num_rows)})
        lost = table.select([IDENTITY, AS_OF]).filter(pc.and_not(revised, found["alive"]))
        return table.filter(found["alive"]), lost

    @staticmethod
    def gather(made: list[tuple[Table, Table]], outcome: Outcome) -> Outcome:
        outcome.rows = tables.concat([rows for rows, _ in made] or [tables.table_of([], 0)])
        if lost := [gone for _, gone in made if gone]:
            outcome.gone = tables.concat(lost)
        return outcome


def identities(keys: Column, starts_us: Column, moment: Moment) -> Column:
    return columns.joined(moment.name[:8], starts_us, keys)


def living(state: Table) -> Table:
    """State in which a row that has since been taken back is no longer `alive`."""
    if "alive" not in state.column_names:
        return state
    alive = pc.fill_null(state["alive"].cast(pa.bool_()), True)
    if not pc.all(alive).as_py():
        alive = pc.and_(alive, columns.is_last(columns.joined(state["identity"], state[AT])))
    return tables.with_column(state, "alive", alive)
