"""From a pipeline's stages to the operators that run them."""

from collections.abc import Sequence
from functools import partial

from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import Emit, InvokeStage, Stage, StageCondition, StageParallel
from headrace_dscl.network import layout_digest
from headrace_engine.stages import SqlStage, StatefulStage
from headrace_engine.streaming.constraint_operator import Requiring
from headrace_engine.streaming.guards import Guards
from headrace_engine.streaming.invoke_operator import Calling
from headrace_engine.streaming.keyed_state import StageState
from headrace_engine.streaming.observer_operator import Watching
from headrace_engine.streaming.routing import Copying, Emitting, Grouping, Operator
from headrace_engine.streaming.sql_operator import Fused
from headrace_engine.streaming.stateful_operator import Stateful
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.subworkflows import Execute


class OperatorChain:
    def __init__(self, context: Context, owner: str, execute: Execute, partitions: int) -> None:
        self._partitions = partitions
        self._context, self._owner, self._execute = context, owner, execute
        self._reshaped: frozenset[str] = frozenset()
        self.stateful: list[Stateful] = []

    def chain(self, stages: Sequence[Stage], groups: tuple[Stage, ...] = ()) -> list[Operator]:
        operators: list[Operator] = []
        for stage in stages:
            counts = self._context.run.history.counters(stage.id).rows
            streak = counts.streak if counts else 0
            guards = partial(Guards, stage, groups, self._reshaped, streak, self._execute)
            inner = [] if stage.requirements else operators
            self._add(stage, guards(), groups, inner)
            if stage.requirements:
                operators.append(Requiring(inner[0], guards(), guards()))
            if isinstance(stage, StatefulStage) or (
                isinstance(stage, InvokeStage) and stage.each != "row"
            ):
                self._reshaped |= {group.id for group in groups}
        return operators

    def _add(
        self, stage: Stage, guards: Guards, groups: tuple[Stage, ...], operators: list[Operator]
    ) -> None:
        if isinstance(stage, SqlStage):
            if not (operators and isinstance(fused := operators[-1], Fused)):
                operators.append(fused := Fused())
            fused.stages.append((stage.fragment(), guards))
        elif isinstance(stage, StatefulStage) and stage.only_watches and not guards.levels:
            if not (operators and isinstance(watching := operators[-1], Watching)):
                operators.append(watching := Watching())
            watching.stages.append(self._stateful(stage, guards))
        else:
            operators.append(self._operator(stage, guards, groups))

    def state(self, step: Step) -> StageState:
        return StageState(self._context.run.engine, keyed_state_owner(step, self._owner))

    def _stateful(self, stage: StatefulStage, guards: Guards) -> Stateful:
        self.stateful.append(Stateful(stage, guards, self.state(stage), self._partitions))
        return self.stateful[-1]

    def _operator(self, stage: Stage, guards: Guards, groups: tuple[Stage, ...]) -> Operator:
        inner = (*groups, stage)
        children = [child for child in stage.steps() if isinstance(child, Stage)]
        match stage:
            case StatefulStage():
                return self._stateful(stage, guards)
            case InvokeStage():
                return Calling(stage, guards)
            case Emit():
                return Emitting(stage.id, stage.to, self.state(stage))
            case StageParallel():
                return Copying(stage.id, [self.chain([child], inner) for child in children])
            case StageCondition():
                arms = [
                    *(when.stages for when in stage.branches),
                    stage.otherwise.stages if stage.otherwise else (),
                ]
                return Grouping(guards, [self.chain(arm, inner) for arm in arms])
        return Grouping(guards, [self.chain(children, inner)])


def keyed_state_owner(step: Step, pipeline_owner: str) -> str:
    # A stage may have stored rows of its other stream before it has taken any of its own, and
    # a change to it is then no conflict.
    reads = isinstance(step, Stage) and step.streams_read()
    layout = layout_digest(step) if reads else ""
    return f"{pipeline_owner}{step.id}\n{layout}"
