"""Builds the operators that execute a pipeline's stages.

Most stages get an operator of their own. Adjacent SQL stages share one, and so do adjacent stages
that only observe their rows. The operator of a group (a sequence, a condition or a parallel stage)
holds a list of operators for each of its branches.
"""

from collections.abc import Sequence

from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.elements.stages import Emit, InvokeStage, Stage, StageCondition, StageParallel
from headrace_dscl.network import layout_digest
from headrace_engine.stages import SqlStage, StatefulStage
from headrace_engine.streaming.constraint_operator import ConstraintOperator
from headrace_engine.streaming.invoke_operator import InvokeOperator
from headrace_engine.streaming.keyed_state import KeyedState
from headrace_engine.streaming.observer_operator import ObserverOperator
from headrace_engine.streaming.routing import (
    EmitOperator,
    GroupOperator,
    MarkingOperator,
    Operator,
    ParallelOperator,
)
from headrace_engine.streaming.sql_operator import SqlOperator
from headrace_engine.streaming.stage_handlers import StageHandlers
from headrace_engine.streaming.stateful_operator import StatefulOperator
from headrace_engine.workflow.context import Context

_Groups = tuple[Stage, ...]
"""The groups around a stage, outermost first."""


class OperatorChain:
    """The operators of one pipeline."""

    def __init__(self, pipeline: Pipeline, context: Context, owner: str, partitions: int) -> None:
        """`owner` names the pipeline's state, and `partitions` is what its stream declares."""
        self._run = context.run
        self._owner = owner
        self._partitions = partitions
        self._reshaped_groups: frozenset[str] = frozenset()
        """The groups in which some stage so far may have made new rows."""
        self.stateful: list[StatefulOperator] = []
        """All stateful operators, at any depth."""
        self.stages_of: dict[int, list[Stage]] = {}
        """By the index of an outermost operator: the outermost stages that it executes."""
        self.operators = self._build(pipeline.stages, (), self.stages_of)
        """The outermost operators, in order."""
        if pipeline.to:
            self.operators.append(EmitOperator(None, pipeline.to, self._state(pipeline)))

    @property
    def partition_counts(self) -> dict[str, int]:
        """By stage: how many partitions it has, if it has several."""
        return {
            operator.stage.id: operator.partitions.count
            for operator in self.stateful
            if operator.partitions
        }

    def rebuild(self, index: int) -> None:
        """Replace an outermost operator with one that knows only what has been committed."""
        self._reshaped_groups = frozenset()
        (self.operators[index],) = self._build(self.stages_of[index], ())
        self.stateful = list({each.stage.id: each for each in self.stateful}.values())

    def _build(
        self,
        stages: Sequence[Stage],
        groups: _Groups,
        stages_of: dict[int, list[Stage]] | None = None,
    ) -> list[Operator]:
        operators: list[Operator] = []
        for stage in stages:
            if stage.requirements:
                operators.append(self._constrained(stage, groups))
            else:
                self._append(stage, groups, operators)
            if stages_of is not None:
                stages_of.setdefault(len(operators) - 1, []).append(stage)
            calls_by_batch = isinstance(stage, InvokeStage) and stage.each != "row"
            if calls_by_batch or isinstance(stage, StatefulStage):
                self._reshaped_groups |= {group.id for group in groups}
        return operators

    def _constrained(self, stage: Stage, groups: _Groups) -> Operator:
        alone: list[Operator] = []
        self._append(stage, groups, alone)
        before = self._handlers(stage, groups)
        after = self._handlers(stage, groups)
        return ConstraintOperator(alone[0], before, after)

    def _append(self, stage: Stage, groups: _Groups, operators: list[Operator]) -> None:
        """Add a stage to the last of the operators if they can be fused, or else add an operator."""
        handlers = self._handlers(stage, groups)
        last = operators[-1] if operators else None
        if isinstance(stage, SqlStage):
            if not isinstance(last, SqlOperator):
                last = SqlOperator()
                operators.append(last)
            last.add(stage.fragment(), handlers)
        elif isinstance(stage, StatefulStage) and stage.only_watches and not handlers.levels:
            if not isinstance(last, ObserverOperator):
                last = ObserverOperator()
                operators.append(last)
            last.add(self._stateful(stage, handlers))
        else:
            operators.append(self._operator(stage, handlers, groups))

    def _operator(self, stage: Stage, handlers: StageHandlers, groups: _Groups) -> Operator:
        inner = (*groups, stage)
        children = [child for child in stage.steps() if isinstance(child, Stage)]
        match stage:
            case StatefulStage():
                stateful = self._stateful(stage, handlers)
                return stateful if stage.marks_absence else MarkingOperator(stateful)
            case InvokeStage():
                return InvokeOperator(stage, handlers)
            case Emit():
                return EmitOperator(stage.id, stage.to, self._state(stage))
            case StageParallel():
                branches = [self._build([child], inner) for child in children]
                return ParallelOperator(stage.id, branches)
            case StageCondition():
                branches = [self._build(when.stages, inner) for when in stage.branches]
                otherwise = self._build(stage.otherwise.stages if stage.otherwise else (), inner)
                return GroupOperator(handlers, [*branches, otherwise])
        return GroupOperator(handlers, [self._build(children, inner)])

    def _stateful(self, stage: StatefulStage, handlers: StageHandlers) -> StatefulOperator:
        operator = StatefulOperator(stage, handlers, self._state(stage), self._partitions)
        self.stateful.append(operator)
        return operator

    def _handlers(self, stage: Stage, groups: _Groups) -> StageHandlers:
        counts = self._run.history.counters(stage.id).rows
        streak = counts.streak if counts else 0
        return StageHandlers(stage, groups, self._reshaped_groups, streak)

    def _state(self, step: Step) -> KeyedState:
        return KeyedState(self._run.engine, keyed_state_owner(step, self._owner))


def keyed_state_owner(step: Step, pipeline_owner: str) -> str:
    """Return the name under which a step's keyed state is stored."""
    # A stage may have stored rows of its side input before it has taken any of its own. A change to
    # the stage is then no conflict, so the layout is part of the name and the stage starts afresh.
    has_side_input = isinstance(step, Stage) and step.streams_read()
    layout = layout_digest(step) if has_side_input else ""
    return f"{pipeline_owner}{step.id}\n{layout}"
