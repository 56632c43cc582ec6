"""Checks that a new version of a document can go on from the state that its earlier runs have left.

A pipeline with `start="last-run"` keeps its offset and its state between runs, under its id (see
`streaming/inheritance.py`). So a version that only later runs will have, such as a scheduled
document's, can lose state or read a stream twice just as a change of a running document can.
"""

from collections.abc import Collection, Iterator

from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_dscl.network import Network, layout_digest
from headrace_engine.engine import Engine
from headrace_engine.runtime.change import (
    LossError,
    PartlyCommittedError,
    RereadError,
    discard_stage_state,
)
from headrace_engine.runtime.declarations import Declarations, reachable_pipelines
from headrace_engine.storage.keys import inherited_state_owner
from headrace_engine.streaming import cuts
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.context import Environment


def refuse_unfinishable_batch(
    environment: Environment, network: Network, reset: Collection[str] = ()
) -> None:
    """Raise `PartlyCommittedError` if a new run could not finish a batch that the last has begun."""
    for name, pipeline in reachable_pipelines(network, network.document.composition):
        inherited = environment.inheritance.children.get(inherited_state_owner(name, pipeline.id))
        if not (inherited and pipeline.start == "last-run"):
            continue
        if reason := cuts.inherited_refusal(inherited, pipeline, reset):
            raise PartlyCommittedError(reason)


class Succession:
    """The step from what a document has declared so far to its new version."""

    def __init__(
        self, engine: Engine, environment: Environment, before: Declarations, network: Network
    ) -> None:
        self._engine = engine
        self._environment = environment
        self._inheritance = environment.inheritance
        self._network = network
        self._written_before = set(before.writes)
        self._read_before = {
            source.state_owner: source
            for source in before.inherited_inputs
            if not source.is_other_side and self._has_run(source.state_owner)
        }
        self._pipelines = {
            inherited_state_owner(name, pipeline.id): pipeline
            for name, pipeline in reachable_pipelines(network, network.document.composition)
            if pipeline.start == "last-run"
        }
        """The new version's pipelines that inherit, by the owner of their state."""

    def check(self, reset: Collection[str], force: bool) -> None:
        """Raise `ConflictError`, unless `reset` and `force` consent to what follows."""
        reasons = [
            f"{reason} (apply it with --reset {step_id}, or give it a new activityID)"
            for step_id, reason in self.lost().items()
            if step_id not in reset
        ]
        if reasons:
            raise LossError("; ".join(reasons))
        refuse_unfinishable_batch(self._environment, self._network, reset)
        if not force and (pipeline := self._rereading(reset)):
            raise RereadError(pipeline)

    def lost(self) -> dict[str, str]:
        """Return, by the id of each step that cannot go on from its state, the reason in words."""
        found = {}
        for owner, pipeline in self._pipelines.items():
            if self._reads_another_stream(owner, pipeline):
                found[pipeline.id] = (
                    f"the pipeline {pipeline.id!r} has its offset in another stream than "
                    f"{pipeline.source!r}"
                )
                continue
            for stage in self._with_another_layout(owner, pipeline):
                found[stage.id] = f"the <{stage.xml_name()}> {stage.id!r} would lose its state"
        return found

    def _rereading(self, reset: Collection[str]) -> Pipeline | None:
        """Return a pipeline that would read again what has been read, and add to the same output."""
        dropped = self._read_before.keys() - self._pipelines.keys()
        abandoned = {self._read_before[owner].stream for owner in dropped}
        for owner, pipeline in self._pipelines.items():
            if self._has_run(owner):
                if pipeline.id in reset and not self._reads_another_stream(owner, pipeline):
                    return pipeline
            elif pipeline.source in abandoned and self._writes_as_before(pipeline):
                return pipeline
        return None

    def discards_state(self, reset: Collection[str]) -> bool:
        """Whether a reset of those steps concerns any inherited state."""
        return any(
            step.id in reset
            for owner, pipeline in self._pipelines.items()
            if self._has_run(owner)
            for step in within(pipeline, Step)
        )

    def reset(self, step_ids: Collection[str]) -> None:
        """Discard the inherited state of those steps, and resolve their alerts."""
        discarded = set()
        for owner, pipeline in self._pipelines.items():
            for step in within(pipeline, Step):
                if step.id in step_ids or pipeline.id in step_ids:
                    discard_stage_state(self._engine, self._environment, owner, step.id)
                    discarded.add(step.id)
            if pipeline.id in step_ids:
                self._inheritance.drop(owner)
        if retired := discarded & self._network.alerts:
            self._environment.alerts().retire(
                Retirement("", self._network.name, frozenset(retired))
            )

    def _has_run(self, owner: str) -> bool:
        return owner in self._inheritance.values

    def _reads_another_stream(self, owner: str, pipeline: Pipeline) -> bool:
        if not self._has_run(owner):
            return False
        # Format 1 did not record the stream with the offset. Then the catalog knows it.
        declared = self._read_before.get(owner)
        recorded = self._inheritance.child(owner).get(pipeline.id, str)
        return (recorded or (declared and declared.stream)) not in (None, pipeline.source)

    def _with_another_layout(self, owner: str, pipeline: Pipeline) -> Iterator[Step]:
        layouts = self._inheritance.child(owner)
        for stage in within(pipeline, Step):
            stored = layouts.get(stage.id, str)
            if stage is not pipeline and stored not in (None, layout_digest(stage)):
                yield stage

    def _writes_as_before(self, pipeline: Pipeline) -> bool:
        """A pipeline that writes no stream is there for its calls, which would be repeated."""
        outputs = self._network.output_streams.get(pipeline.id, ())
        return not outputs or not self._written_before.isdisjoint(outputs)
