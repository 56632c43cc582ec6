"""Translates a `<workflowSpec>`, the dataflow format of the VIEW system, into DSCL tags.

Each of its workflows becomes a DSCL `<workflow>` whose variables are its ports. A task becomes an
`<invoke>`. A graph of instances becomes a `<parallel>` of `<call>`s, in which data channels give
the parameters and the `after` order. Each new tag keeps the line of the tag that it comes from, so
that problems point into the author's file.
"""

from collections.abc import Iterator
from typing import NamedTuple

from headrace_dscl.errors import DocumentError, Problem, suggest
from headrace_dscl.markup import Tag

_ALLOWED_CHILDREN = {
    "workflowspec": ["workflow"],
    "workflow": ["workflowInterface", "workflowBody"],
    "workflowinterface": ["inputPort", "outputPort"],
    "workflowbody": ["TaskComponent", "workflowInstance", "dataChannel", "ExceptionHandler"],
    "taskcomponent": ["wsdlURI", "serviceName", "operationName"],
}
ALTERNATIVE_MARK = ", or else at "
"""Marks the id of a call that only an `<alternative>` makes."""
_WRAPPERS = "inputports", "outputports", "workflowgraph", "workflowinstances", "datachannels"


def translate(spec: Tag, file: str) -> Tag:
    """Return the `<dscl>` tag for a `<workflowSpec>`, or raise `DocumentError`."""
    translation = _Translation(spec)
    document = translation.document(spec)
    if translation.problems:
        raise DocumentError(file, translation.problems)
    return document


def _attribute(tag: Tag, attribute: str) -> str:
    return next((v.strip() for name, v in tag.attributes if name.lower() == attribute), "")


def _parts(tag: Tag) -> Iterator[Tag]:
    """Yield a tag's children, looking through optional wrappers such as `<inputPorts>`."""
    for child in tag.children:
        if child.name.lower() in _WRAPPERS:
            yield from _parts(child)
        else:
            yield child


def _find(tag: Tag, *path: str) -> list[Tag]:
    """Return the descendants at a path of element names, in any letter case."""
    found = [part for part in _parts(tag) if part.name.lower() == path[0].lower()]
    if len(path) == 1:
        return found
    return [inner for part in found for inner in _find(part, *path[1:])]


def _text(tag: Tag, child: str) -> str:
    """Return the text of the first child with this name, if there is one."""
    found = _find(tag, child)
    return found[0].text.strip() if found else ""


def _ports(workflow: Tag, direction: str) -> list[str]:
    """Return the names of a workflow's ports. `direction` is "input" or "output"."""
    return [
        _attribute(port, "name")
        for port in _find(workflow, "workflowInterface", f"{direction}Port")
    ]


def _tag(origin: Tag, element: str, *children: Tag, text: str = "", **attributes: str) -> Tag:
    """Build a DSCL tag on the line of `origin`. Empty attributes are left out."""
    given = [(name.rstrip("_"), value) for name, value in attributes.items() if value]
    return Tag(element, given, text, list(children), origin.line, 0)


def _walk(tag: Tag) -> Iterator[Tag]:
    yield tag
    for child in tag.children:
        yield from _walk(child)


class _Channel(NamedTuple):
    """A `<dataChannel>`: it copies the variable `source` to a port of an instance or of the workflow."""

    tag: Tag
    source: str
    port: str


class _Translation:
    """Translates one `<workflowSpec>`, and collects its problems."""

    def __init__(self, spec: Tag) -> None:
        self.problems: list[Problem] = []
        self._workflows = {_attribute(each, "name"): each for each in _find(spec, "workflow")}
        self._alternatives: dict[str, Tag] = {}
        self._validate(spec)

    def _validate(self, tag: Tag) -> None:
        """Report each element that cannot stand where it does."""
        if tag.name.lower() == "exceptionhandler":
            return  # A handler is already DSCL, which the reader checks.
        names = _ALLOWED_CHILDREN.get(tag.name.lower(), [])
        for part in _parts(tag):
            if part.name.lower() not in map(str.lower, names):
                hint = suggest(part.name, names, f"it takes {', '.join(names) or 'no elements'}")
                self._report(part, f"<{tag.name}> cannot hold <{part.name}>", hint)
            else:
                self._validate(part)

    def _report(self, tag: Tag, message: str, hint: str) -> None:
        self.problems.append(Problem(tag.line, message, hint))

    def document(self, spec: Tag) -> Tag:
        """Return a document that declares every workflow and calls the root one."""
        roots = [
            each for each in self._workflows.values() if _attribute(each, "root").lower() == "true"
        ]
        if len(roots) != 1:
            self._report(spec, f"{len(roots)} workflows are the root", 'give one root="true"')
            return spec
        root = roots[0]
        name = _attribute(root, "name")
        workflows = [self._workflow(each) for each in _find(spec, "workflow")]
        call = _tag(
            root,
            "call",
            *(_tag(root, "parameter", variable=port) for port in _ports(root, "input")),
            *(_tag(root, "result", variable=port) for port in _ports(root, "output")),
            workflow=name,
        )
        parts = *workflows, *self._alternatives.values(), _tag(root, "composition", call)
        return _tag(spec, "dscl", self._variables(root), *parts, name=name)

    def _variables(self, workflow: Tag, *more: str) -> Tag:
        """Declare a variable for each port of a workflow, and for each name in `more`."""
        declared = {name: _tag(workflow, "variable", name=name) for name in more}
        for direction in "outputPort", "inputPort":
            for port in _find(workflow, "workflowInterface", direction):
                name = _attribute(port, "name")
                default = _attribute(port, "default")
                type_name = _attribute(port, "type")
                variable = _tag(port, "variable", name=name)
                if default or type_name:
                    value = _tag(port, "value", text=default, type=type_name or "json")
                    variable.children.append(value)
                declared[name] = variable
        return _tag(workflow, "variables", *declared.values())

    def _workflow(self, workflow: Tag) -> Tag:
        name = _attribute(workflow, "name")
        handlers = _find(workflow, "workflowBody", "ExceptionHandler")
        operation = name
        if tasks := _find(workflow, "workflowBody", "TaskComponent"):
            service = _text(tasks[0], "serviceName")
            operation = _text(tasks[0], "operationName")
            parts = self._task(workflow, tasks[0], name, service, operation)
        else:
            parts = self._graph(workflow, name)
        for term in (inner for handler in handlers for inner in _walk(handler)):
            target = term.text.strip()
            if term.name.lower() == "alternative" and target not in self._workflows:
                # The target is a service, which gets the same operation and inputs.
                alternative = name + ALTERNATIVE_MARK + target
                term.text = alternative
                same = self._task(workflow, term, alternative, target, operation)
                self._alternatives[alternative] = _tag(term, "workflow", *same, name=alternative)
        return _tag(workflow, "workflow", *parts, *handlers, name=name)

    def _task(self, workflow: Tag, task: Tag, name: str, service: str, operation: str) -> list[Tag]:
        """Return the variables and the composition of a workflow that makes one call."""
        outputs = _ports(workflow, "output")
        results = outputs
        extra_variables = []
        assignments = []
        if len(outputs) > 1:
            # Each output port takes one field of the reply.
            results = extra_variables = ["the reply"]
            assignments = [
                _tag(task, "assign", text=f"`the reply`.`{port}`", variable=port)
                for port in outputs
            ]
        invoke = _tag(
            task,
            "invoke",
            *(_tag(task, "parameter", variable=port) for port in _ports(workflow, "input")),
            *(_tag(task, "result", variable=port) for port in results),
            activityID=name,
            service=service,
            operation=operation,
        )
        variables = self._variables(workflow, *extra_variables)
        return [variables, _tag(task, "composition", invoke, *assignments)]

    def _graph(self, workflow: Tag, name: str) -> list[Tag]:
        """Return the variables and the composition of a workflow that connects other workflows."""
        instances = {
            _attribute(instance, "id"): instance
            for instance in _find(workflow, "workflowBody", "workflowInstance")
        }
        called = {
            key: self._workflows.get(_attribute(instance, "workflow"), instance)
            for key, instance in instances.items()
        }
        # Here and below, the instance "" is the workflow itself.
        producers = {
            f"{key}.{port}": key for key in called for port in _ports(called[key], "output")
        }
        producers |= dict.fromkeys(_ports(workflow, "input"), "")
        incoming = self._channels(workflow, called, producers)
        calls = []
        for key, instance in instances.items():
            self._check_inputs(key, instance, called[key], incoming[key])
            parameters = [
                _tag(channel.tag, "parameter", name=channel.port, variable=channel.source)
                for channel in incoming[key]
            ]
            results = [
                _tag(instance, "result", variable=f"{key}.{port}", from_=port)
                for port in _ports(called[key], "output")
            ]
            awaited = {producers[channel.source] for channel in incoming[key]} - {""}
            call = _tag(
                instance,
                "call",
                *parameters,
                *results,
                activityID=f"{name}/{key}",
                workflow=_attribute(instance, "workflow"),
                after=" ".join(sorted(f"`{name}/{other}`" for other in awaited)),
            )
            calls.append(call)
        outputs = [
            _tag(channel.tag, "assign", text=f"`{channel.source}`", variable=channel.port)
            for channel in incoming[""]
        ]
        variables = self._variables(workflow, *(port for port, key in producers.items() if key))
        parallel = _tag(workflow, "parallel", *calls)
        return [variables, _tag(workflow, "composition", parallel, *outputs)]

    def _channels(
        self, workflow: Tag, called: dict[str, Tag], producers: dict[str, str]
    ) -> dict[str, list[_Channel]]:
        """Return the data channels that lead into each instance, and report unknown ports."""
        consumers = {
            f"{key}.{port}": (key, port) for key in called for port in _ports(called[key], "input")
        }
        consumers |= {port: ("", port) for port in _ports(workflow, "output")}
        incoming: dict[str, list[_Channel]] = {key: [] for key in ["", *called]}
        for tag in _find(workflow, "workflowBody", "dataChannel"):
            source = _attribute(tag, "from").removeprefix("this.")
            target = _attribute(tag, "to").removeprefix("this.")
            for port, known in (source, producers), (target, consumers):
                if port not in known:
                    hint = suggest(port, known, f"use one of {', '.join(known) or 'no ports'}")
                    self._report(tag, f"no port named {port!r} can be at that end", hint)
            if source in producers and target in consumers:
                key, port = consumers[target]
                incoming[key].append(_Channel(tag, source, port))
        return incoming

    def _check_inputs(self, key: str, instance: Tag, called: Tag, channels: list[_Channel]) -> None:
        """Report each input port of an instance that has neither a channel nor a default."""
        connected = {channel.port for channel in channels}
        for tag in _find(called, "workflowInterface", "inputPort"):
            port = _attribute(tag, "name")
            if port not in connected and not _attribute(tag, "default"):
                message = f"nothing feeds the port {key}.{port}"
                self._report(instance, message, "add a <dataChannel>, or give it a default")
