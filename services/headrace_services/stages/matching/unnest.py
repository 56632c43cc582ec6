"""The step of an unnest. Its only state is how many elements each row that may be revised has had."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import column
from headrace_dscl.values import show
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, Column
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.revisions import Revisions
from headrace_services.stages.keys import inputs_of
from headrace_services.stages.matching.elements import Unnest


class Unnesting(Machine):
    def __init__(self, stage: Unnest, state: State) -> None:
        self.inputs = inputs_of((), v=Expression(stage.column, column(stage.column)))
        self._stage, self._revisions = stage, Revisions(state)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        rows, outcome, notes = batch.rows, Outcome(batch.rows), {}
        if rows.num_rows:
            sizes, elements = self._elements(columns.whole(batch.inputs["v"]), outcome)
            places, numbers = columns.spread(tables.repeat(0, len(sizes)), sizes)
            own = [name for name in rows.column_names if name.lower() == self._stage.column.lower()]
            name = self._stage.name or (
                self._stage.column if self._stage.column in own or not own else own[0]
            )
            # The list is left behind first, or it would be copied once for each of its elements.
            made = (
                rows if name not in own else tables.with_column(rows, name, pa.nulls(len(sizes)))
            ).take(places)
            made = tables.with_column(made, name, elements)
            if IDENTITY in made.column_names:
                made = tables.with_column(made, IDENTITY, columns.joined(made[IDENTITY], numbers))
            outcome.rows, notes = made, {"size": sizes}
        if old := self._revisions.swap(rows, notes, batch.gone, moment):
            places, numbers = columns.spread(tables.repeat(0, old.num_rows), old["size"])
            names = columns.joined(old[IDENTITY].take(places), numbers)
            lost = pa.table({IDENTITY: names, AS_OF: old[AS_OF].take(places)})
            if IDENTITY in outcome.rows.column_names:
                lost = lost.filter(pc.invert(columns.among(names, outcome.rows[IDENTITY])))
            outcome.gone = lost or None
        return outcome

    def _elements(self, lists: Column, outcome: Outcome) -> tuple[Column, Column]:
        """How many each row has, and all of them."""
        if pa.types.is_list(lists.type):
            return pc.fill_null(pc.list_value_length(lists), 0).cast(pa.int64()), lists.flatten()
        texts = jsonrows.json_column(lists).cast(pa.string()).to_pylist()
        sizes, elements = [], []
        for place, value in enumerate(text and msgspec.json.decode(text) for text in texts):
            if value is not None and not isinstance(value, list):
                outcome.refused[place] = (
                    f"rejected: {self._stage.column} is {show(value)}, not a list"
                )
            elements += value if isinstance(value, list) else []
            sizes.append(len(value) if isinstance(value, list) else 0)
        return pa.array(sizes, pa.int64()), tables.column_of(elements)
