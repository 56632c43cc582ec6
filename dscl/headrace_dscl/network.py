"""A checked document as a network of named steps."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property

from msgspec.structs import replace

from headrace_dscl import markup, workflowspec
from headrace_dscl.canonical import spelled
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
    def __init__(self, source: bytes, file: str, members: Vocabulary) -> None:
        """Compile a document, or raise `DocumentError` with all its problems."""
        root = markup.parse(source, file)
        if root.name.lower() == "workflowspec":
            root = workflowspec.translate(root, file)
            source = markup.render(root)
        if root.name.lower() != "dscl":
            problem = Problem(root.line, f"the outermost element is <{root.name}>", "use <dscl>")
            raise DocumentError(file, [problem])
        reader = Reader(members)
        self.source, self.file, self.digest = source, file, digest(source)
        self.document = document = reader.read(root, Document)
        self.name = document.name or file.rpartition("/")[2].removesuffix(".xml")
        self.workflow, self.family = "", self.name
        """The name of the document, where `name` is that of a workflow in it."""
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
        if problems := [*self.problems, *check(document), *check_recovery(document, self.reach)]:
            raise DocumentError(file, problems)

    def _name_steps(self) -> None:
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
            flow.composition.handlers += flow.handlers
            flow.composition.requirements += flow.requirements
            flow.composition.explanations += flow.explanations
            flow.handlers = flow.requirements = flow.explanations = ()
            name(flow.composition, prefix)

    @property
    def activities(self) -> list[Step]:
        """The steps that users are shown: a composition stands for its document or workflow."""
        return [step for step in self.steps.values() if not isinstance(step, Composition)]

    def rooted(self, workflow: str) -> "Network":
        """The network of the runs that `<start>` makes of a workflow."""
        if workflow not in self._rooted:
            flow, inner = self.workflows[workflow], copy(self)
            for name in [n for n in vars(inner) if hasattr(Network, n)]:
                delattr(inner, name)  # What is cached is about the whole.
            inner.workflow, inner.name = workflow, f"{self.family}.{workflow}"
            inner.document = replace(
                self.document, variables=flow.variables, composition=flow.composition
            )
            inner.steps = {p.id: p for p in self.reach(flow.composition) if isinstance(p, Step)}
            self._rooted[workflow] = inner
        return self._rooted[workflow]

    def reach(self, element: Element, started: bool = True) -> Iterator[Element]:
        """An element, what it holds, and the same for each workflow that it can run, or have `started`."""
        roots = [element]
        for root in roots:
            for part in root.walk():
                yield part
                name = (
                    part.target if isinstance(part, Alternative) else getattr(part, "workflow", "")
                )
                if (
                    name in self.workflows
                    and (started or not isinstance(part, Stage))
                    and self.workflows[name].composition not in roots
                ):
                    roots.append(self.workflows[name].composition)

    @property
    def names(self) -> list[str]:
        """Those that the document's runs can have."""
        return [self.family, *(f"{self.family}.{name}" for name in self.workflows)]

    def can_roll_back(self, checkpoint: str) -> bool:
        return not pipelines_after(checkpoint, self.document, self.reach)

    def destinations(self, channels: Iterable[str]) -> tuple[str, ...]:
        """A channel of the operator's goes by its name, and the document's own by its name and URL."""
        return tuple(
            f"{name}\n{self.channels[name]}" if name in self.channels else name for name in channels
        )

    @cached_property
    def channels_named(self) -> list[tuple[int, str]]:
        """Each with its line."""
        named = ((p.line, getattr(p, "to", "")) for p in self.document.walk())
        return [(line, name) for line, to in named if isinstance(to, tuple) for name in to]

    @cached_property
    def sagas(self) -> set[str]:
        """The ids of the activities whose handlers may compensate."""
        steps = self.steps.values()
        return {s.id for s in steps if any(any(within(h, Compensate)) for h in s.handlers)}

    @cached_property
    def alerts(self) -> set[str]:
        """The ids of the steps that raise any."""
        return {name for name, step in self.steps.items() if step.raises_alerts}

    @cached_property
    def feeds(self) -> dict[str, set[str]]:
        """The streams that a step can write to, by id; steps that write none are left out."""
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
        """Those that a run can reach."""
        return [
            part for part in self.reach(self.document.composition) if isinstance(part, Pipeline)
        ]

    @cached_property
    def views(self) -> dict[str, str]:
        return {view.name: view.sql for view in within(self.document, View)}

    @property
    def asks(self) -> bool:
        """Whether a run may need the warehouse."""
        return bool(self.views) or any(step.asks for step in self.steps.values())

    def leading_to(self, pipelines: list[Pipeline]) -> set[str]:
        """The ids of the steps that can run one of those."""
        return {
            name
            for name, step in self.steps.items()
            if any(part in pipelines for part in self.reach(step))
        }

    @cached_property
    def urls(self) -> list[tuple[int, str]]:
        """The URLs that it names outright, each with its line."""
        names = "factory_gsh", "instance_gsh", "target", "url"
        found = ((p.line, getattr(p, name, "")) for p in self.document.walk() for name in names)
        return [(line, text) for line, text in found if isinstance(text, str) and "://" in text]

    @property
    def services(self) -> set[str]:
        """The logical services that a run can call, apart from those that only alternatives name."""
        steps = (p for p in self.reach(self.document.composition) if isinstance(p, Step))
        return {getattr(s, "service", "") for s in steps if workflowspec.STAND_IN not in s.id} - {
            ""
        }


def digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:32]


def fingerprint(element: Element, leaving_out: tuple[str, ...] = ()) -> str:
    """The same for elements that say the same, whatever their layout, apart from those fields."""

    def said(part: object) -> object:
        if isinstance(part, tuple):
            return [said(item) for item in part]
        if not isinstance(part, Element):
            return part
        return part.xml_name(), [
            (slot.field, said(value) if isinstance(slot.source, Children) else value)
            for slot in slots(type(part))
            if slot.field not in leaving_out
            and (value := getattr(part, slot.field)) != slot.default
        ]

    return hashlib.sha256(spelled(said(element)).encode()).hexdigest()[:16]


def layout_digest(step: Step) -> str:
    """The same for steps that can go on from each other's state."""
    return digest(spelled(step.state_layout()).encode())
