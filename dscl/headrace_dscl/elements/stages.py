"""The stages that route rows or call services. The stages that compute come from plug-ins."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from headrace_dscl.declare import NAME, ROW, Attribute, Children, Element, choice, count
from headrace_dscl.elements.common import (
    INSTANCE_FIELDS,
    InstanceName,
    InstanceUrl,
    InstanceVariable,
    Operation,
    PortType,
    Replicas,
    Step,
    WantedLabels,
    selection_problems,
)
from headrace_dscl.elements.parameters import Parameters
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression


class Stage(Step, kw_only=True):
    """The base class of the steps of a pipeline. A stage takes rows and passes rows on."""

    holds_rows: ClassVar[bool] = False
    """Whether the stage's output for a row may come in a later batch, as a window's does."""

    @property
    def passes_rows(self) -> bool:
        """Whether a bare name in the stage's parameters is a column, and not a variable."""
        return False


Stages = Annotated[tuple[Stage, ...], Children(Stage)]


class InvokeStage(Stage, kw_only=True, tag="invoke"):
    """Sends rows to a service. A batch goes as the parameter `rows`, and the reply replaces it."""

    one_of = ("service", *INSTANCE_FIELDS)
    service: Annotated[str, Attribute(NAME, "The logical service.")] = ""
    instance_name: InstanceName = ""
    instance_gsh: InstanceUrl = ""
    instance_ref: InstanceVariable = ""
    operation: Operation
    port_type: PortType = ""
    labels: WantedLabels = ()
    replicas: Replicas = 1
    each: Annotated[
        str,
        Attribute(
            choice("batch", "row", "all"),
            "With row, columns are the parameters, and the reply's fields are merged in. With all, the one batch is the whole stream.",
        ),
    ] = "batch"
    max_rows: Annotated[
        int | None,
        Attribute(
            count(1), "The most rows in one call. 1,000 over plain HTTP, if left out.", "maxRows"
        ),
    ] = None
    concurrency: Annotated[
        int, Attribute(count(1, 10_000), "Calls at a time. Rows keep their order.")
    ] = 1
    repeatable: Annotated[
        str,
        Attribute(
            choice("false", "true"),
            "With true, applying a row twice does no harm, so rows whose outcome is unknown may be halved.",
        ),
    ] = "false"
    parameters: Parameters = ()

    @property
    def passes_rows(self) -> bool:
        return self.each == "row"

    def label(self) -> str:
        return f"{self.service or self.instance_name or 'instance'}.{self.operation}"

    def problems(self) -> Iterator[InvalidError]:
        yield from selection_problems(self.service, self.labels, self.replicas)
        if self.each != "batch" and self.max_rows:
            yield InvalidError(
                f'maxRows has no meaning with each="{self.each}"', "remove one of them"
            )
        if self.each != "row" and any(parameter.key == "rows" for parameter in self.parameters):
            yield InvalidError("the parameter 'rows' is the batch", "use another name")


class Emit(Stage, kw_only=True, tag="emit"):
    """Appends the rows to another stream, and passes them on."""

    to: Annotated[str, Attribute(NAME, "The stream.")]

    def label(self) -> str:
        return f"emit-{self.to}"

    def streams_written(self) -> tuple[str, ...]:
        return (self.to,)


class StageSequence(Stage, kw_only=True, tag="sequence"):
    """Groups stages under one handler."""

    stages: Stages = ()


class StageParallel(Stage, kw_only=True, tag="parallel"):
    """Gives each child all rows, and passes its own input on."""

    stages: Stages = ()


class RowsWhen(Element, kw_only=True, tag="when"):
    """The stages for the rows where this is the first true test."""

    test: Annotated[Expression, Attribute(ROW, "The condition.")]
    stages: Stages = ()


class RowsOtherwise(Element, kw_only=True, tag="otherwise"):
    """The stages for the rows where no test is true."""

    stages: Stages = ()


class StageCondition(Stage, kw_only=True, tag="condition"):
    """Each row takes its first true branch, or none. Rows rejoin in order."""

    branches: Annotated[tuple[RowsWhen, ...], Children(RowsWhen)]
    otherwise: Annotated[RowsOtherwise | None, Children(RowsOtherwise, one=True)] = None
