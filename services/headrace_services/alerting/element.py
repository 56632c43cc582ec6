"""The declarations of `<alert>` and `<start>`.

`headrace check` imports this module, so the operators, which need Arrow, are imported only when a
pipeline runs. The classes' docstrings and the attributes' texts appear in the reference manual.
"""

import graphlib
from collections.abc import Iterator
from typing import Annotated

from headrace_dscl.declare import NAME, NAMES, ROW, SPAN, STRING, WORKFLOW, Attribute, Form
from headrace_dscl.elements.handlers import Channels
from headrace_dscl.elements.parameters import Parameters
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.tree import column
from headrace_dscl.messages import names_in
from headrace_dscl.network import Network
from headrace_engine.stages import ALERTS, Machine, State, StatefulStage
from headrace_services.alerting.rule import AlertRule, Source, StartRule


class Alert(StatefulStage, kw_only=True, tag="alert"):
    """For each key, fires when a condition holds or the key falls silent, and resolves when that
    ends. Both are events of the stream `alerts`. Rows pass on unchanged."""

    takes_tags = True
    raises_alerts = True
    only_watches = True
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
    """The columns, in lower case, that a key's state keeps for an event that has no row of its own.
    They are those named by the key, by the message, and by the keys of this alert's inhibitors."""

    def problems(self) -> Iterator[InvalidError]:
        if self.absent and (self.clear or self.held):
            yield InvalidError("clear and for go with when", "remove them, or use when")

    def link(self, network: Network) -> Iterator[InvalidError]:
        alerts = network.elements(Alert)
        self.source = Source(
            network.document_name, self.id, network.destinations(self.to), self.inhibits
        )
        inhibitors = [alert for alert in alerts if self.name in alert.inhibits]
        keys = {
            column
            for alert in (self, *inhibitors)
            for name in alert.by
            for column in paths.columns_for(name.lower())
        }
        self.remembered = frozenset({*keys, *names_in(self.message)})
        if self.inhibits:
            yield from self._inhibition_problems(alerts)

    def _inhibition_problems(self, alerts: list[Alert]) -> Iterator[InvalidError]:
        """Check that the inhibited alerts exist, and that no alerts inhibit each other in a cycle."""
        graph: dict[str, list[str]] = {}
        for alert in alerts:
            graph.setdefault(alert.name, []).extend(alert.inhibits)
        for name in {*self.inhibits} - graph.keys():
            hint = suggest(name, graph, "it can inhibit only those of its own document")
            yield InvalidError(f"no alert is named {name!r}", hint)
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            if cycle[0] == self.name:  # Only one member of the cycle reports it.
                message = f"these would inhibit each other: {' → '.join(cycle)}"
                yield InvalidError(message, "remove one from an inhibits")

    def label(self) -> str:
        return f"alert-{self.name}"

    def state_layout(self) -> object:
        return self.by, self.absent and bool(self.time)

    def streams_written(self) -> tuple[str, ...]:
        return (ALERTS,)

    def machine(self, state: State) -> Machine:
        from headrace_services.alerting.absence import AbsenceAlert
        from headrace_services.alerting.condition import ConditionAlert

        rule = AlertRule(
            name=self.name,
            when=self.when,
            clear=self.clear,
            held_s=self.held or 0,
            absent_s=self.absent or 0,
            by=self.by,
            time=self.time,
            severity=self.severity,
            message=self.message,
            source=self.source,
            remembered=self.remembered,
        )
        return AbsenceAlert(rule, state) if self.absent else ConditionAlert(rule, state)


def _parse_key(text: str) -> tuple[Expression, ...]:
    """Parse the `key` of a `<start>`: one expression, or else the names of several columns."""
    try:
        return (Expression(text),)
    except InvalidError:
        return tuple(Expression(name, column(name)) for name in NAMES.parse(text))


class Start(StatefulStage, kw_only=True, tag="start"):
    """Starts a run of a workflow for each new key, and does not wait for it. Rows pass on unchanged."""

    takes_tags = True

    workflow: Annotated[str, Attribute(WORKFLOW, "A workflow of this document.")]
    key: Annotated[
        tuple[Expression, ...],
        Attribute(
            Form("names", _parse_key, ()),
            "Columns, or one expression. Each row is new, if left out.",
        ),
    ] = ()
    parameters: Parameters = ()
    types: dict[str, str] = {}
    """The declared type of each of the workflow's variables."""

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
        from headrace_services.alerting.starting import ChildStarter

        rule = StartRule(
            workflow=self.workflow, key=self.key, parameters=self.parameters, types=self.types
        )
        return ChildStarter(rule, state)
