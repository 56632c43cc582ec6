"""The declarations of `<alert>` and `<start>`."""

import graphlib
from collections.abc import Iterator
from typing import Annotated

from msgspec import Struct

from headrace_dscl.declare import NAME, NAMES, ROW, SPAN, STRING, WORKFLOW, Attribute, Form, within
from headrace_dscl.elements.handlers import Channels
from headrace_dscl.elements.parameters import Parameters
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import column
from headrace_dscl.messages import names_in
from headrace_dscl.network import Network
from headrace_engine.stages import ALERTS, Machine, State, StatefulStage


class Source(Struct, frozen=True, omit_defaults=True):
    """What the desk needs to know of an alert's rule. It travels with each event, unseen."""

    document: str = ""
    activity: str = ""
    to: tuple[str, ...] = ()
    inhibits: tuple[str, ...] = ()
    heritable: bool = False


class Alert(StatefulStage, kw_only=True, tag="alert"):
    """For each key, fires when a condition holds or the key falls silent, and resolves when that
    ends. Both are events of the stream `alerts`. Rows pass on unchanged."""

    raises_alerts = only_watches = True
    one_of = ("when", "absent")
    name: Annotated[str, Attribute(NAME, "The alert's name.")]
    when: Annotated[
        Expression | None, Attribute(ROW, "The condition. NULL neither fires nor resolves.")
    ] = None
    clear: Annotated[
        Expression | None, Attribute(ROW, "It resolves only at a row where this holds.")
    ] = None
    held: Annotated[
        float | None,
        Attribute(SPAN, "It fires only at a row by which the condition has held this long.", "for"),
    ] = None
    absent: Annotated[
        float | None, Attribute(SPAN, "It fires for a key that has had no row for longer.")
    ] = None
    by: Annotated[tuple[str, ...], Attribute(NAMES, "The columns of the key.")] = ()
    time: Annotated[
        str, Attribute(NAME, "The column that gives the time. The row's arrival, if left out.")
    ] = ""
    severity: Annotated[str, Attribute(NAME, "Any word.")] = "warning"
    message: Annotated[
        str,
        Attribute(
            STRING,
            "`{column}` and `{column.field}` stand for the row's values. The name and the condition, if left out.",
        ),
    ] = ""
    to: Channels = ()
    inhibits: Annotated[
        tuple[str, ...],
        Attribute(
            NAMES, "While it fires, these alerts are not sent where they agree with its key."
        ),
    ] = ()
    source: Source = Source()
    remembered: frozenset[str] = frozenset()
    """The columns, in lower case, that an event needs when there is no row to go with it."""

    def problems(self) -> Iterator[InvalidError]:
        if self.absent and (self.clear or self.held):
            yield InvalidError("clear and for go with when", "remove them, or use when")

    def link(self, network: Network) -> Iterator[InvalidError]:
        alerts = list(within(network.document, Alert))
        self.source = Source(network.family, self.id, network.destinations(self.to), self.inhibits)
        keys = (name for a in alerts if a is self or self.name in a.inhibits for name in a.by)
        self.remembered = frozenset({*map(str.lower, keys), *names_in(self.message)})
        graph = (
            {a.name: [n for b in alerts if b.name == a.name for n in b.inhibits] for a in alerts}
            if self.inhibits
            else {}
        )
        for name in {*self.inhibits} - graph.keys():
            hint = suggest(name, graph, "it can inhibit only those of its own document")
            yield InvalidError(f"no alert is named {name!r}", hint)
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            if error.args[1][0] == self.name:
                message = f"these would inhibit each other: {' → '.join(error.args[1])}"
                yield InvalidError(message, "remove one from an inhibits")

    def label(self) -> str:
        return f"alert-{self.name}"

    def state_layout(self) -> object:
        return self.by, self.absent and bool(self.time)

    def streams_written(self) -> tuple[str, ...]:
        return (ALERTS,)

    def machine(self, state: State) -> Machine:
        from headrace_services.alerting import absence, condition

        return (absence.Absence if self.absent else condition.Condition)(self, state)


def _key(text: str) -> tuple[Expression, ...]:
    try:
        return (Expression(text),)
    except InvalidError:
        return tuple(Expression(name, column(name)) for name in NAMES.parse(text))


class Start(StatefulStage, kw_only=True, tag="start"):
    """Starts a run of a workflow for each new key, and does not wait for it. Rows pass on unchanged."""

    workflow: Annotated[str, Attribute(WORKFLOW, "A workflow of this document.")]
    key: Annotated[
        tuple[Expression, ...],
        Attribute(
            Form("names", _key, ()), "Columns, or one expression. Each row is new, if left out."
        ),
    ] = ()
    parameters: Parameters = ()
    types: dict[str, str] = {}
    """Of the workflow's variables."""

    @property
    def passes_rows(self) -> bool:
        return True

    def link(self, network: Network) -> Iterator[InvalidError]:
        if flow := network.workflows.get(self.workflow):
            self.types = {name: value.type for name, value in flow.declared.items()}
            for name in {parameter.key for parameter in self.parameters} - {"", *self.types}:
                hint = suggest(name, self.types, "declare it in that workflow")
                yield InvalidError(f"no variable of {flow.name!r} is named {name!r}", hint)

    def label(self) -> str:
        return f"start-{self.workflow}"

    def state_layout(self) -> object:
        return self.key

    def machine(self, state: State) -> Machine:
        from headrace_services.alerting.starting import Starting

        return Starting(self, state)
