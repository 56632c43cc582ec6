"""Draws a network as nodes and edges, for the console, and as a Mermaid flowchart."""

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
from headrace_dscl.elements.stages import StageCondition, StageParallel, StageSequence
from headrace_dscl.network import Network, referenced_workflow

_SHAPES = {"end": ("([", "])"), "stream": ("[(", ")]"), "service": ("[/", "/]")}
_SHAPES |= dict.fromkeys(["condition", "loop", "rules"], ("{", "}"))
_Ends = list[tuple[str, str]]
"""Edges that have no target yet, each as the key of its source node and its label."""


class Node(Struct):
    """A box in the chart: a step, a stream, a service, or where a workflow starts or finishes."""

    key: str
    name: str
    kind: str
    is_step: bool = False


class Edge(Struct, frozen=True):
    """An arrow from one node to another, by their keys."""

    start: str
    end: str
    label: str
    aside: bool
    """Whether the edge shows something other than control flow. It is then drawn dotted."""


class Chart(Struct):
    """A document's activity network as a graph."""

    nodes: list[Node]
    edges: list[Edge]


def chart(network: Network) -> Chart:
    """Return the graph of a network's root, and of the workflows in it."""
    drawn = _ChartBuilder()
    ends = drawn.step(network.document.composition, [(drawn.node("start", "end"), "")])
    drawn.join(ends, drawn.node("finish", "end"))
    for name, workflow in network.workflows.items():
        if name != network.workflow and workflow.composition.id in network.steps:
            drawn.step(workflow.composition, [(drawn.node(f"workflow {name}", "end"), "")])
    for step in network.steps.values():
        named = [step, *(term for handler in step.handlers for term in handler.walk())]
        for part in named:
            name = referenced_workflow(part)
            if not name:
                continue
            if name in network.workflows:
                drawn.dotted(
                    drawn.box(step), drawn.node(f"workflow {name}", "end"), part.xml_name()
                )
            else:
                drawn.dotted(drawn.box(step), drawn.node(name, "service"), part.xml_name())
    return Chart(list(drawn.nodes.values()), list(drawn.edges))


def mermaid(network: Network) -> str:
    """Return the source of a Mermaid flowchart of the network."""
    drawn = chart(network)
    lines = ["flowchart TD"]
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
        arrow = "-.->" if edge.aside else "-->"
        lines.append(f"  {edge.start} {arrow}{label} {edge.end}")
    return "\n".join(lines) + "\n"


def _label(text: str) -> str:
    """Quote text, and escape every character that Mermaid or HTML would interpret."""
    return '"' + "".join(f"#{ord(c)};" if c in '"#<>&`|%$\\' else c for c in text) + '"'


class _ChartBuilder:
    """Collects nodes and edges. Drawing a step takes the edges that enter it and returns those that
    leave.
    """

    def __init__(self) -> None:
        self.nodes: dict[tuple[str, str], Node] = {}
        self.edges: dict[Edge, None] = {}

    def node(self, name: str, kind: str, is_step: bool = False) -> str:
        """Return the key of a node, and add the node if it is new."""
        if (name, kind) not in self.nodes:
            self.nodes[name, kind] = Node(f"n{len(self.nodes)}", name, kind, is_step)
        return self.nodes[name, kind].key

    def box(self, step: Step) -> str:
        return self.node(step.id, step.xml_name(), True)

    def stream(self, name: str) -> str:
        return self.node(name, "stream")

    def join(self, ends: _Ends, to: str) -> None:
        """Connect open edges to a node."""
        self.edges |= {Edge(start, to, label, False): None for start, label in ends}

    def dotted(self, start: str, to: str, label: str) -> None:
        self.edges[Edge(start, to, label, True)] = None

    def chain(self, steps: Iterable[Step], ends: _Ends) -> _Ends:
        """Draw steps one after another."""
        for step in steps:
            ends = self.step(step, ends)
        return ends

    def step(self, step: Step, ends: _Ends) -> _Ends:
        """Draw a step with its contents, its compensation and the streams that it writes."""
        if isinstance(step, Sequence | StageSequence) and not (step.handlers or step.after):
            return self.chain(step.steps(), ends)
        box = self.box(step)
        self.join(ends, box)
        if compensation := getattr(step, "compensation", None):
            self.dotted(box, self.box(compensation), "to undo it")
            self.chain(compensation.body, [(self.box(compensation), "")])
        ends = self._inside(step, box)
        for name in step.streams_written():
            for start, _ in ends:
                self.dotted(start, self.stream(name), "writes")
        return ends

    def _inside(self, step: Step, box: str) -> _Ends:
        """Draw the contents of a step whose own node is `box`."""
        match step:
            case Condition() | StageCondition():
                arms = [(when.test.text, when) for when in step.branches]
                ends: _Ends = []
                for label, arm in [*arms, ("otherwise", step.otherwise)]:
                    inner = [part for part in arm.parts() if isinstance(part, Step)] if arm else []
                    ends += self.chain(inner, [(box, label)])
                return ends
            case Rules():
                ends = []
                for rule in within(step, Rule):
                    ends += self.chain(rule.body, [(box, rule.test.text)])
                return ends or [(box, "")]
            case Loop():
                label = f"while {step.test.text}" if step.test else f"each {step.item}"
                self.join(self.chain(step.body, [(box, label)]), box)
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
