"""From a `<workflowSpec>`, of the VIEW system, to DSCL. Each tag keeps the line that it comes from."""

from collections.abc import Iterator

from headrace_dscl.errors import DocumentError, Problem, suggest
from headrace_dscl.markup import Tag

_HOLDS = {
    "workflowspec": ["workflow"],
    "workflow": ["workflowInterface", "workflowBody"],
    "workflowinterface": ["inputPort", "outputPort"],
    "workflowbody": ["TaskComponent", "workflowInstance", "dataChannel", "ExceptionHandler"],
    "taskcomponent": ["wsdlURI", "serviceName", "operationName"],
}
STAND_IN = ", or else at "
"""In the id of a call that only an alternative makes."""
_WRAPPERS = "inputports", "outputports", "workflowgraph", "workflowinstances", "datachannels"


def translate(spec: Tag, file: str) -> Tag:
    translation = _Translation(spec)
    document = translation.document(spec)
    if translation.problems:
        raise DocumentError(file, translation.problems)
    return document


def _get(tag: Tag, attribute: str) -> str:
    return next((v.strip() for name, v in tag.attributes if name.lower() == attribute), "")


def _parts(tag: Tag) -> Iterator[Tag]:
    for child in tag.children:
        yield from _parts(child) if child.name.lower() in _WRAPPERS else [child]


def _find(tag: Tag, *path: str) -> list[Tag]:
    found = [part for part in _parts(tag) if part.name.lower() == path[0].lower()]
    return [inner for part in found for inner in _find(part, *path[1:])] if path[1:] else found


def _ports(workflow: Tag, way: str) -> list[str]:
    return [_get(port, "name") for port in _find(workflow, "workflowInterface", f"{way}Port")]


def _tag(origin: Tag, element: str, *children: Tag, text: str = "", **attributes: str) -> Tag:
    given = [(name.rstrip("_"), value) for name, value in attributes.items() if value]
    return Tag(element, given, text, list(children), origin.line, 0)


def _walk(tag: Tag) -> Iterator[Tag]:
    yield tag
    for child in tag.children:
        yield from _walk(child)


class _Translation:
    def __init__(self, spec: Tag) -> None:
        self.problems: list[Problem] = []
        self._workflows = {_get(each, "name"): each for each in _find(spec, "workflow")}
        self._stand_ins: dict[str, Tag] = {}
        self._vet(spec)

    def _vet(self, tag: Tag) -> None:
        names = _HOLDS.get(tag.name.lower(), [])
        for part in _parts(tag) if tag.name.lower() != "exceptionhandler" else ():
            if part.name.lower() not in map(str.lower, names):
                hint = suggest(part.name, names, f"it takes {', '.join(names) or 'no elements'}")
                self._report(part, f"<{tag.name}> cannot hold <{part.name}>", hint)
            else:
                self._vet(part)

    def _report(self, tag: Tag, message: str, hint: str) -> None:
        self.problems.append(Problem(tag.line, message, hint))

    def document(self, spec: Tag) -> Tag:
        roots = [each for each in self._workflows.values() if _get(each, "root").lower() == "true"]
        if len(roots) != 1:
            self._report(spec, f"{len(roots)} workflows are the root", 'give one root="true"')
            return spec
        root, name = roots[0], _get(roots[0], "name")
        workflows = [self._workflow(each) for each in _find(spec, "workflow")]
        call = _tag(
            root,
            "call",
            *(_tag(root, "parameter", variable=port) for port in _ports(root, "input")),
            *(_tag(root, "result", variable=port) for port in _ports(root, "output")),
            workflow=name,
        )
        parts = *workflows, *self._stand_ins.values(), _tag(root, "composition", call)
        return _tag(spec, "dscl", self._variables(root), *parts, name=name)

    def _variables(self, workflow: Tag, *more: str) -> Tag:
        declared = {name: _tag(workflow, "variable", name=name) for name in more}
        for way in "outputPort", "inputPort":
            for port in _find(workflow, "workflowInterface", way):
                name, default = _get(port, "name"), _get(port, "default")
                value = _tag(port, "value", text=default, type=_get(port, "type") or "json")
                declared[name] = _tag(
                    port, "variable", *[value] * bool(default or _get(port, "type")), name=name
                )
        return _tag(workflow, "variables", *declared.values())

    def _workflow(self, workflow: Tag) -> Tag:
        name, handlers = _get(workflow, "name"), _find(workflow, "workflowBody", "ExceptionHandler")
        operation = name
        if tasks := _find(workflow, "workflowBody", "TaskComponent"):
            service, operation = (
                "".join(part.text.strip() for part in _find(tasks[0], field)[:1])
                for field in ("serviceName", "operationName")
            )
            parts = self._primitive(workflow, tasks[0], name, service, operation)
        else:
            parts = self._graph(workflow, name)
        for term in (inner for handler in handlers for inner in _walk(handler)):
            if (
                term.name.lower() == "alternative"
                and (target := term.text.strip()) not in self._workflows
            ):
                # It is a service, which gets the same operation and inputs.
                term.text = stand_in = name + STAND_IN + target
                same = self._primitive(workflow, term, stand_in, target, operation)
                self._stand_ins[stand_in] = _tag(term, "workflow", *same, name=stand_in)
        return _tag(workflow, "workflow", *parts, *handlers, name=name)

    def _primitive(
        self, workflow: Tag, task: Tag, name: str, service: str, operation: str
    ) -> list[Tag]:
        outputs = _ports(workflow, "output")
        many = outputs[1:] and outputs
        invoke = _tag(
            task,
            "invoke",
            *(_tag(task, "parameter", variable=port) for port in _ports(workflow, "input")),
            *(_tag(task, "result", variable=port) for port in (["the reply"] if many else outputs)),
            activityID=name,
            service=service,
            operation=operation,
        )
        fields = (
            _tag(task, "assign", text=f"`the reply`.`{port}`", variable=port) for port in many
        )
        variables = self._variables(workflow, *["the reply"] * bool(many))
        return [variables, _tag(task, "composition", invoke, *fields)]

    def _graph(self, workflow: Tag, name: str) -> list[Tag]:
        instances = {
            _get(each, "id"): each for each in _find(workflow, "workflowBody", "workflowInstance")
        }
        inner = {
            i: self._workflows.get(_get(each, "workflow"), each) for i, each in instances.items()
        }
        sources = {f"{i}.{port}": i for i, each in inner.items() for port in _ports(each, "output")}
        sources |= dict.fromkeys(_ports(workflow, "input"), "")
        sinks = {
            f"{i}.{port}": (i, port) for i, each in inner.items() for port in _ports(each, "input")
        }
        sinks |= {port: ("", port) for port in _ports(workflow, "output")}
        feeds: dict[str, list[tuple[Tag, str, str]]] = {key: [] for key in ["", *instances]}
        for channel in _find(workflow, "workflowBody", "dataChannel"):
            start, end = (_get(channel, way).removeprefix("this.") for way in ("from", "to"))
            for port, known in (start, sources), (end, sinks):
                if port not in known:
                    hint = suggest(port, known, f"use one of {', '.join(known) or 'no ports'}")
                    self._report(channel, f"no port named {port!r} can be at that end", hint)
            if start in sources and end in sinks:
                feeds[sinks[end][0]].append((channel, start, sinks[end][1]))
        fed = {(i, port) for i in feeds for _, _, port in feeds[i]}
        for i, each in inner.items():
            for tag in _find(each, "workflowInterface", "inputPort"):
                if (i, _get(tag, "name")) not in fed and not _get(tag, "default"):
                    message = f"nothing feeds the port {i}.{_get(tag, 'name')}"
                    self._report(instances[i], message, "add a <dataChannel>, or give it a default")
        calls = [
            _tag(
                each,
                "call",
                *(
                    _tag(channel, "parameter", name=port, variable=start)
                    for channel, start, port in feeds[i]
                ),
                *(
                    _tag(each, "result", variable=f"{i}.{port}", from_=port)
                    for port in _ports(inner[i], "output")
                ),
                activityID=f"{name}/{i}",
                workflow=_get(each, "workflow"),
                after=" ".join(
                    sorted({f"`{name}/{sources[s]}`" for _, s, _ in feeds[i] if sources[s]})
                ),
            )
            for i, each in instances.items()
        ]
        ends = (_tag(c, "assign", text=f"`{start}`", variable=port) for c, start, port in feeds[""])
        variables = self._variables(workflow, *(port for port, i in sources.items() if i))
        return [variables, _tag(workflow, "composition", _tag(workflow, "parallel", *calls), *ends)]
