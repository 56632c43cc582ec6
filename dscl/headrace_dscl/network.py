"""Compiles a document into a `Network`: its checked elements, with an id for every step.

A step is an activity or a stage. The engine stores a step's state under its id, so the id must
survive edits elsewhere in the document. It is the `activityID` if the author gave one. Otherwise it
is the step's `label()`, prefixed by the enclosing workflow or pipeline, with `#2`, `#3` and so on
for repeats. Two stateful steps may not have the same label, because reordering them would swap
their state.

The rest of `Network` answers questions about the document, such as which streams a step can write.
The digests at the end of the module tell the engine what has changed between two versions of a
document.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property

from msgspec.structs import replace

from headrace_dscl import markup, workflowspec
from headrace_dscl.canonical import canonical_text
from headrace_dscl.checks import check
from headrace_dscl.declare import Children, Element, Vocabulary, slots, within
from headrace_dscl.elements.activities import Activity, Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.document import Channel, Composition, Document, Flow, Stream
from headrace_dscl.elements.handlers import Alternative, Compensate
from headrace_dscl.elements.stages import Stage
from headrace_dscl.elements.warehouse import View
from headrace_dscl.errors import DocumentError, Problem
from headrace_dscl.reader import Reader
from headrace_dscl.recovery import check_recovery, pipelines_after


class Network:
    """A compiled document. Runs share it, so it must not be changed after construction."""

    def __init__(self, source: bytes, file: str, vocabulary: Vocabulary) -> None:
        """Compile a document, or raise `DocumentError` with all its problems."""
        root = markup.parse(source, file)
        if root.name.lower() == "workflowspec":
            root = workflowspec.translate(root, file)
            source = markup.render(root)
        if root.name.lower() != "dscl":
            problem = Problem(root.line, f"the outermost element is <{root.name}>", "use <dscl>")
            raise DocumentError(file, [problem])
        reader = Reader(vocabulary)
        document = reader.read(root, Document)
        self.source = source
        self.file = file
        self.digest = digest(source)
        self.document = document
        self.name = document.name or file.rpartition("/")[2].removesuffix(".xml")
        self.workflow = ""
        """The workflow that this network is rooted at, or "" for the whole document."""
        self.document_name = self.name
        """The document's name. It differs from `name` in a network that is rooted at a workflow."""
        self.workflows = {workflow.name: workflow for workflow in document.workflows}
        self.streams = {stream.name: stream for stream in within(document, Stream)}
        self.channels = {channel.name: channel.url for channel in within(document, Channel)}
        self.steps: dict[str, Step] = {}
        self._rooted: dict[str, Network] = {}
        self.problems = reader.problems
        self._name_steps()
        self.problems += [
            Problem(part.line, error.message, error.hint)
            for part in document.walk()
            for error in part.link(self)
        ]
        problems = [*self.problems, *check(document), *check_recovery(document, self.reach)]
        if problems:
            raise DocumentError(file, problems)

    def _name_steps(self) -> None:
        """Give each step an id, and fill `steps`."""
        taken: dict[str, Step] = {}
        for step in within(self.document, Step):
            if step.id and (first := taken.setdefault(step.id, step)) is not step:
                message = f"the activityID {step.id!r} is also on line {first.line}"
                self.problems.append(Problem(step.line, message, "give each its own"))
        repeats: Counter[str] = Counter()

        def name(step: Step, prefix: str) -> None:
            label = prefix + step.label()
            if not step.id and step.keeps_state and label in taken:
                message = f"this <{step.xml_name()}> and the one on line {taken[label].line} would share their state"
                self.problems.append(Problem(step.line, message, "give one an activityID"))
            while not step.id:
                repeats[label] += 1
                candidate = label if repeats[label] == 1 else f"{label}#{repeats[label]}"
                if taken.setdefault(candidate, step) is step:
                    step.id = candidate
            self.steps[step.id] = step
            for inner in step.steps():
                name(inner, f"{step.id}/" if isinstance(step, Pipeline) else prefix)
            if isinstance(step, Activity) and step.compensation:
                name(step.compensation, f"{step.id}/")

        flows: list[tuple[str, Flow]] = [("", self.document)]
        flows += [(f"{workflow.name}/", workflow) for workflow in self.document.workflows]
        for prefix, flow in flows:
            # A workflow is no step, so its composition takes over its handlers and conditions.
            flow.composition.handlers += flow.handlers
            flow.composition.requirements += flow.requirements
            flow.composition.explanations += flow.explanations
            flow.handlers = flow.requirements = flow.explanations = ()
            name(flow.composition, prefix)

    @property
    def activities(self) -> list[Step]:
        """The steps that users see. A composition is left out, as it stands for its whole workflow."""
        return [step for step in self.steps.values() if not isinstance(step, Composition)]

    def rooted(self, workflow: str) -> Network:
        """Return the network whose root is this workflow, for the runs that `<start>` creates."""
        if workflow not in self._rooted:
            flow = self.workflows[workflow]
            inner = copy(self)
            for name in [n for n in vars(inner) if hasattr(Network, n)]:
                delattr(inner, name)  # A cached property describes the whole document.
            inner.workflow = workflow
            inner.name = f"{self.document_name}.{workflow}"
            inner.document = replace(
                self.document, variables=flow.variables, composition=flow.composition
            )
            inner.steps = {p.id: p for p in self.reach(flow.composition) if isinstance(p, Step)}
            self._rooted[workflow] = inner
        return self._rooted[workflow]

    def reach(self, element: Element, started: bool = True) -> Iterator[Element]:
        """Yield an element, its descendants, and the contents of every workflow that they can run.

        With `started=False`, leave out the workflows that a stage starts as separate runs.
        """
        roots = [element]
        for root in roots:
            for part in root.walk():
                yield part
                name = referenced_workflow(part)
                if name not in self.workflows or (isinstance(part, Stage) and not started):
                    continue
                if self.workflows[name].composition not in roots:
                    roots.append(self.workflows[name].composition)

    @property
    def names(self) -> list[str]:
        """The names that runs of this document can have: its own, and one for each workflow."""
        return [self.document_name, *(f"{self.document_name}.{name}" for name in self.workflows)]

    def can_roll_back(self, checkpoint: str) -> bool:
        """Whether a rollback to this checkpoint would go back over no pipeline."""
        return not pipelines_after(checkpoint, self.document, self.reach)

    def destinations(self, channels: Iterable[str]) -> tuple[str, ...]:
        """Return the delivery key of each channel.

        The key of an operator's channel is its name. That of the document's own is its name and
        URL.
        """
        return tuple(
            f"{name}\n{self.channels[name]}" if name in self.channels else name for name in channels
        )

    @cached_property
    def channels_named(self) -> list[tuple[int, str]]:
        """The line and the name of each channel that the document sends to."""
        named = ((p.line, getattr(p, "to", "")) for p in self.document.walk())
        return [(line, name) for line, to in named if isinstance(to, tuple) for name in to]

    @cached_property
    def sagas(self) -> set[str]:
        """The ids of the activities whose handlers may compensate."""
        steps = self.steps.values()
        return {s.id for s in steps if any(any(within(h, Compensate)) for h in s.handlers)}

    @cached_property
    def alerts(self) -> set[str]:
        """The ids of the steps that raise alerts."""
        return {name for name, step in self.steps.items() if step.raises_alerts}

    @cached_property
    def output_streams(self) -> dict[str, set[str]]:
        """The streams that each step can write to, by step id. Steps that write none are left out."""
        if not any(step.streams_written() for step in self.steps.values()):
            return {}
        found = {
            step.id: {
                name
                for part in self.reach(step)
                if isinstance(part, Step)
                for name in part.streams_written()
            }
            for step in self.steps.values()
        }
        return {key: streams for key, streams in found.items() if streams}

    @cached_property
    def pipelines(self) -> list[Pipeline]:
        """The pipelines that a run can reach."""
        return [
            part for part in self.reach(self.document.composition) if isinstance(part, Pipeline)
        ]

    @cached_property
    def views(self) -> dict[str, str]:
        """The SQL of each view, by name."""
        return {view.name: view.sql for view in within(self.document, View)}

    @property
    def queries_warehouse(self) -> bool:
        """Whether a run may need the warehouse."""
        return bool(self.views) or any(step.queries_warehouse for step in self.steps.values())

    def leading_to(self, pipelines: list[Pipeline]) -> set[str]:
        """Return the ids of the steps that can run one of these pipelines."""
        wanted = set(pipelines)
        return {name for name, step in self.steps.items() if wanted & self._reached[step]}

    @cached_property
    def _reached(self) -> dict[Step, set[Element]]:
        return {step: set(self.reach(step)) for step in self.steps.values()}

    def elements[E: Element](self, kind: type[E]) -> list[E]:
        """Return the document's elements of one class, without walking it anew."""
        return [part for part in self._elements if isinstance(part, kind)]

    @cached_property
    def _elements(self) -> list[Element]:
        return list(self.document.walk())

    @cached_property
    def urls(self) -> list[tuple[int, str]]:
        """The line and the text of each URL that is written out in the document."""
        names = "factory_gsh", "instance_gsh", "target", "url"
        found = ((p.line, getattr(p, name, "")) for p in self.document.walk() for name in names)
        return [(line, text) for line, text in found if isinstance(text, str) and "://" in text]

    @property
    def services(self) -> set[str]:
        """The logical services that a run can call, apart from those that only alternatives name."""
        steps = (p for p in self.reach(self.document.composition) if isinstance(p, Step))
        names = {
            getattr(step, "service", "")
            for step in steps
            if workflowspec.ALTERNATIVE_MARK not in step.id
        }
        return names - {""}


def referenced_workflow(element: Element) -> str:
    """Return the name of the workflow that an element runs, or "".

    The target of an `<alternative>` is returned even if it turns out to be a service.
    """
    if isinstance(element, Alternative):
        return element.target
    return getattr(element, "workflow", "")


def digest(source: bytes) -> str:
    """Return the hash that identifies a document's exact bytes."""
    return hashlib.sha256(source).hexdigest()[:32]


def fingerprint(element: Element, leaving_out: tuple[str, ...] = ()) -> str:
    """Return a hash of an element's content that ignores XML layout and the fields `leaving_out`.

    Fields that have their default are skipped, so declaring a new attribute changes no stored hash.
    """

    def content(part: object) -> object:
        if isinstance(part, tuple):
            return [content(item) for item in part]
        if not isinstance(part, Element):
            return part
        fields = []
        for slot in slots(type(part)):
            value = getattr(part, slot.field)
            if slot.field in leaving_out or value == slot.default:
                continue
            if isinstance(slot.source, Children):
                value = content(value)
            fields.append((slot.field, value))
        return part.xml_name(), fields

    return hashlib.sha256(canonical_text(content(element)).encode()).hexdigest()[:16]


def layout_digest(step: Step) -> str:
    """Return a hash that two steps share if one can continue from the other's state."""
    return digest(canonical_text(step.state_layout()).encode())
