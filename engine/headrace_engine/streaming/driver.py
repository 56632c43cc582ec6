"""Runs a pipeline: cuts its stream into batches, keeps several in flight, and commits them in order."""

from msgspec.structs import replace

from headrace_broker.faults import FailedError, failed
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import layout_digest
from headrace_dscl.values import Value
from headrace_engine.log.streams import BATCH_ROWS_MAX, EncodedBatch, dead_letters
from headrace_engine.rows import jsonrows
from headrace_engine.rows.tables import Table
from headrace_engine.stages import BUILT_IN, DEAD_LETTERS, OF_OTHER, StatefulStage
from headrace_engine.storage.keys import PipelineKey, StateKey, StepKey
from headrace_engine.streaming.invoke_operator import HTTP_ROWS
from headrace_engine.streaming.operator_chain import OperatorChain
from headrace_engine.streaming.planner import BatchPlanner, Position, first_position
from headrace_engine.streaming.routing import Emitting, through
from headrace_engine.streaming.transaction import BatchTransaction, Flow, PipelineState, Sequencer
from headrace_engine.tasks import Condition, TaskGroup
from headrace_engine.workflow.context import Context, Frame
from headrace_engine.workflow.counters import RowCounts
from headrace_engine.workflow.interpreter import execute
from headrace_engine.workflow.position import state_owner
from headrace_engine.workflow.variables import Variables

BATCHES_IN_FLIGHT = 3
_QUICK_S, _SLOW_S = 0.5, 4.0
_ROWS_PER_LANE = 128
_TRICKLE_ROWS = 4096
_STARTS_MAX = 1000
_REVISABLE_S = 7 * 86_400


class PipelineDriver:
    def __init__(self, pipeline: Pipeline, context: Context) -> None:
        environment = context.environment
        self._inheritance = environment.inheritance
        self._state_locks = environment.state_locks
        self.pipeline, self._run, self._engine = pipeline, context.run, context.run.engine
        self._tree = tree = context.tree.child(StepKey.INSIDE + pipeline.id)
        if (seen := tree.get(PipelineKey.VARIABLES, dict)) is None:
            tree.set(PipelineKey.VARIABLES, seen := context.variables.written())
        seen = context.variables.initial() | seen
        self._variables = {"run": context.variables.get("run")} | seen
        self._branches = TaskGroup(context.scope)
        variables = Variables(
            self._run, tree, {name: Value("json", value) for name, value in seen.items()}
        )
        self._context = replace(
            context,
            scope=self._branches.scope,
            tree=tree,
            variables=variables,
            frame=Frame(salt=context.frame.salt, repeats=True),
        )
        self._owner = state_owner(self._run.id, pipeline, tree, self._run.network.name)
        source = self._run.network.streams.get(pipeline.source)
        if not source and self._engine.inputs.is_live:
            source = environment.warehouse().declaration(pipeline.source, context)
        partitions = source.partitions if source else 1
        self._assembly = OperatorChain(self._context, self._owner, execute, partitions)
        self._operators = self._assembly.chain(pipeline.stages)
        if pipeline.to:
            self._operators.append(Emitting(None, pipeline.to, self._assembly.state(pipeline)))
        self._heritable = pipeline.start == "last-run"
        if (position := tree.get(PipelineKey.POSITION, Position)) is None:
            position = first_position(
                pipeline, context, self._inheritance.get(self._owner, Position)
            )
            tree.set(PipelineKey.POSITION, position)
            self._clear_state()
        self._position, self._planner = position, BatchPlanner(pipeline, self._context, position)
        self._line = PipelineState(
            self._engine.log[pipeline.source].head,
            position.number,
            position.until,
            self._heritable,
            # A second window revises its rows for as long again as the first does.
            round(
                2e6
                * max(
                    _REVISABLE_S,
                    *(s.revises_for_s() for s in within(self._run.network.document, StatefulStage)),
                    0,
                )
            ),
        )
        self._commits, self._landed = Sequencer(), Condition()
        self._in_flight = self._computing = 0
        self._makes_calls = any(within(pipeline, InvokeStage))
        # Nothing of a batch shows until all its calls are answered, so with calls it starts small.
        self._rows_min = self._rows_max = max(
            (
                stage.concurrency
                * (_ROWS_PER_LANE if stage.each == "row" else stage.max_rows or HTTP_ROWS)
                for stage in within(pipeline, InvokeStage)
            ),
            default=BATCH_ROWS_MAX,
        )
        # Runs are made on the event loop, which a large batch of them would hold up.
        self._rows_top = (
            _STARTS_MAX
            if any(hasattr(stage, "workflow") for stage in within(pipeline, StatefulStage))
            else BATCH_ROWS_MAX
        )

    async def run(self) -> None:
        engine, position = self._engine, self._position
        if position.finished:
            return
        latest = self._inheritance.get(self._owner, Position)
        if self._owner in self._state_locks or (
            latest and max(latest.offset, self._line.head.first) != position.offset
        ):
            self._planner.abandon()
            raise failed(
                "error",
                "another run has this pipeline's state",
                'with start="last-run", runs take turns; resume this one once that has ended',
            )
        if self._heritable:
            self._validate_inheritance()
        self._state_locks.add(self._owner)
        self._run.tracker.busy += 1
        self._run.tracker.pipelines.add(self)
        try:
            await engine.journal.durable()
            await self._find_others()
            self._run.progressed.notify_all()
            await self._branches.run(self._feed)
        finally:
            self._run.tracker.busy -= 1
            self._run.tracker.pipelines.remove(self)
            self._planner.tick_after(None)
            self._state_locks.remove(self._owner)

    @property
    def lag(self) -> int:
        """The events that it has yet to commit."""
        return self._line.end - self._position.offset

    @property
    def homes(self) -> dict[str, list[str | None]]:
        """By stage: the node of each of its partitions."""
        return {s.stage.id: s.partitions.homes for s in self._assembly.stateful if s.partitions}

    @property
    def has_caught_up(self) -> bool:
        return not (self._in_flight or self._planner.has_work)

    def _validate_inheritance(self) -> None:
        layouts = self._inheritance.child(self._owner)
        for stage in (operator.stage for operator in self._assembly.stateful):
            layout = layout_digest(stage)
            if layouts.get(stage.id, str) not in (None, layout):
                message = (
                    f"{stage.id!r} has changed, and cannot go on from the state of the last run"
                )
                raise failed(
                    "error",
                    message,
                    "undo the change, or give it a new activityID to start it empty",
                )
            layouts.set(stage.id, layout)

    async def _find_others(self) -> None:
        for operator in self._assembly.stateful:
            stage = operator.stage
            for name in stage.streams_read():
                if not (
                    stage.looks_up and name in {*self._engine.tables, *self._run.network.views}
                ):
                    stored = await self._engine.store.keyed_state(
                        operator.state.owner, [StateKey.OTHER_OFFSET]
                    )
                    offset = int(stored[StateKey.OTHER_OFFSET]) if stored else None
                    self._planner.read_also(stage.id, name, offset, stage.looks_up)

    def _clear_state(self) -> None:
        if not self._heritable:
            self._engine.journal.clear_keyed_state(self._owner)

    def _has_room(self) -> bool:
        """Batches of a trickle would only queue behind each other, unless they wait for services."""
        trickle = self._planner.backlog < _TRICKLE_ROWS and not self._makes_calls
        return self._in_flight < BATCHES_IN_FLIGHT and not (trickle and self._computing)

    async def _feed(self) -> None:
        scope = self._branches.scope
        while not self._position.finished:
            quiet_s = await self._planner.wait()
            await self._landed.wait_for(self._has_room, scope)
            scope.check()
            was_in_flight = f"{PipelineKey.BATCH}{self._planner.number}" in self._tree.children
            cut, rows, others = await self._planner.cut(
                min(self._rows_max, self._rows_top), quiet_s
            )
            context = replace(
                self._context, tree=self._tree.child(f"{PipelineKey.BATCH}{cut.number}")
            )
            if was_in_flight:
                context = context.framed(is_resumed=True)
            self._in_flight += 1
            self._computing += 1
            flows = {stage: Flow.of(events) for stage, events in others.items()}
            self._branches.spawn(
                self._process,
                rows,
                BatchTransaction(cut, context, self._variables, self._line, flows),
            )
            if cut.final:
                await self._landed.wait_for(lambda: not self._computing, scope)

    async def _process(self, rows: Table, work: BatchTransaction) -> None:
        started, scope = self._engine.now(), self._branches.scope
        try:
            try:
                await through(self._operators, Flow.of(rows), work)
            except FailedError:
                self._line.failing = True
                self._line.news.notify_all()
                await self._commits.enter(work.number, scope)  # What came before it still commits.
                raise
            made = [*(events for _, events in work.events), *(dead.rows for dead in work.dead)]
            size = sum(table.get_total_buffer_size() for table in made)
            sealed = await self._engine.work_on(size, self._seal, work)
            await self._commits.enter(work.number, scope)
            self._commit(sealed, work)
        finally:
            for stage, counts in work.counts.items():
                self._run.tracker.in_flight[stage] -= counts.entered
        self._commits.leave(work.number)
        self._computing -= 1
        self._landed.notify_all()
        await self._engine.journal.durable()
        for action in work.on_durable:
            action()
        if work.cut.number + 1 == self._planner.number and work.wakes_us:
            self._planner.tick_after(min(work.wakes_us) / 1e6)
        self._resize(self._engine.now() - started)
        self._in_flight -= 1
        self._landed.notify_all()
        if self._engine.inputs.is_replaying:
            self._run.progressed.notify_all()

    def _resize(self, took_s: float) -> None:
        if took_s < _QUICK_S and self._rows_max * 2 <= BATCH_ROWS_MAX:
            self._rows_max *= 2
        elif took_s > _SLOW_S:
            self._rows_max = max(self._rows_max // 2, self._rows_min)

    def _seal(self, work: BatchTransaction) -> list[tuple[str, EncodedBatch]]:
        letters = [
            {
                "stream": self._stream_at(stage),
                "run": self._run.id,
                "activity": stage,
                "reason": reason,
                "record": record,
                **fields,
            }
            for stage, rows, reasons, more in work.dead
            for record, reason, fields in zip(jsonrows.records(rows), reasons, more, strict=True)
        ]
        for place, letter in enumerate(letters):
            letter["id"] = work.context.key("dead letter", place)
        events = [
            *work.events,
            *([(DEAD_LETTERS, dead_letters(letters, work.cut.now_us))] if letters else []),
        ]
        return [(stream, EncodedBatch.of(table)) for stream, table in events]

    def _stream_at(self, stage: str) -> str:
        if stage.endswith(OF_OTHER):
            return self._run.network.steps[stage.removesuffix(OF_OTHER)].streams_read()[0]
        return self.pipeline.source

    def _commit(self, sealed: list[tuple[str, EncodedBatch]], work: BatchTransaction) -> None:
        """With no `await` in here, all of it goes into one transaction."""
        cut = work.cut
        for stream in {stream for stream, _ in sealed} - {*BUILT_IN}:
            if self._engine.log[stream].head.ended:
                raise failed("error", f"the stream {stream!r} has ended", "write to another")
        for stream, events in sealed:
            self._engine.log[stream].append(events)
        for action in work.on_commit:
            action()
        for step, counts in [
            *work.counts.items(),
            (self.pipeline.id, RowCounts(cut.stop - cut.offset)),
        ]:
            tally = self._run.history.count(step)
            tally.rows = tally.rows or RowCounts()
            tally.rows.add(counts)
        finished = cut.final and not work.unfinished
        self._position = position = Position(
            cut.stop, cut.number + 1, cut.now_us, self._line.until, finished
        )
        self._tree.set(PipelineKey.POSITION, position)
        self._tree.drop(f"{PipelineKey.BATCH}{cut.number}")
        if self._heritable:
            self._inheritance.set(self._owner, position)
        if finished:
            self._clear_state()
