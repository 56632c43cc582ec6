"""An index of the unfinished runs that have pipelines, whether they are in memory or not.

A server may hold millions of parked runs, and few of them read a stream. So the store is scanned
once, on first use, and from then on the index follows the scheduler. A live run is looked at as it
is now. Any other run cannot move, so a summary of it is kept from when it last changed.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from headrace_dscl.declare import Element
from headrace_dscl.elements.activities import Activity, Call, Condition, Loop, Pipeline, Rules
from headrace_dscl.elements.common import Step
from headrace_dscl.errors import DocumentError
from headrace_dscl.network import Network, digest
from headrace_engine.engine import Engine
from headrace_engine.runtime.declarations import reachable_pipelines
from headrace_engine.runtime.repository import UnloadableError
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter, RunRecord, Store
from headrace_engine.storage.journal import canonical
from headrace_engine.storage.keys import PipelineKey, RunKey, StepKey, inherited_state_owner
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.planner import Position
from headrace_engine.workflow.lifecycle import ENDED, UNFINISHED, State
from headrace_engine.workflow.position import chosen_branch, state_owner
from headrace_engine.workflow.run import Run

_PAGE_RUNS = 1000


class OpenPipeline(Struct, frozen=True):
    """A pipeline that a run has begun and not finished, or that it may yet begin."""

    pipeline: Pipeline
    position: Position | None
    """None if it has yet to begin."""
    state_owner: str
    """Empty if it has yet to begin and inherits no state."""
    has_read: bool = False
    """Whether it has committed any event in this run."""


class RunSummary(Struct, frozen=True):
    """What an unfinished run has to do with streams."""

    id: str
    network: Network
    state: State
    given: dict[str, Any]
    """The values that it was submitted or changed with."""
    starts: dict[str, int]
    """By built-in stream: the offset from which the run reads it."""
    pipelines: list[OpenPipeline]
    other_offsets: dict[str, int]
    """By state owner: a cache of the stored offsets of other sides. A change of the run empties it."""


class _Version(Struct):
    """The runs of one version of a document."""

    network: Network
    runs: dict[frozenset[tuple[str, str]], set[str]] = {}
    """Their ids, by the items of their `value_digests`."""


class PipelineRuns:
    """The index. Await `load` before reading it."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._summaries: dict[str, RunSummary] = {}
        self._versions: dict[tuple[str, str], _Version] = {}
        self.unreadable: dict[str, str] = {}
        """By id: the names of the runs that cannot be loaded, and so may read anything."""
        self._is_loaded = False
        self._loading = asyncio.Lock()
        self._changed_while_loading: set[str] | None = None
        scheduler.repository.saves.add(self._update)
        scheduler.departures.add(self._update)

    def _update(self, run: Run) -> None:
        if self._changed_while_loading is not None:
            self._changed_while_loading.add(run.id)
        self.unreadable.pop(run.id, None)
        if run.state in ENDED or not run.network.pipelines:
            self._drop(run.id)
        else:
            self._put(run)

    def _put(self, run: Run) -> None:
        summary = _summarise(run, {})
        earlier = self._summaries.get(run.id)
        if not (earlier and earlier.network is run.network and earlier.given is summary.given):
            self._drop(run.id)
            version = self._versions.setdefault(_version_key(run.network), _Version(run.network))
            version.runs.setdefault(_values_key(summary), set()).add(run.id)
        self._summaries[run.id] = summary

    def _drop(self, run_id: str) -> None:
        summary = self._summaries.pop(run_id, None)
        if summary is None:
            return
        runs = self._versions[_version_key(summary.network)].runs
        key = _values_key(summary)
        runs[key].remove(run_id)
        if not runs[key]:
            del runs[key]
        if not runs:
            del self._versions[_version_key(summary.network)]

    def summary(self, run_id: str) -> RunSummary | None:
        """Return a run as it is now, or None if it is not in the index."""
        summary = self._summaries.get(run_id)
        live = self._scheduler.live.get(run_id)
        return _summarise(live, summary.other_offsets) if summary and live else summary

    def summaries(self) -> Iterator[RunSummary]:
        """Yield all the runs as they are now."""
        return filter(None, map(self.summary, self._summaries))

    def with_values(
        self, values: Mapping[str, str], is_wanted: Callable[[Network], bool]
    ) -> Iterator[RunSummary]:
        """Yield the runs of the wanted documents that agree with these `value_digests`."""
        for version in self._versions.values():
            if not is_wanted(version.network):
                continue
            names = version.network.document.declared.keys()
            if names <= values.keys():
                keys = [frozenset((name, values[name]) for name in names)]
            else:
                keys = [key for key in version.runs if are_same_values(dict(key), values)]
            for key in keys:
                yield from filter(None, map(self.summary, sorted(version.runs.get(key, ()))))

    async def load(self) -> None:
        """Scan the store, unless that has been done."""
        if self._is_loaded:
            return
        async with self._loading:
            if self._is_loaded:
                return
            self._changed_while_loading = set()
            try:
                await self._scan(self._changed_while_loading)
            finally:
                self._changed_while_loading = None
            self._is_loaded = True

    async def _scan(self, changed: set[str]) -> None:
        await self._engine.journal.durable()
        without_pipelines = set()
        async for record in scan_runs(self._engine.store, UNFINISHED):
            if (record.document, record.name) in without_pipelines or record.id in self._summaries:
                continue
            try:
                run = await self._scheduler.repository.load(record)
            except DocumentError, UnloadableError:
                self.unreadable[record.id] = record.name
                continue
            if not run.network.pipelines:
                without_pipelines.add((record.document, record.name))
            elif record.id not in changed:
                self._put(run)


async def scan_runs(store: Store, states: tuple[str, ...] = ()) -> AsyncIterator[RunRecord]:
    """Yield the stored runs, newest first: all of them, or those in some states."""
    before = None
    while records := await store.runs(RunFilter(states=states, before=before), _PAGE_RUNS):
        for record in records:
            yield record
        before = records[-1].id


def value_digests(network: Network, given: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each variable's given value, or else of its default."""
    return {
        name: digest(canonical(given.get(name, initial.value)))
        for name, initial in network.document.declared.items()
    }


def are_same_values(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Compare the variables that two versions of a document both declare."""
    return all(one[name] == other[name] for name in one.keys() & other.keys())


def _version_key(network: Network) -> tuple[str, str]:
    return network.name, network.digest


def _values_key(summary: RunSummary) -> frozenset[tuple[str, str]]:
    return frozenset(value_digests(summary.network, summary.given).items())


def _summarise(run: Run, other_offsets: dict[str, int]) -> RunSummary:
    starts = run.tree.child(RunKey.STARTS)
    return RunSummary(
        id=run.id,
        network=run.network,
        state=run.state,
        given=run.tree.get(RunKey.GIVEN, dict) or {},
        starts={stream: starts.get(stream, int) or 0 for stream in starts.values},
        pipelines=[*begun_pipelines(run), *_yet_to_begin(run)],
        other_offsets=other_offsets,
    )


def begun_pipelines(run: Run) -> Iterator[OpenPipeline]:
    """Yield the pipelines that are under way, in any turn of a loop or any called workflow."""
    for tree in run.tree.walk():
        for pipeline in run.network.pipelines:
            branch = tree.children.get(StepKey.INSIDE + pipeline.id)
            if branch is None or StepKey.DONE + pipeline.id in tree.values:
                continue
            position = branch.get(PipelineKey.POSITION, Position)
            if position and not position.finished:
                owner = state_owner(run.id, pipeline, branch, run.network.name)
                rows = run.history.counters(pipeline.id).rows
                yield OpenPipeline(pipeline, position, owner, bool(rows and rows.entered))


def _yet_to_begin(run: Run) -> Iterator[OpenPipeline]:
    network = run.network
    found = list(_ahead(network.document.composition, run.tree, network))
    for step in network.steps.values():
        if isinstance(step, Activity) and step.compensation:  # It may run once the step is done.
            found += reachable_pipelines(network, step.compensation)
    for name, pipeline in {(name, p.id): (name, p) for name, p in found}.values():
        owner = inherited_state_owner(name, pipeline.id) if pipeline.start == "last-run" else ""
        yield OpenPipeline(pipeline, None, owner)


def _ahead(step: Step, tree: StateTree | None, network: Network) -> Iterator[tuple[str, Pipeline]]:
    """Yield the pipelines that a step may yet begin, as `reachable_pipelines` does.

    `tree` is the branch that has the step's position, or None if the run has not come that far.
    """
    if tree is not None and StepKey.DONE + step.id in tree.values:
        return
    if tree is None or isinstance(step, Loop):  # Each turn of a loop begins its pipelines anew.
        yield from reachable_pipelines(network, step)
        return
    inside = tree.children.get(StepKey.INSIDE + step.id)
    if isinstance(step, Pipeline):
        has_begun = inside is not None and PipelineKey.POSITION in inside.values
        for name, pipeline in reachable_pipelines(network, step):
            if not (has_begun and pipeline is step and name == network.name):
                yield name, pipeline
        return
    reactions: list[Element] = [*step.handlers, *step.requirements]
    for reaction in reactions:
        yield from reachable_pipelines(network, reaction)
    if isinstance(step, Call):
        yield from _ahead(network.workflows[step.workflow].composition, inside, network)
        return
    branch = chosen_branch(step, tree) if isinstance(step, Condition | Rules) else None
    for inner in step.steps() if branch is None else branch:
        yield from _ahead(inner, tree, network)
