"""The declaration of `<alert>`."""

from typing import Annotated

from headrace_dscl.declare import NAME, NAMES, ROW, STRING, Attribute
from headrace_dscl.expressions import Expression
from headrace_engine.stages import ALERTS, Machine, State, StatefulStage


class Alert(StatefulStage, kw_only=True, tag="alert"):
    """For each key, fires at the first row where a condition is true, and resolves at the next where
    it is false. Both are events of the stream `alerts`. Rows pass on unchanged."""

    name: Annotated[str, Attribute(NAME, "The alert's name.")]
    when: Annotated[Expression, Attribute(ROW, "The condition. NULL neither fires nor resolves.")]
    by: Annotated[tuple[str, ...], Attribute(NAMES, "The columns of the key.")] = ()
    time: Annotated[
        str,
        Attribute(
            NAME, "The column that gives the alert its time. The row's arrival, if left out."
        ),
    ] = ""
    severity: Annotated[str, Attribute(NAME, "Any word.")] = "warning"
    message: Annotated[
        str,
        Attribute(
            STRING,
            "`{column}` and `{column.field}` stand for the row's values. The name and the condition, if left out.",
        ),
    ] = ""

    def label(self) -> str:
        return f"alert-{self.name}"

    def state_layout(self) -> object:
        return self.by

    def streams_written(self) -> tuple[str, ...]:
        return (ALERTS,)

    def machine(self, state: State) -> Machine:
        from headrace_services.alerts.machine import Alerts

        return Alerts(self, state)
