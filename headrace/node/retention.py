"""`retain`: a stream forgets the events that are old enough, and that nothing has yet to read."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from headrace_dscl.declare import within
from headrace_dscl.elements.stages import Stage
from headrace_dscl.errors import DocumentError
from headrace_dscl.network import Network
from headrace_engine.engine import Engine
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.storage import RunFilter
from headrace_engine.storage.keys import PipelineKey, ServerKey, StateKey, StepKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.operator_chain import keyed_state_owner
from headrace_engine.streaming.planner import Position
from headrace_engine.workflow.lifecycle import ENDED, State
from headrace_engine.workflow.position import state_owner

_MARKS = 24
"""A stream's size is noted this often in each span of `retain`. Events do not say when they were
stored: those from a pipeline carry the arrival of their cause."""
_UNFINISHED = tuple(state for state in State if state not in ENDED)


class Retention:
    def __init__(
        self,
        engine: Engine,
        runs: Scheduler,
        tree: StateTree,
        delivered: Callable[[str], Iterable[int]],
    ) -> None:
        self._engine, self._runs, self._delivered = engine, runs, delivered
        self._wishes, self._marks = (
            tree.child(ServerKey.RETENTION_SPANS),
            tree.child(ServerKey.RETENTION_MARKS),
        )

    def declare(self, network: Network) -> None:
        if wishes := {name: s.retain for name, s in network.streams.items() if s.retain}:
            self._wishes.set(network.name, wishes)
        else:
            self._wishes.drop(network.name)

    async def run_loop(self) -> None:
        spans: dict[str, float] = {}
        for document in self._wishes.values:
            for name, span_s in (self._wishes.get(document, dict[str, float]) or {}).items():
                spans[name] = max(spans.get(name, 0), span_s)
        for name, span_s in spans.items():
            now, stream = self._engine.now(), self._engine.log[name]
            marks = self._marks.get(name, list[tuple[float, int]]) or []
            # Those from while the system clock was fast would hold retention up until it got there.
            if marks and marks[-1][0] > now:
                marks = [(min(time, now), size) for time, size in marks]
                self._marks.set(name, marks)
            if marks and now - marks[-1][0] < span_s / _MARKS:
                continue
            old = [mark for mark in marks if mark[0] <= self._engine.expiry_clock() - span_s]
            self._marks.set(name, [*marks[max(len(old) - 1, 0) :], (now, stream.head.size)])
            if old and old[-1][1] > stream.head.first:
                with suppress(
                    DocumentError
                ):  # A run whose stage is no longer installed may need all.
                    stream.forget(await self._read_by_all(name, old[-1][1]))

    async def _read_by_all(self, stream: str, most: int) -> int:
        engine, seen = self._engine, set()
        await engine.journal.durable()
        before, reading = None, dict[tuple[str, str], Network | None]()
        while records := await engine.store.runs(
            RunFilter(states=_UNFINISHED, before=before), 1000
        ):
            before = records[-1].id
            for record in records:
                seen.add(record.id)
                if (kind := (record.document, record.name)) not in reading:
                    read = await self._runs.repository.network_of(
                        record, await engine.load_tree(record.id)
                    )
                    reading[kind] = read if _reads(read, stream) else None
                if network := reading[kind]:
                    most = min([most, *await self._positions(record.id, network, stream)])
        if any(
            run.id not in seen and _reads(run.network, stream) for run in self._runs.live.values()
        ):
            return 0
        return min([most, *self._delivered(stream)])

    async def _positions(self, run: str, network: Network, stream: str) -> list[int]:
        """As they are stored. A pipeline that has not begun, or is in a loop or a call, needs all."""
        found, root = [], await self._engine.load_tree(run)
        for pipeline in network.pipelines:
            if StepKey.DONE + pipeline.id in root.values:
                continue
            tree = root.child(StepKey.INSIDE + pipeline.id)
            if pipeline.source == stream:
                found.append((tree.get(PipelineKey.POSITION, Position) or Position()).offset)
            for stage in (s for s in within(pipeline, Stage) if stream in s.streams_read()):
                owner = keyed_state_owner(stage, state_owner(run, pipeline, tree, network.name))
                found.append(
                    int(
                        (await self._engine.store.keyed_state(owner, [StateKey.OTHER_OFFSET])).get(
                            StateKey.OTHER_OFFSET, 0
                        )
                    )
                )
        return found


def _reads(network: Network, stream: str) -> bool:
    return any(stream in pipeline.streams_read() for pipeline in network.pipelines)
