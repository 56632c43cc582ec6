"""The activity network as nodes and edges, and as a Mermaid flowchart."""

from collections.abc import Iterable

from msgspec import Struct

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import (
    Condition,
    Loop,
    Parallel,
    Pipeline,
    Rule,
    Rules,
    Sequence,
)
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.handlers import Alternative
from headrace_dscl.elements.stages import StageCondition, StageParallel, StageSequence
from headrace_dscl.network import Network

_SHAPES = {"end": ("([", "])"), "stream": ("[(", ")]"), "service": ("[/", "/]")}
_SHAPES |= dict.fromkeys(["condition", "loop", "rules"], ("{", "}"))
_Ends = list[tuple[str, str]]
"""Loose ends: the node that an arrow leaves, and the arrow's label."""


class Node(Struct):
    key: str
    name: str
    kind: str
    is_step: bool = False


class Edge(Struct, frozen=True):
    start: str
    end: str
    label: str
    aside: bool
    """It is no flow of control."""


class Chart(Struct):
    nodes: list[Node]
    edges: list[Edge]


def chart(network: Network) -> Chart:
    drawn = _Drawing()
    ends = drawn.step(network.document.composition, [(drawn.node("start", "end"), "")])
    drawn.join(ends, drawn.node("finish", "end"))
    for name, workflow in network.workflows.items():
        if name != network.workflow and workflow.composition.id in network.steps:
            drawn.step(workflow.composition, [(drawn.node(f"workflow {name}", "end"), "")])
    for step in network.steps.values():
        named = [step, *(term for handler in step.handlers for term in handler.walk())]
        for part in named:
            name = part.target if isinstance(part, Alternative) else getattr(part, "workflow", "")
            if name:
                target = (
                    (f"workflow {name}", "end") if name in network.workflows else (name, "service")
                )
                drawn.dotted(drawn.box(step), drawn.node(*target), part.xml_name())
    return Chart(list(drawn.nodes.values()), list(drawn.edges))


def mermaid(network: Network) -> str:
    drawn, lines = chart(network), ["flowchart TD"]
    for node in drawn.nodes:
        named = (
            f"{node.kind}: {node.name}"
            if node.is_step and node.kind not in node.name
            else node.name
        )
        before, after = _SHAPES.get(node.kind, ("[", "]"))
        lines.append(f"  {node.key}{before}{_label(named)}{after}")
    for edge in drawn.edges:
        label = f"|{_label(edge.label)}|" if edge.label else ""
        lines.append(f"  {edge.start} {'-.->' if edge.aside else '-->'}{label} {edge.end}")
    return "\n".join(lines) + "\n"


def _label(text: str) -> str:
    """Text in quotes, with all that Mermaid or HTML would act on as entity codes."""
    return '"' + "".join(f"#{ord(c)};" if c in '"#<>&`|%$\\' else c for c in text) + '"'


class _Drawing:
    def __init__(self) -> None:
        self.nodes: dict[tuple[str, str], Node] = {}
        self.edges: dict[Edge, None] = {}

    def node(self, name: str, kind: str, is_step: bool = False) -> str:
        return self.nodes.setdefault(
            (name, kind), Node(f"n{len(self.nodes)}", name, kind, is_step)
        ).key

    def box(self, step: Step) -> str:
        return self.node(step.id, step.xml_name(), True)

    def stream(self, name: str) -> str:
        return self.node(name, "stream")

    def join(self, ends: _Ends, to: str) -> None:
        self.edges |= {Edge(start, to, why, False): None for start, why in ends}

    def dotted(self, start: str, to: str, why: str) -> None:
        self.edges[Edge(start, to, why, True)] = None

    def chain(self, steps: Iterable[Step], ends: _Ends) -> _Ends:
        for step in steps:
            ends = self.step(step, ends)
        return ends

    def step(self, step: Step, ends: _Ends) -> _Ends:
        if isinstance(step, Sequence | StageSequence) and not (step.handlers or step.after):
            return self.chain(step.steps(), ends)
        box = self.box(step)
        self.join(ends, box)
        if undo := getattr(step, "compensation", None):
            self.dotted(box, self.box(undo), "to undo it")
            self.chain(undo.body, [(self.box(undo), "")])
        ends = self._inside(step, box)
        for name in step.streams_written():
            for start, _ in ends:
                self.dotted(start, self.stream(name), "writes")
        return ends

    def _inside(self, step: Step, box: str) -> _Ends:
        match step:
            case Condition() | StageCondition():
                arms = [(when.test.text, when) for when in step.branches]
                ends: _Ends = []
                for why, arm in [*arms, ("otherwise", step.otherwise)]:
                    inner = [part for part in arm.parts() if isinstance(part, Step)] if arm else []
                    ends += self.chain(inner, [(box, why)])
                return ends
            case Rules():
                rules = ((rule.test.text, rule.body) for rule in within(step, Rule))
                return [end for why, body in rules for end in self.chain(body, [(box, why)])] or [
                    (box, "")
                ]
            case Loop():
                why = f"while {step.test.text}" if step.test else f"each {step.item}"
                self.join(self.chain(step.body, [(box, why)]), box)
                return [(box, "done")]
            case Parallel() if step.body:
                exits = {c.id: self.step(c, [] if c.after else [(box, "")]) for c in step.body}
                for child in step.body:
                    for name in child.after:
                        self.join(exits[name], self.box(child))
                awaited = {name for child in step.body for name in child.after}
                return [end for name, ends in exits.items() if name not in awaited for end in ends]
            case StageParallel():
                for stage in step.stages:
                    self.step(stage, [(box, "copy")])
                return [(box, "")]
            case Pipeline():
                self.dotted(self.stream(step.source), box, "reads")
            case _:
                for name in step.streams_read():
                    self.dotted(self.stream(name), box, "reads")
        return self.chain(step.steps(), [(box, "")])
