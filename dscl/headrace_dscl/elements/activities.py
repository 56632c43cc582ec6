"""The activities of control flow."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from headrace_dscl.declare import (
    CONTROL,
    DURATION,
    NAME,
    READS,
    SQL,
    STRING,
    URL,
    WORKFLOW,
    WRITES,
    Attribute,
    Children,
    Element,
    Text,
    choice,
    count,
    within,
)
from headrace_dscl.durations import format_duration
from headrace_dscl.elements.common import (
    INSTANCE_FIELDS,
    InstanceName,
    InstanceUrl,
    InstanceVariable,
    Operation,
    PortType,
    Replicas,
    Step,
    Undoing,
    WantedLabels,
    selection_problems,
)
from headrace_dscl.elements.parameters import Parameters, Results
from headrace_dscl.elements.stages import Stage, Stages
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression


class Activity(Step, kw_only=True):
    """The base class of the steps that a run executes, as opposed to the stages of a pipeline."""

    compensation: Annotated[Compensation | None, Children(Undoing, one=True)] = None


Activities = Annotated[tuple[Activity, ...], Children(Activity)]


class Sequence(Activity, kw_only=True, tag="sequence"):
    """Runs its children in order."""

    body: Activities = ()


class Compensation(Sequence, Undoing, kw_only=True, tag="compensation"):
    """The activities that undo the enclosing activity, once that has finished."""


class Parallel(Activity, kw_only=True, tag="parallel"):
    """Runs its children at once. When one fails, calls under way finish and nothing new starts."""

    until: Annotated[
        str,
        Attribute(
            choice("all", "first"), "With first, the first child to finish cancels the rest."
        ),
    ] = "all"
    body: Activities = ()


class When(Element, kw_only=True, tag="when"):
    """Runs if this is the first true test."""

    test: Annotated[Expression, Attribute(CONTROL, "The condition.")]
    body: Activities = ()


class Otherwise(Element, kw_only=True, tag="otherwise"):
    """Runs if no test is true."""

    body: Activities = ()


class Condition(Activity, kw_only=True, tag="condition"):
    """Runs its first true branch, or none."""

    branches: Annotated[tuple[When, ...], Children(When)]
    otherwise: Annotated[Otherwise | None, Children(Otherwise, one=True)] = None

    def label(self) -> str:
        names = self.branches[0].test.named("name") if self.branches else []
        return "-".join(["condition", *names[:1]])

    def bodies(self) -> list[tuple[Activity, ...]]:
        """Return the activities of every branch, with those of `otherwise` last."""
        return [*map(self.body, range(len(self.branches) + 1))]

    def body(self, branch: int) -> tuple[Activity, ...]:
        """Return the activities of a branch. The index after the last `when` is `otherwise`."""
        if branch < len(self.branches):
            return self.branches[branch].body
        return self.otherwise.body if self.otherwise else ()


class AnyRule(Element, kw_only=True, tag="rule"):
    """The family of `Rule`, which cannot name itself as a child in its own declaration."""


class Rule(AnyRule, kw_only=True, tag="rule"):
    """A ripple-down rule. The first true sibling is taken, and a rule inside it is an exception to
    it. The activities of the innermost true rule run.
    """

    test: Annotated[Expression, Attribute(CONTROL, "The condition.")]
    body: Activities = ()
    rules: Annotated[tuple[Rule, ...], Children(AnyRule)] = ()


class Rules(Activity, kw_only=True, tag="rules"):
    """Runs the activities that its rules choose. If no rule is true, it waits until one is added."""

    rules: Annotated[tuple[Rule, ...], Children(Rule)] = ()

    def bodies(self) -> list[tuple[Activity, ...]]:
        return [rule.body for rule in within(self, Rule)]


class Checkpoint(Activity, kw_only=True, tag="checkpoint"):
    """Saves the run's position and variables, so that the run can be rolled back to them."""

    name: Annotated[str, Attribute(NAME, "Its name.")] = "checkpoint"

    def label(self) -> str:
        return f"checkpoint-{self.name}"


class Loop(Activity, kw_only=True, tag="loop"):
    """Runs its children while a test is true, or once for each item of a list."""

    one_of = ("test", "over")
    test: Annotated[
        Expression | None,
        Attribute(CONTROL, "The condition, tested before each iteration.", "while"),
    ] = None
    over: Annotated[Expression | None, Attribute(CONTROL, "The list.")] = None
    item: Annotated[
        str, Attribute(NAME, "The variable that holds the item. Each iteration has its own.", "as")
    ] = ""
    collect: Annotated[
        str, Attribute(NAME, "The variable to gather. Each iteration has its own.")
    ] = ""
    into: Annotated[str, Attribute(WRITES, "Gets the gathered values, in the list's order.")] = ""
    concurrency: Annotated[
        int, Attribute(count(1, 100_000), "How many iterations run at a time.")
    ] = 1
    body: Activities = ()

    @property
    def own_variables(self) -> set[str]:
        """The variables of which each iteration has its own copy."""
        return {self.item, self.collect} - {""}

    def label(self) -> str:
        names = self.test.named("name") if self.test else [self.item]
        return "-".join(["loop", *names[:1]])

    def problems(self) -> Iterator[InvalidError]:
        if self.over and not self.item:
            yield InvalidError("<loop over> needs a name for the item", 'add as="item"')
        if not self.over and (self.item or self.collect or self.concurrency > 1):
            yield InvalidError("as, collect and concurrency need a list", 'use over="…"')
        if bool(self.collect) != bool(self.into):
            yield InvalidError("collect and into go together", 'write collect="y" into="ys"')


class CreateService(Activity, kw_only=True, tag="createService"):
    """Creates an instance of a service. An instance that is still alive when the run finishes is
    destroyed.
    """

    one_of = ("service", "factory_gsh", "factory_ref")
    instance_name: Annotated[str, Attribute(NAME, "What later activities call it.")] = ""
    service: Annotated[str, Attribute(NAME, "The logical service.")] = ""
    factory_gsh: Annotated[str, Attribute(URL, "The factory's URL.")] = ""
    factory_ref: Annotated[str, Attribute(READS, "A variable that holds the factory's URL.")] = ""
    labels: WantedLabels = ()
    parameters: Parameters = ()
    results: Results = ()

    def label(self) -> str:
        return f"create-{self.instance_name or self.service}".rstrip("-")

    def problems(self) -> Iterator[InvalidError]:
        return selection_problems(self.service, self.labels)


class OnInstance(Activity, kw_only=True):
    """The base class of the activities that can address an instance of a service."""

    one_of: ClassVar[tuple[str, ...]] = INSTANCE_FIELDS
    instance_name: InstanceName = ""
    instance_gsh: InstanceUrl = ""
    instance_ref: InstanceVariable = ""

    @property
    def instance(self) -> str:
        """A name for the instance, for use in a step's label."""
        return self.instance_name or self.instance_ref or "instance"


class Invoke(OnInstance, kw_only=True, tag="invoke"):
    """Calls an operation. The timeout is 30 s, if left out."""

    one_of = ("service", *OnInstance.one_of)
    service: Annotated[str, Attribute(NAME, "The logical service.")] = ""
    operation: Operation
    port_type: PortType = ""
    labels: WantedLabels = ()
    replicas: Replicas = 1
    parameters: Parameters = ()
    results: Results = ()

    def label(self) -> str:
        return f"{self.service or self.instance}.{self.operation}"

    def problems(self) -> Iterator[InvalidError]:
        return selection_problems(self.service, self.labels, self.replicas)


class QuerySde(OnInstance, kw_only=True, tag="querySDE"):
    """Reads a data element of an instance."""

    name: Annotated[str, Attribute(NAME, "The data element.", "sdName")]
    results: Results = ()

    def label(self) -> str:
        return f"{self.instance}.{self.name}"


class DestroyService(OnInstance, kw_only=True, tag="destroyService"):
    """Destroys an instance."""

    def label(self) -> str:
        return f"destroy-{self.instance}"


class Assign(Activity, kw_only=True, tag="assign"):
    """Sets a variable."""

    variable: Annotated[str, Attribute(WRITES, "The variable.")]
    value: Annotated[Expression, Text(CONTROL, "Its new value.")]

    def label(self) -> str:
        return f"assign-{self.variable}"


class Query(Activity, kw_only=True, tag="query"):
    """Runs a SELECT over the warehouse. The result is a list of rows."""

    queries_warehouse = True
    sql: Annotated[str, Text(SQL, "One SELECT. `$name` is a variable.")]
    results: Results = ()


class Wait(Activity, kw_only=True, tag="wait"):
    """Waits for a time or a signal. A restart keeps the deadline, and an early signal is kept."""

    one_of = ("seconds", "signal")
    seconds: Annotated[float | None, Attribute(DURATION, "How long.", "for")] = None
    signal: Annotated[str, Attribute(NAME, "The signal. Its value is the result.")] = ""
    results: Results = ()

    def label(self) -> str:
        return f"wait-{self.signal or format_duration(self.seconds or 0)}"

    def problems(self) -> Iterator[InvalidError]:
        if self.results and not self.signal:
            yield InvalidError("only a signal has a result", "remove the <result>")


class Call(Activity, kw_only=True, tag="call"):
    """Runs a workflow. Parameters set its variables, and results copy them back."""

    workflow: Annotated[str, Attribute(WORKFLOW, "A workflow of this document.")]
    parameters: Parameters = ()
    results: Results = ()

    def label(self) -> str:
        return f"call-{self.workflow}"


class Fail(Activity, kw_only=True, tag="fail"):
    """Raises an exception of the kind `error`."""

    message: Annotated[str, Attribute(STRING, "Its message.")] = "the document gave up"


class Pipeline(Activity, kw_only=True, tag="pipeline"):
    """Runs its stages over every event of a stream, until the stream ends."""

    keeps_state = True
    source: Annotated[str, Attribute(NAME, "The stream to read.", "from")]
    to: Annotated[str, Attribute(NAME, "The stream that gets what the last stage passes on.")] = ""
    start: Annotated[
        str,
        Attribute(
            choice("oldest", "latest", "last-run"),
            "Where to begin. With last-run it inherits the position and the state of the document's last run.",
        ),
    ] = "oldest"
    until: Annotated[
        str,
        Attribute(
            choice("end", "caught-up"),
            "With caught-up it ends at the events that were there when it began, and emits open windows.",
        ),
    ] = "end"
    stages: Stages = ()

    def label(self) -> str:
        return f"{self.source}-to-{self.to}" if self.to else f"from-{self.source}"

    def problems(self) -> Iterator[InvalidError]:
        holder = None
        for stage in within(self, Stage):
            if holder and getattr(stage, "each", "") == "all":
                message = f'each="all" would not get all rows at once after a <{holder.xml_name()}>'
                yield InvalidError(message, "call it in a pipeline of its own")
            if stage.holds_rows:
                holder = stage

    def state_layout(self) -> object:
        return self.source, self.start == "last-run"

    def streams_read(self) -> tuple[str, ...]:
        inner = (
            name
            for stage in self.stages
            for part in within(stage, Step)
            for name in part.streams_read()
        )
        return tuple(dict.fromkeys([self.source, *inner]))

    def streams_written(self) -> tuple[str, ...]:
        return (self.to,) if self.to else ()
