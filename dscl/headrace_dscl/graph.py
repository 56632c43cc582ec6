"""The activity network as a Mermaid flowchart."""

from collections.abc import Iterable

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

_Ends = list[tuple[str, str]]
"""Loose ends: the node that an arrow leaves, and the arrow's label."""


def mermaid(network: Network) -> str:
    chart = _Chart()
    ends = chart.step(network.document.composition, [(chart.node("start", '(["start"])'), "")])
    chart.join(ends, chart.node("finish", '(["finish"])'))
    for name, workflow in network.workflows.items():
        entry = chart.node(("workflow", name), f"([{_label('workflow ' + name)}])")
        chart.step(workflow.composition, [(entry, "")])
    for step in network.steps.values():
        targets = [(a.target, "alternative") for h in step.handlers for a in within(h, Alternative)]
        for name, why in [
            *targets,
            *([(step.workflow, step.xml_name())] if hasattr(step, "workflow") else []),
        ]:
            key = ("workflow" if name in network.workflows else "service", name)
            chart.dotted(chart.box(step), chart.node(key, f"[/{_label(name)}/]"), why)
    return "\n".join(["flowchart TD", *(f"  {line}" for line in dict.fromkeys(chart.lines))]) + "\n"


def _label(text: str) -> str:
    """Text in quotes, with all that Mermaid or HTML would act on as entity codes."""
    return '"' + "".join(f"#{ord(c)};" if c in '"#<>&`|%$\\' else c for c in text) + '"'


class _Chart:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.ids: dict[object, str] = {}

    def node(self, key: object, drawing: str) -> str:
        if key not in self.ids:
            self.ids[key] = f"n{len(self.ids)}"
            self.lines.append(self.ids[key] + drawing)
        return self.ids[key]

    def box(self, step: Step) -> str:
        named = step.id if step.xml_name() in step.id else f"{step.xml_name()}: {step.id}"
        choosing = isinstance(step, Condition | StageCondition | Loop | Rules)
        return self.node(step, f"{{{_label(named)}}}" if choosing else f"[{_label(named)}]")

    def stream(self, name: str) -> str:
        return self.node(("stream", name), f"[({_label(name)})]")

    def join(self, ends: _Ends, to: str) -> None:
        self.lines += [
            f"{start} -->{f'|{_label(why)}|' if why else ''} {to}" for start, why in ends
        ]

    def dotted(self, start: str, to: str, why: str) -> None:
        self.lines.append(f"{start} -.->|{_label(why)}| {to}")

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
