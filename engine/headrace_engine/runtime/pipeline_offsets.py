"""Reports the offsets of pipelines to the registry of consumers.

A pipeline's offset in its own stream is in its run's position. The offset of a join or a lookup in
its other stream is in that stage's keyed state, which only the store has. With start="last-run"
both belong to the document rather than to a run, and count even while no run exists.
"""

from collections.abc import Iterator

from headrace_engine.engine import Engine
from headrace_engine.log.consumers import ConsumerOffset
from headrace_engine.runtime.catalog import Catalog
from headrace_engine.runtime.declarations import Declarations, StreamInput, inputs_of
from headrace_engine.runtime.pipeline_runs import OpenPipeline, PipelineRuns, RunSummary
from headrace_engine.storage.keys import StateKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.planner import Position
from headrace_engine.workflow.lifecycle import EXECUTING, State

PIPELINE_GAP = "headrace.pipeline-gap"
_IDLE = State.INITIALISED, State.STOPPED, State.FAILED


class RunOffsets:
    """The `OffsetProvider` for the pipelines of unfinished runs."""

    def __init__(self, engine: Engine, runs: PipelineRuns, inheritance: StateTree) -> None:
        self._engine = engine
        self._runs = runs
        self._inheritance = inheritance

    async def refresh(self) -> None:
        await self._runs.load()
        wanted = [
            (run.other_offsets, source.state_owner)
            for run in self._runs.summaries()
            for source in _other_sides_that_may_have_moved(run)
        ]
        await self._engine.journal.durable()
        for cache, owner in wanted:
            cache[owner] = await _stored_other_offset(self._engine, owner)

    def offsets(self) -> Iterator[ConsumerOffset]:
        for run in self._runs.summaries():
            for pipeline in run.pipelines:
                yield from self._of_pipeline(run, pipeline)
        for run_id, name in self._runs.unreadable.items():
            for stream in self._engine.heads.values:
                yield ConsumerOffset(
                    stream=stream,
                    kind="pipeline",
                    name="",
                    offset=0,
                    document=name,
                    run=run_id,
                    idle_state="unreadable",
                )

    def _of_pipeline(self, run: RunSummary, opened: OpenPipeline) -> Iterator[ConsumerOffset]:
        position = opened.position
        for source in inputs_of(opened.pipeline, opened.state_owner):
            start = run.starts.get(source.stream, 0)
            if source.is_other_side:
                if source.stream in self._engine.tables or source.stream in run.network.views:
                    continue
                offset = run.other_offsets.get(source.state_owner) or start
            elif inherited := self._inheritance.get(source.state_owner, Position):
                offset = inherited.offset
            elif position:
                offset = position.offset
            elif opened.pipeline.start == "latest":
                continue
            else:
                offset = start
            yield ConsumerOffset(
                stream=source.stream,
                kind="other-side" if source.is_other_side else "pipeline",
                name=source.activity,
                offset=offset,
                document=run.network.name,
                run=run.id,
                is_running=position is not None and run.state in EXECUTING,
                idle_state=run.state.value if run.state in _IDLE else "",
                until=position.until if position and not source.is_other_side else None,
            )


class NextRunOffsets:
    """The `OffsetProvider` for the next run of each document that has start="last-run"."""

    def __init__(self, engine: Engine, catalog: Catalog, inheritance: StateTree) -> None:
        self._engine = engine
        self._catalog = catalog
        self._inheritance = inheritance
        self._other_offsets: dict[str, int] = {}

    async def refresh(self) -> None:
        owners = [source.state_owner for _, source in self._inputs() if source.is_other_side]
        await self._engine.journal.durable()
        self._other_offsets = {
            owner: await _stored_other_offset(self._engine, owner) for owner in owners
        }

    def offsets(self) -> Iterator[ConsumerOffset]:
        for document, source in self._inputs():
            if source.is_other_side:
                offset = self._other_offsets.get(source.state_owner, 0)
            else:
                offset = (self._inheritance.get(source.state_owner, Position) or Position()).offset
            yield ConsumerOffset(
                stream=source.stream,
                kind="next-run",
                name=source.activity,
                offset=offset,
                document=document,
            )

    def _inputs(self) -> Iterator[tuple[str, StreamInput]]:
        for document, entry in self._catalog.entries().items():
            for source in entry.inherited_inputs:
                is_table = source.stream in self._engine.tables or source.stream in entry.views
                if not (source.is_other_side and is_table):
                    yield document.strip(), source


def report_expired(engine: Engine, inheritance: StateTree, declared: Declarations) -> None:
    """Raise an alert for each pipeline that is declared again after its unread events have expired."""
    for source in declared.inherited_inputs:
        position = inheritance.get(source.state_owner, Position)
        oldest = engine.log[source.stream].head.start_offset
        if position and position.offset < oldest:
            message = (
                f"The pipeline {source.activity} will skip the offsets {position.offset} to "
                f"{oldest - 1} of {source.stream}, which expired while no document declared it"
            )
            key = {"stream": source.stream, "activity": source.activity}
            facts = {"first": position.offset, "last": oldest - 1}
            engine.incidents.report(PIPELINE_GAP, key, message, facts)


def _other_sides_that_may_have_moved(run: RunSummary) -> Iterator[StreamInput]:
    for opened in run.pipelines:
        if not opened.state_owner:
            continue
        can_move = run.state in EXECUTING or opened.pipeline.start == "last-run"
        for source in inputs_of(opened.pipeline, opened.state_owner):
            if source.is_other_side and (can_move or source.state_owner not in run.other_offsets):
                yield source


async def _stored_other_offset(engine: Engine, owner: str) -> int:
    stored = await engine.store.keyed_state(owner, [StateKey.OTHER_OFFSET])
    return int(stored.get(StateKey.OTHER_OFFSET, 0))
