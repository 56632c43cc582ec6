"""The base classes and the attributes that activities and stages share."""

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
    Attribute,
    Children,
    Element,
    Form,
    count,
)
from headrace_dscl.elements.handlers import Handler, Kinds
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression


class Require(Element, kw_only=True, tag="require"):
    """Raises `constraint` if a condition is not true. On a stage it is about each row."""

    before: Annotated[
        Expression | None,
        Attribute(
            CONTROL,
            "Before each attempt. On an `<invoke service>`, `$risk` is the chance that it fails.",
        ),
    ] = None
    after: Annotated[Expression | None, Attribute(CONTROL, "Once it has done its work.")] = None
    always: Annotated[
        Expression | None, Attribute(CONTROL, "At both times, and after each activity inside it.")
    ] = None

    def problems(self) -> Iterator[InvalidError]:
        if not (self.before or self.after or self.always):
            yield InvalidError("<require> has no condition", "add before, after or always")


class Explain(Element, kw_only=True, tag="explain"):
    """The author's words for a failure here, which a diagnosis repeats."""

    on: Kinds = ()
    test: Annotated[
        Expression | None,
        Attribute(
            CONTROL,
            "A check on the run's variables and `$error`. If it is true, this is the likeliest cause.",
        ),
    ] = None
    cause: Annotated[str, Attribute(STRING, "What it is likely to mean.")] = ""
    remedy: Annotated[str, Attribute(STRING, "What to try.", "try")] = ""


class Guarded(Element, kw_only=True):
    """The base class of the elements that can hold handlers, `<require>` and `<explain>`."""

    handlers: Annotated[tuple[Handler, ...], Children(Handler)] = ()
    requirements: Annotated[tuple[Require, ...], Children(Require)] = ()
    explanations: Annotated[tuple[Explain, ...], Children(Explain)] = ()

    def conditions(self, *times: str) -> list[tuple[str, Expression]]:
        """Return each required condition with its time, for the `times` "before", "after" or
        "always".
        """
        return [
            (time, getattr(requirement, time))
            for requirement in self.requirements
            for time in times
            if getattr(requirement, time)
        ]


class Step(Guarded, kw_only=True):
    """The base class of activities and stages: an element with an id, under which its state is
    stored.
    """

    keeps_state: ClassVar[bool] = False
    """Whether the step has state beyond the run's position, so that its id must be unambiguous."""
    queries_warehouse: ClassVar[bool] = False
    """Whether the step queries the warehouse."""
    raises_alerts: ClassVar[bool] = False
    """Whether the step raises alerts. Removing such a step is always allowed, and resolves them."""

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

    def label(self) -> str:
        """Return the id to use if none is given. It must not depend on the element's neighbours."""
        return self.xml_name()

    def steps(self) -> Iterator[Step]:
        """Yield the steps directly inside this one, apart from its compensation."""
        return _steps(self)

    def state_layout(self) -> object:
        """Return the settings that the step's state depends on. Changing them invalidates that
        state.
        """
        return None

    def cube_levels(self) -> tuple[str, tuple[str, ...]] | None:
        """Return the cube that the step reads and the levels that it names, or None."""
        return None

    def streams_read(self) -> tuple[str, ...]:
        return ()

    def streams_written(self) -> tuple[str, ...]:
        return ()


class Undoing(Element, kw_only=True, tag="compensation"):
    """The family of `Compensation`, which holds activities and so must be declared after them."""


def _steps(element: Element) -> Iterator[Step]:
    for part in element.parts():
        if isinstance(part, Undoing):
            continue
        if isinstance(part, Step):
            yield part
        else:
            yield from _steps(part)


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


def selection_problems(service: str, labels: Labels, replicas: int = 1) -> Iterator[InvalidError]:
    """Yield an error if `labels` or `replicas` is used without a service."""
    if not service and (labels or replicas > 1):
        yield InvalidError(
            "labels and replicas choose among a service's endpoints", 'use service="…"'
        )


INSTANCE_FIELDS = ("instance_name", "instance_gsh", "instance_ref")
InstanceName = Annotated[str, Attribute(NAME, "An instance made by createService.")]
InstanceUrl = Annotated[str, Attribute(URL, "An instance's URL.")]
InstanceVariable = Annotated[str, Attribute(READS, "A variable that holds an instance's handle.")]
