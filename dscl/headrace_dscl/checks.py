"""The static checks that involve more than one element.

`check` looks for duplicate names, and then walks each workflow while it tracks which variables are
in scope. It reports references to things that do not exist, elements that mean nothing where they
stand, and variables that concurrent branches could both write. Checks of a single element are in
its own `problems` method, and those of checkpoints are in `recovery.py`.
"""

import graphlib
from collections.abc import Iterable, Iterator

from headrace_dscl.declare import Element, Role, within
from headrace_dscl.elements.activities import (
    Call,
    Compensation,
    CreateService,
    Invoke,
    Loop,
    OnInstance,
    Parallel,
    Pipeline,
)
from headrace_dscl.elements.common import Explain, Require, Step
from headrace_dscl.elements.document import Channel, Document, Field, Flow, Stream, Variable
from headrace_dscl.elements.handlers import Alternative, CallTerm, DeadLetter, Handler
from headrace_dscl.elements.parameters import Parameter, Result
from headrace_dscl.elements.stages import InvokeStage, Stage
from headrace_dscl.elements.warehouse import Cube, View
from headrace_dscl.errors import Problem, suggest
from headrace_dscl.expressions import Expression

_RUN_FIELDS = ("id", "started")
_CALL_FIELDS = ("key", "outcome")
_SCOPE_HINTS = {
    "call": "$call is for a <compensation>, outside pipelines",
    "error": "$error is for a handler's terms",
    "risk": "$risk is for <require before> on an <invoke service> without replicas, outside pipelines",
}


def check(document: Document) -> Iterator[Problem]:
    """Yield the problems of a document whose steps have been given their ids."""
    checker = _Checker(document)
    yield from _duplicates("workflow", [(flow.name, flow) for flow in document.workflows])
    yield from _duplicates("stream", [(stream.name, stream) for stream in within(document, Stream)])
    yield from _duplicates(
        "channel", [(channel.name, channel) for channel in within(document, Channel)]
    )
    for stream in within(document, Stream):
        yield from _duplicates("field", [(field.name, field) for field in within(stream, Field)])
    yield from _check_warehouse(document)
    flows: list[Flow] = [document, *document.workflows]
    for flow in flows:
        variables = within(flow.variables, Variable) if flow.variables else ()
        yield from _duplicates("variable", [(variable.name, variable) for variable in variables])
        yield from checker.element(flow.composition, flow.composition, set(flow.declared))


def _check_warehouse(document: Document) -> Iterator[Problem]:
    """Yield the problems of views and cubes, and of the steps that name them."""
    views = list(within(document, View))
    cubes = list(within(document, Cube))
    yield from _duplicates("view", [(view.name, view) for view in views])
    yield from _duplicates("cube", [(cube.name, cube) for cube in cubes])
    levels = {cube.name: cube.levels for cube in cubes}
    for step in within(document, Step):
        read: tuple[str, ...]
        if isinstance(step, Pipeline):
            read = (step.source,)
        elif getattr(step, "looks_up", False):
            read = ()  # A lookup may read a view.
        else:
            read = step.streams_read()
        for name in {*read, *step.streams_written()} & {view.name for view in views}:
            hint = "read it with <query> or <lookup>, or rename it"
            yield Problem(step.line, f"{name!r} is a view, and no stream", hint)
        cube, wanted = step.cube_levels() or ("", ())
        if cube not in levels:
            if cube:
                yield _unknown(step, "cube", cube, levels, "declare it in <streams>")
            continue
        for name in wanted:
            if name.lower() not in map(str.lower, levels[cube]):
                yield _unknown(step, f"level of {cube!r}", name, levels[cube], "add a <dimension>")


def variables_written(element: Element) -> dict[str, Element]:
    """Return the variables that an element or its descendants write, each with one writer.

    A loop's own variables are left out, and so is whatever a compensation writes.
    """
    found: dict[str, Element] = {}
    for part in element.parts():
        if isinstance(part, Compensation):
            continue  # Compensations run one at a time, after the activities have ended.
        for name, writer in variables_written(part).items():
            if not (isinstance(element, Loop) and name in element.own_variables):
                found.setdefault(name, writer)
    return found | {name: element for role, name in element.references() if role == "writes"}


def _predecessors(block: Parallel) -> dict[str, int]:
    """Return the siblings that each child waits for, directly or not, as a bit mask of their
    indexes.
    """
    indexes = {child.id: index for index, child in enumerate(block.body)}
    parents = {child.id: [name for name in child.after if name in indexes] for child in block.body}
    found: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(parents).static_order():
        found[name] = 0
        for parent in parents[name]:
            found[name] |= found[parent] | (1 << indexes[parent])
    return found


def _duplicates(what: str, named: Iterable[tuple[str, Element]]) -> Iterator[Problem]:
    """Yield a problem for each element whose name an earlier element has."""
    seen: dict[str, Element] = {}
    for name, element in named:
        first = seen.setdefault(name, element)
        if name and first is not element:
            message = f"the {what} {name!r} is also on line {first.line}"
            yield Problem(element.line, message, "rename or remove one")


def _unknown(at: Element, what: str, name: str, known: Iterable[str], hint: str) -> Problem:
    return Problem(at.line, f"no {what} is named {name!r}", suggest(name, known, hint))


class _Checker:
    """Checks elements against the variables in scope and the document's workflows and instances."""

    def __init__(self, document: Document) -> None:
        self.workflows = {flow.name: flow for flow in document.workflows}
        self.instances = {create.instance_name for create in within(document, CreateService)}

    def element(self, element: Element, step: Step, variables: set[str]) -> Iterator[Problem]:
        """Check an element and its descendants.

        `step` is the element itself if that is a step, or else the nearest step around it.
        `variables` holds the names in scope, with a `$` before the built-in ones.
        """
        if isinstance(element, Handler | Explain):
            variables = variables | {"$error", "$risk"}
        elif isinstance(element, Compensation):
            variables = variables | {"$call"}
        elif isinstance(element, Pipeline):
            variables = variables - {"$call"}
        by_row = isinstance(step, Stage) and (
            isinstance(element, Require)
            or (step.passes_rows and element in getattr(step, "parameters", ()))
        )
        for role, value in element.references():
            in_scope = variables
            if isinstance(element, Require) and value is element.before and _has_risk(step):
                in_scope = variables | {"$risk"}
            if by_row and role == "control":
                role = "row"
            yield from self._reference(element, role, value, in_scope)
        yield from self._rules_of_kind(element, step)
        parts = list(element.parts())
        if not isinstance(element, Call | CallTerm):
            for part in parts:
                if isinstance(part, Result) and part.source:
                    hint = f"keep the whole result, and read its .{part.source}"
                    yield Problem(part.line, "from is for the result of a <call>", hint)
        yield from _duplicates("parameter", [(p.key, p) for p in parts if isinstance(p, Parameter)])
        if isinstance(element, Loop):
            variables = variables | element.own_variables
        for part in parts:
            if isinstance(part, Step) and part.after and not isinstance(element, Parallel):
                yield Problem(
                    part.line,
                    "after has no meaning here",
                    "it orders the children of a <parallel> activity",
                )
            yield from self.element(part, part if isinstance(part, Step) else step, variables)

    def _reference(
        self, at: Element, role: Role, value: str | Expression, variables: set[str]
    ) -> Iterator[Problem]:
        """Check that the workflow or the variables that a value names exist."""
        if isinstance(value, str):
            if role == "workflow" and value not in self.workflows:
                yield _unknown(at, "workflow", value, self.workflows, "declare it with <workflow>")
            names = [] if role == "workflow" else [value]
        else:
            names = [
                name
                for name in value.named("variable")
                if name != "run" and f"${name}" not in variables
            ]
            if role == "control":
                names += value.named("name")
            yield from self._expression(at, role, value)
            if "$call" in variables and "call" not in variables:
                yield from _unknown_fields(at, value, "call", _CALL_FIELDS)
        for name in names:
            if name not in variables:
                hint = f'declare it in <variables>: <variable name="{name}"/>'
                yield _unknown(at, "variable", name, variables, _SCOPE_HINTS.get(name, hint))

    def _expression(self, at: Element, role: Role, expression: Expression) -> Iterator[Problem]:
        """Check an expression's aggregates, and the fields of `$run` that it reads."""
        for node in expression.tree.walk():
            if node.op != "aggregate":
                continue
            if role != "group":
                name = node.value.name
                lead = f"use list_{name}() for a list, or" if role == "control" else "put it in"
                message = f"{name}() is an aggregate, and needs many rows"
                yield Problem(at.line, message, f"{lead} an <aggregate> of a <window>")
            elif node.is_nested_aggregate():
                yield Problem(at.line, "an aggregate is inside another", "use a second <window>")
        yield from _unknown_fields(at, expression, "run", _RUN_FIELDS)

    def _rules_of_kind(self, element: Element, step: Step) -> Iterator[Problem]:
        """Apply the rules that hold for only one kind of element."""
        match element:
            case Parallel():
                yield from _check_parallel(element)
            case Loop() if element.concurrency > 1:
                for name, writer in variables_written(element).items():
                    if writer is not element or any(
                        name in variables_written(part) for part in element.body
                    ):
                        message = f"turns that run at once would all write {name!r}"
                        yield Problem(
                            writer.line, message, f'gather it with collect="{name}" into="…"'
                        )
            case OnInstance(instance_name=name) | InvokeStage(instance_name=name) if (
                name and name not in self.instances
            ):
                yield _unknown(
                    element, "instance", name, self.instances, "make it with <createService>"
                )
            case Call() | CallTerm() if flow := self.workflows.get(element.workflow):
                named: list[tuple[str, Element]] = [(p.key, p) for p in element.parameters]
                named += [(result.source or result.variable, result) for result in element.results]
                for name, part in named:
                    if name and name not in flow.declared:
                        yield _unknown(
                            part,
                            f"variable of {flow.name!r}",
                            name,
                            flow.declared,
                            "declare it in that workflow",
                        )
            case DeadLetter() if not isinstance(step, Stage):
                yield Problem(
                    element.line,
                    "only a stage has rows to set aside",
                    "put the handler on a stage, or on a <sequence> of them",
                )
            case Stage() if element.timeout and not _makes_calls(element):
                yield Problem(
                    element.line,
                    "this stage makes no call that could time out",
                    "put the timeout on the <pipeline>",
                )
            case Alternative() if isinstance(step, Stage) and not _makes_calls(step):
                yield Problem(
                    element.line,
                    "this stage makes no call to send elsewhere",
                    "use <skip/> or <deadLetter/>",
                )
            case Alternative(target=name) if (
                name and name not in self.workflows and not _makes_calls(step)
            ):
                yield _unknown(
                    element,
                    "workflow",
                    name,
                    self.workflows,
                    "only an <invoke> or a <createService> can turn to a service",
                )


def _unknown_fields(
    at: Element, expression: Expression, variable: str, fields: tuple[str, ...]
) -> Iterator[Problem]:
    """Yield a problem for each field of a built-in variable that is not among `fields`."""
    for node in expression.tree.walk():
        if (
            node.op == "field"
            and (node.args[0].op, node.args[0].value) == ("variable", variable)
            and node.value not in fields
        ):
            hint = f"use {' or '.join(fields)}"
            yield _unknown(at, f"field of ${variable}", node.value, fields, hint)


def _has_risk(step: Step) -> bool:
    """Whether `$risk` is defined for a step, which takes a single call to a named service."""
    return isinstance(step, Invoke) and bool(step.service) and step.replicas == 1


def _makes_calls(step: Step) -> bool:
    """Whether a step is an invoke or a createService, or a stage that holds an invoke."""
    return isinstance(step, Invoke | CreateService) or (
        isinstance(step, Stage) and any(within(step, InvokeStage))
    )


def _check_parallel(block: Parallel) -> Iterator[Problem]:
    """Check the `after` attributes in a parallel block, and that its writes cannot race."""
    siblings = {child.id for child in block.body}
    for child in block.body:
        for name in child.after:
            if name not in siblings:
                yield _unknown(
                    child, "sibling", name, siblings, "after takes the activityIDs of siblings"
                )
    try:
        earlier = _predecessors(block)
    except graphlib.CycleError as error:
        message = f"these wait for each other: {' → '.join(error.args[1])}"
        yield Problem(block.line, message, "remove one of those from an after")
        return
    # Children are visited in an order that respects `after`. A writer is then ordered with all the
    # earlier writers of a variable if it waits for the latest of them.
    in_order = sorted(enumerate(block.body), key=lambda pair: earlier[pair[1].id].bit_count())
    latest: dict[str, tuple[int, Element]] = {}
    for index, child in in_order:
        for name, writer in variables_written(child).items():
            if name in latest:
                other_index, other = latest[name]
                waits_for_other = earlier[child.id] & (1 << other_index)
                if not waits_for_other:
                    message = f"{name!r} is also written on line {other.line}, in a parallel branch"
                    hint = "use two variables, or order the branches with after"
                    yield Problem(writer.line, message, hint)
            latest[name] = index, writer
