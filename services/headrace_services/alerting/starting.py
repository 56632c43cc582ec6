"""The step of `<start>`."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, literal
from headrace_dscl.values import conform
from headrace_engine.rows import jsonrows, tables
from headrace_engine.stages import Batch, Child, Fragment, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateTableName
from headrace_engine.streaming.state_backend import columns
from headrace_engine.streaming.state_backend.columns import keys_of
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable
from headrace_services.alerting.element import Start


class Starting(Machine):
    def __init__(self, stage: Start, state: State) -> None:
        keys = {f"k{place}": part for place, part in enumerate(stage.key)}
        values = {
            f"p{place}": p.expr
            or Expression(
                p.key, Node("variable", (), p.variable) if p.variable else literal(p.value)
            )
            for place, p in enumerate(stage.parameters)
        }
        self.inputs = Fragment(columns=keys | values, keep=(*keys, *values), required=tuple(keys))
        self._stage, self._started = stage, StateTable(state, StateTableName.STARTED_KEYS)

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        stage, outcome = self._stage, Outcome()
        if not batch.inputs.num_rows:
            return outcome
        new = pa.table({"place": tables.places(batch.inputs.num_rows)})
        if stage.key:
            keys = keys_of(batch.inputs)
            new = new.append_column(NAME, keys).append_column(AT, columns.hashes(keys))
            if known := self._started.find(new[AT]):
                new = new.filter(pc.invert(columns.among(keys, known[NAME])))
        places, taken = new["place"].to_pylist(), dict[object, int]()
        names = new[NAME].to_pylist() if stage.key else places
        inputs, rows = (jsonrows.records(t.take(new["place"])) for t in (batch.inputs, batch.rows))
        for number, (name, given, row) in enumerate(zip(names, inputs, rows, strict=True)):
            if name in taken:
                continue
            try:
                values = {
                    p.key: conform(given[f"p{place}"], stage.types[p.key])
                    for place, p in enumerate(stage.parameters)
                }
            except InvalidError as error:
                outcome.refused[places[number]] = f"rejected: {error.message}"
                continue
            taken[name] = number
            outcome.children.append(Child(stage.workflow, values, row))
        if stage.key and taken:
            self._started.add(new.select([AT, NAME]).take(list(taken.values())))
        return outcome
