"""What activities and stages share."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from headrace_dscl.declare import (
    CONTROL,
    NAME,
    NAMES,
    READS,
    SPAN,
    STRING,
    URL,
    WRITES,
    Attribute,
    Children,
    Element,
    Form,
    count,
)
from headrace_dscl.elements.handlers import Handler
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression


class Step(Element, kw_only=True):
    """A node of the activity network."""

    keeps_state: ClassVar[bool] = False
    """Whether it has state beyond a run's position, which two of one id would mix up."""
    asks: ClassVar[bool] = False
    """Whether it queries the warehouse."""
    raises_alerts: ClassVar[bool] = False
    """If so it can be removed whatever its state, and that resolves them."""

    id: Annotated[
        str,
        Attribute(
            NAME,
            "Its state is kept under this. Derived from what the element says, if left out.",
            "activityID",
        ),
    ] = ""
    timeout: Annotated[float | None, Attribute(SPAN, "The limit for each attempt.")] = None
    after: Annotated[
        tuple[str, ...], Attribute(NAMES, "In a parallel activity: the siblings to wait for.")
    ] = ()
    handlers: Annotated[tuple[Handler, ...], Children(Handler)] = ()

    def label(self) -> str:
        """The id to use where none is given. It must not depend on the element's neighbours."""
        return self.xml_name()

    def steps(self) -> "Iterator[Step]":
        """The steps directly inside this one."""
        for part in self.parts():
            if isinstance(part, Step):
                yield part
            else:
                yield from (inner for inner in part.parts() if isinstance(inner, Step))

    def state_layout(self) -> object:
        """What its state depends on. A change to this would discard that state."""
        return None

    def cube_levels(self) -> tuple[str, tuple[str, ...]] | None:
        """The cube that it reads, and the levels that it names."""
        return None

    def streams_read(self) -> tuple[str, ...]:
        return ()

    def streams_written(self) -> tuple[str, ...]:
        return ()


class Parameter(Element, kw_only=True, tag="parameter"):
    """One input, evaluated for each attempt."""

    one_of = ("variable", "value", "expr")
    name: Annotated[str, Attribute(NAME, "The variable's, if left out.")] = ""
    variable: Annotated[str, Attribute(READS, "Pass this variable.")] = ""
    value: Annotated[str | None, Attribute(STRING, "Pass this text.")] = None
    expr: Annotated[Expression | None, Attribute(CONTROL, "Pass this expression's value.")] = None

    @property
    def key(self) -> str:
        return self.name or self.variable

    def problems(self) -> Iterator[InvalidError]:
        if not self.key and (self.expr or self.value is not None):
            yield InvalidError("<parameter> needs a name", 'add name="…"')


class Result(Element, kw_only=True, tag="result"):
    """Where the answer goes."""

    variable: Annotated[str, Attribute(WRITES, "The variable that gets it.")]
    source: Annotated[
        str,
        Attribute(NAME, "The variable of a workflow to copy. The same name, if left out.", "from"),
    ] = ""


Parameters = Annotated[tuple[Parameter, ...], Children(Parameter)]
Results = Annotated[tuple[Result, ...], Children(Result)]
Operation = Annotated[str, Attribute(NAME, "The operation to call.")]
PortType = Annotated[str, Attribute(NAME, "For a SOAP service: the port type to use.", "portType")]
Labels = tuple[tuple[str, str], ...]


def _labels(text: str) -> Labels:
    pairs = [word.partition("=") for word in NAMES.parse(text)]
    if not all(name and value for name, _, value in pairs):
        raise InvalidError(f"{text!r} is not a list of labels", 'write it like "version=7 zone=a"')
    return tuple(sorted((name, value) for name, _, value in pairs))


WantedLabels = Annotated[
    Labels,
    Attribute(Form("labels", _labels, ()), "Only endpoints with all these, as in version=7."),
]
Replicas = Annotated[
    int, Attribute(count(1, 100), "Call this many endpoints at once, and take the first success.")
]


def choosing_problems(service: str, labels: Labels, replicas: int = 1) -> Iterator[InvalidError]:
    if not service and (labels or replicas > 1):
        yield InvalidError(
            "labels and replicas choose among a service's endpoints", 'use service="…"'
        )


INSTANCE_FIELDS = ("instance_name", "instance_gsh", "instance_ref")
InstanceName = Annotated[str, Attribute(NAME, "An instance made by createService.")]
InstanceUrl = Annotated[str, Attribute(URL, "An instance's URL.")]
InstanceVariable = Annotated[str, Attribute(READS, "A variable that holds an instance's handle.")]
