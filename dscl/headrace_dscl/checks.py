"""The checks that look at more than one element."""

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
_ONLY = {
    "call": "$call is for a <compensation>, outside pipelines",
    "error": "$error is for a handler's terms",
    "risk": "$risk is for <require before> on an <invoke service> without replicas, outside pipelines",
}


def check(document: Document) -> Iterator[Problem]:
    checker = _Checker(document)
    yield from _repeated("workflow", [(flow.name, flow) for flow in document.workflows])
    yield from _repeated("stream", [(stream.name, stream) for stream in within(document, Stream)])
    yield from _repeated("channel", [(one.name, one) for one in within(document, Channel)])
    for stream in within(document, Stream):
        yield from _repeated("field", [(field.name, field) for field in within(stream, Field)])
    yield from _warehouse(document)
    flows: list[Flow] = [document, *document.workflows]
    for flow in flows:
        variables = within(flow.variables, Variable) if flow.variables else ()
        yield from _repeated("variable", [(variable.name, variable) for variable in variables])
        yield from checker.element(flow.composition, flow.composition, set(flow.declared))


def _warehouse(document: Document) -> Iterator[Problem]:
    views, cubes = list(within(document, View)), list(within(document, Cube))
    yield from _repeated("view", [(view.name, view) for view in views])
    yield from _repeated("cube", [(cube.name, cube) for cube in cubes])
    levels = {cube.name: cube.levels for cube in cubes}
    for step in within(document, Step):
        read = (
            [step.source]
            if isinstance(step, Pipeline)
            else []
            if getattr(step, "looks_up", False)
            else step.streams_read()
        )
        for name in {*read, *step.streams_written()} & {view.name for view in views}:
            hint = "read it with <query> or <lookup>, or rename it"
            yield Problem(step.line, f"{name!r} is a view, and no stream", hint)
        cube, wanted = step.cube_levels() or ("", ())
        if cube and cube not in levels:
            yield _unknown(step, "cube", cube, levels, "declare it in <streams>")
        for name in wanted if cube in levels else ():
            if name.lower() not in map(str.lower, levels[cube]):
                yield _unknown(step, f"level of {cube!r}", name, levels[cube], "add a <dimension>")


def written(element: Element) -> dict[str, Element]:
    """The outer variables that an element or its parts write, each with its first writer."""
    found: dict[str, Element] = {}
    for part in element.parts():
        if isinstance(part, Compensation):
            continue  # Compensations run one at a time, and after it all.
        for name, writer in written(part).items():
            if not (isinstance(element, Loop) and name in element.own_variables):
                found.setdefault(name, writer)
    return found | {name: element for role, name in element.references() if role == "writes"}


def ancestors(block: Parallel) -> dict[str, int]:
    """For each child, the children that it waits for, directly or not, as bits by their place."""
    places = {child.id: place for place, child in enumerate(block.body)}
    parents = {child.id: [name for name in child.after if name in places] for child in block.body}
    found: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(parents).static_order():
        found[name] = 0
        for parent in parents[name]:
            found[name] |= found[parent] | 1 << places[parent]
    return found


def _repeated(what: str, named: Iterable[tuple[str, Element]]) -> Iterator[Problem]:
    seen: dict[str, Element] = {}
    for name, element in named:
        if name and (first := seen.setdefault(name, element)) is not element:
            message = f"the {what} {name!r} is also on line {first.line}"
            yield Problem(element.line, message, "rename or remove one")


def _unknown(at: Element, what: str, name: str, known: Iterable[str], hint: str) -> Problem:
    return Problem(at.line, f"no {what} is named {name!r}", suggest(name, known, hint))


class _Checker:
    def __init__(self, document: Document) -> None:
        self.workflows = {flow.name: flow for flow in document.workflows}
        self.instances = {create.instance_name for create in within(document, CreateService)}

    def element(self, element: Element, step: Step, variables: set[str]) -> Iterator[Problem]:
        """Check an element and its parts. `step` is the nearest step around it, or itself."""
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
            is_risky = (
                isinstance(element, Require) and value is element.before and _can_predict(step)
            )
            yield from self._reference(
                element,
                "row" if by_row and role == "control" else role,
                value,
                variables | {"$risk"} if is_risky else variables,
            )
        yield from self._particular(element, step)
        parts = list(element.parts())
        for part in () if isinstance(element, Call | CallTerm) else parts:
            if isinstance(part, Result) and part.source:
                hint = f"keep the whole result, and read its .{part.source}"
                yield Problem(part.line, "from is for the result of a <call>", hint)
        yield from _repeated("parameter", [(p.key, p) for p in parts if isinstance(p, Parameter)])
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
            names += value.named("name") if role == "control" else []
            yield from self._expression(at, role, value)
            if "$call" in variables and "call" not in variables:
                yield from _unknown_fields(at, value, "call", _CALL_FIELDS)
        for name in names:
            if name not in variables:
                hint = f'declare it in <variables>: <variable name="{name}"/>'
                yield _unknown(at, "variable", name, variables, _ONLY.get(name, hint))

    def _expression(self, at: Element, role: Role, expression: Expression) -> Iterator[Problem]:
        for node in expression.tree.walk():
            if node.op == "aggregate" and role != "group":
                message = f"{node.value.name}() is an aggregate, and needs many rows"
                hint = (
                    f"use list_{node.value.name}() for a list, or"
                    if role == "control"
                    else "put it in"
                )
                yield Problem(at.line, message, f"{hint} an <aggregate> of a <window>")
            elif node.op == "aggregate" and any(
                n.op == "aggregate" for arg in node.args for n in arg.walk()
            ):
                yield Problem(at.line, "an aggregate is inside another", "use a second <window>")
        yield from _unknown_fields(at, expression, "run", _RUN_FIELDS)

    def _particular(self, element: Element, step: Step) -> Iterator[Problem]:
        match element:
            case Parallel():
                yield from _parallel(element)
            case Loop() if element.concurrency > 1:
                for name, writer in written(element).items():
                    if writer is not element or any(name in written(part) for part in element.body):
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
            case Stage() if element.timeout and not _calls(element):
                yield Problem(
                    element.line,
                    "this stage makes no call that could time out",
                    "put the timeout on the <pipeline>",
                )
            case Alternative() if isinstance(step, Stage) and not _calls(step):
                yield Problem(
                    element.line,
                    "this stage makes no call to send elsewhere",
                    "use <skip/> or <deadLetter/>",
                )
            case Alternative(target=name) if (
                name and name not in self.workflows and not _calls(step)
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
    for node in expression.tree.walk():
        if (
            node.op == "field"
            and (node.args[0].op, node.args[0].value) == ("variable", variable)
            and node.value not in fields
        ):
            hint = f"use {' or '.join(fields)}"
            yield _unknown(at, f"field of ${variable}", node.value, fields, hint)


def _can_predict(step: Step) -> bool:
    return isinstance(step, Invoke) and bool(step.service) and step.replicas == 1


def _calls(step: Step) -> bool:
    return isinstance(step, Invoke | CreateService) or (
        isinstance(step, Stage) and any(within(step, InvokeStage))
    )


def _parallel(block: Parallel) -> Iterator[Problem]:
    siblings = {child.id for child in block.body}
    for child in block.body:
        for name in child.after:
            if name not in siblings:
                yield _unknown(
                    child, "sibling", name, siblings, "after takes the activityIDs of siblings"
                )
    try:
        earlier = ancestors(block)
    except graphlib.CycleError as error:
        message = f"these wait for each other: {' → '.join(error.args[1])}"
        yield Problem(block.line, message, "remove one of those from an after")
        return
    # In this order a writer is ordered with all the others if it is with the one before it.
    last: dict[str, tuple[int, Element]] = {}
    for place, child in sorted(
        enumerate(block.body), key=lambda pair: earlier[pair[1].id].bit_count()
    ):
        for name, writer in written(child).items():
            if name in last and not earlier[child.id] >> last[name][0] & 1:
                message = (
                    f"{name!r} is also written on line {last[name][1].line}, in a parallel branch"
                )
                yield Problem(
                    writer.line, message, "use two variables, or order the branches with after"
                )
            last[name] = place, writer
