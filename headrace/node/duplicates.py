"""Refuses to have an endless pipeline process an event twice, which would double its output.

There are two ways for that to happen: another run has the same pipeline going now, or an earlier
run has already processed events that this one would read (see `reads.py`).
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from headrace.node.catalog_updates import DEFAULT_NAME
from headrace.node.reads import CancelledReads, Output, Read, is_guarded
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.network import Network
from headrace_engine.engine import Engine
from headrace_engine.runtime.pipeline_runs import (
    PipelineRuns,
    RunSummary,
    are_same_values,
    value_digests,
)
from headrace_engine.storage.keys import inherited_state_owner
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.planner import Position
from headrace_engine.workflow.lifecycle import ACTIVE, ConflictError, State

_REPEATS = {
    "stream": "rows in {!r}",
    "alert": "alerts {!r}",
    "call": "calls of {!r}",
    "workflow": "runs of {!r}",
}


class AlreadyRunningError(ConflictError):
    """Another run of the same document, with the same values, has the same endless pipeline."""

    code = "already_running"

    def __init__(self, run_id: str, pipeline_id: str) -> None:
        super().__init__(
            f"the run {run_id} already has the pipeline {pipeline_id!r}, with the same values, and "
            "a second would double its output; to change that run, apply the document, or give "
            "--force to have both"
        )
        self.run_id = run_id


class AlreadyReadError(ConflictError):
    """A pipeline would read events that another run has already made the same output from."""

    code = "output_would_double"

    def __init__(
        self, pipeline: Pipeline, run_id: str, state: State, outputs: list[Output], is_new: bool
    ) -> None:
        ways = []
        if state in (State.STOPPING, State.STOPPED, State.FAILED):
            ways.append("resume that run")
        if is_new:
            ways.append('set start="latest"')
            if all(output.kind == "stream" for output in outputs):
                ways.append("write to another stream")
        ways.append("give --force to repeat them")
        repeats = " and ".join(_REPEATS[output.kind].format(output.name) for output in outputs)
        super().__init__(
            f"the pipeline {pipeline.id!r} would read events of {pipeline.source!r} that the "
            f"{state} run {run_id} has processed, and repeat its {repeats}; {', or '.join(ways)}"
        )
        self.run_id = run_id


class DuplicateGuard:
    """Await `prepare`. Then `check`, and start the run before the next `await`."""

    def __init__(
        self, engine: Engine, runs: PipelineRuns, cancelled: CancelledReads, inheritance: StateTree
    ) -> None:
        self._engine = engine
        self._runs = runs
        self._cancelled = cancelled
        self._inheritance = inheritance

    async def prepare(self, network: Network) -> None:
        if network.pipelines:
            await self._runs.load()

    def check(self, network: Network, given: Mapping[str, Any], run_id: str | None = None) -> None:
        """Raise `ConflictError` if a run of this document with these values would double output.

        `run_id` is the run, if it exists already.
        """
        if not network.pipelines:
            return
        reached = network.reach(network.document.composition, started=False)
        endless = [one for one in reached if isinstance(one, Pipeline) and self._is_endless(one)]
        if not endless:
            return
        own = self._runs.summary(run_id) if run_id else None
        values = value_digests(network, given)
        alike = self._runs.with_values(values, partial(_may_overlap, network))
        others = [other for other in alike if other.id != run_id]
        for pipeline in endless:
            if others or self._cancelled.of(pipeline.source):
                planned = Read.of("", network, given, pipeline, 0)
                self._refuse_running(network, pipeline, planned, others)
                self._refuse_rereading(network, pipeline, planned, own, others)

    def _refuse_running(
        self, network: Network, pipeline: Pipeline, planned: Read, others: list[RunSummary]
    ) -> None:
        for other in others:
            if other.state not in ACTIVE:
                continue
            for opened in other.pipelines:
                theirs = opened.pipeline
                read = Read.of(other.id, other.network, other.given, theirs, 0)
                if not (self._is_endless(theirs) and _is_same_job(network, planned, read)):
                    continue
                has_same_id = (network.name, pipeline.id) == (other.network.name, theirs.id)
                if has_same_id or planned.shared_outputs(read):
                    raise AlreadyRunningError(other.id, theirs.id)

    def _refuse_rereading(
        self,
        network: Network,
        pipeline: Pipeline,
        planned: Read,
        own: RunSummary | None,
        others: list[RunSummary],
    ) -> None:
        offset = self._next_offset(network, pipeline, own)
        if offset is None or not is_guarded(network, pipeline):
            return
        earlier = [(State.CANCELLED, read) for read in self._cancelled.of(pipeline.source)]
        for other in others:
            earlier += [(other.state, read) for read in self._reads_of(other)]
        repeated = [
            (state, read)
            for state, read in earlier
            if read.offset > offset
            and _is_same_job(network, planned, read)
            and planned.shared_outputs(read)
        ]
        if repeated:
            # The run that has come furthest is the one to resume.
            state, read = max(repeated, key=lambda pair: pair[1].offset)
            outputs = planned.shared_outputs(read)
            raise AlreadyReadError(pipeline, read.run, state, outputs, is_new=own is None)

    def _next_offset(
        self, network: Network, pipeline: Pipeline, own: RunSummary | None
    ) -> int | None:
        """Return the offset from which a pipeline would read, or None if it can repeat nothing."""
        if pipeline.start == "last-run":
            owner = inherited_state_owner(network.name, pipeline.id)
            if self._inheritance.get(owner, Position):
                return None
        oldest = self._engine.log[pipeline.source].head.start_offset
        if own and pipeline.id in own.network.steps:
            opened = [one for one in own.pipelines if one.pipeline.id == pipeline.id]
            if not opened:
                return None  # The run is past it.
            if position := opened[0].position:
                return max(position.read_until, oldest)
        return None if pipeline.start == "latest" else oldest

    def _reads_of(self, run: RunSummary) -> Iterator[Read]:
        for opened in run.pipelines:
            pipeline = opened.pipeline
            if not (opened.position and is_guarded(run.network, pipeline)):
                continue
            if run.state is State.STOPPING:  # Its batches in flight have yet to commit.
                offset = self._engine.log[pipeline.source].head.end_offset
            elif opened.has_read:
                offset = opened.position.read_until
            else:
                continue
            yield Read.of(run.id, run.network, run.given, pipeline, offset)

    def _is_endless(self, pipeline: Pipeline) -> bool:
        return pipeline.until == "end" and not self._engine.log[pipeline.source].head.ended


def _may_overlap(network: Network, other: Network) -> bool:
    """A quick test of whether `_is_same_job` can hold for any pipelines of two documents."""
    if network.document.name and network.name != other.name:
        return False
    sources = {pipeline.source for pipeline in network.pipelines}
    return not other.workflow and any(one.source in sources for one in other.pipelines)


def _is_same_job(network: Network, planned: Read, other: Read) -> bool:
    """Whether a pipeline of this document and another run's pipeline stand for the same work.

    An edit leaves a named document the same document. A document with no `name` attribute is also
    known by its pipeline's content, as it may come from a file that was copied or renamed.
    """
    if planned.source != other.source or not are_same_values(planned.values, other.values):
        return False
    if network.document.name:
        return planned.document == other.document
    return planned.document == other.document != DEFAULT_NAME or planned.content == other.content
