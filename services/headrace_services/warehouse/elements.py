"""The declarations of `<query>` and `<analyse>`, the stages that query the warehouse."""

from typing import Annotated

from headrace_dscl.declare import DURATION, NAME, NAMES, ROW, SQL, Attribute, Text
from headrace_dscl.expressions import Expression
from headrace_engine.questions import Question
from headrace_engine.stages import Machine, State, StatefulStage

_Every = Annotated[
    float, Attribute(DURATION, "On a live stream: the least time from one answer to the next.")
]


class QueryStage(StatefulStage, kw_only=True, tag="query"):
    """After events have arrived, passes on the rows of a SELECT in their place."""

    takes_tags = True
    queries_warehouse = True
    every: _Every = 1.0
    sql: Annotated[str, Text(SQL, "One SELECT. `$name` is a variable.")]

    def machine(self, state: State) -> Machine:
        from headrace_services.warehouse.machine import QueryMachine

        return QueryMachine(Question(self.sql), self.every, state)


class Analyse(StatefulStage, kw_only=True, tag="analyse"):
    """After events have arrived, passes on the cells of a cube that have changed in their place."""

    takes_tags = True
    queries_warehouse = True
    cube: Annotated[str, Attribute(NAME, "A cube of this document.")]
    by: Annotated[tuple[str, ...], Attribute(NAMES, "The levels.")] = ()
    where: Annotated[Expression | None, Attribute(ROW, "Only these levels' values, or events.")] = (
        None
    )
    pivot: Annotated[str, Attribute(NAME, "A level whose values become columns.")] = ""
    every: _Every = 1.0

    def label(self) -> str:
        return "-".join(["analyse", self.cube, *self.by])

    def cube_levels(self) -> tuple[str, tuple[str, ...]] | None:
        levels = (*self.by, self.pivot) if self.pivot else self.by
        return self.cube, levels

    def machine(self, state: State) -> Machine:
        from headrace_services.warehouse.machine import QueryMachine

        where = self.where.source if self.where else ""
        question = Question(cube=self.cube, by=self.by, where=where, pivot=self.pivot)
        return QueryMachine(question, self.every, state)
