"""Executes a pipeline: plans batches, keeps several in flight, and commits them in order.

One task, `_start_batches`, waits for input and for room, and starts a task for each batch. That
task, `_run_batch`, takes the batch through the operators, waits until the batch before it has
committed, commits, and waits for the disk. The package's docstring follows a batch in full.

If a batch fails, the batches before it still commit. The failure then halts those after it, whose
plans and recorded replies stay in the state tree for when the run is resumed.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, failed
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.document import Stream
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import Network
from headrace_dscl.values import Value
from headrace_engine.admission import GROWTH, TINY_BYTES, Ticket
from headrace_engine.fair_queue import Account
from headrace_engine.growth_quota import SizeLimits
from headrace_engine.rows import duck
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.null_decimals import DECLARED_DECIMALS
from headrace_engine.rows.tables import Table
from headrace_engine.rows.times import FORMAT_1_UNTIL
from headrace_engine.stages import StatefulStage
from headrace_engine.storage.keys import PipelineKey, StateKey, StepKey
from headrace_engine.streaming import cuts, unfinished_batch
from headrace_engine.streaming.batch_parts import BatchRunner, progress_of
from headrace_engine.streaming.batch_size import BatchSizer
from headrace_engine.streaming.commit import (
    apply_commit,
    build_commit,
    bytes_to_encode,
    check_commit,
)
from headrace_engine.streaming.drafts import Draft, built
from headrace_engine.streaming.inheritance import InheritedState
from headrace_engine.streaming.input_waiter import InputWaiter
from headrace_engine.streaming.operator_chain import OperatorChain
from headrace_engine.streaming.planner import (
    BatchPlanner,
    Position,
    batch_key,
    first_position,
)
from headrace_engine.streaming.state_backend import run_cache
from headrace_engine.streaming.stateful_operator import INLINE_ROWS
from headrace_engine.streaming.transaction import (
    BatchTransaction,
    Changelog,
    PipelineState,
    Sequencer,
)
from headrace_engine.tasks import Condition, Scope, TaskGroup
from headrace_engine.workers import ACCOUNT
from headrace_engine.workflow import child_runs
from headrace_engine.workflow.context import Context, Frame
from headrace_engine.workflow.position import state_owner
from headrace_engine.workflow.quarantine import RunWork
from headrace_engine.workflow.variables import Variables

BATCHES_IN_FLIGHT = 3
_TRICKLE_ROWS = 4096
"""A backlog of fewer rows than this is not worth overlapping batches for."""
_MANY_STAGES = 32
"""With so many stateful stages, even a batch of one row holds the event loop for milliseconds."""
_REST_MAX_S = 0.1
_REVISABLE_MIN_S = 7 * 86_400


class PipelineDriver:
    """One execution of a `<pipeline>`, from its stored position until it ends or is halted."""

    def __init__(self, pipeline: Pipeline, context: Context) -> None:
        """`context` is that of the block around the pipeline."""
        self.pipeline = pipeline
        self._run = context.run
        self._engine = context.run.engine
        self._tasks = TaskGroup(context.scope)
        self._context, self._variables = _enter(pipeline, context, self._tasks.scope)

        self._owner = state_owner(self._run.id, pipeline, self._context.tree, context.network.name)
        self._inherited = InheritedState(context.environment, self._owner)
        partitions = _declared_partitions(pipeline, context)
        self._chain = OperatorChain(pipeline, self._context, self._owner, partitions)
        limits = SizeLimits.within(self._engine.memory.limit_bytes)
        self._runner = BatchRunner(self._chain, limits, self._await_earlier, self._commit_part)

        self._position = self._load_position()
        self._planner = BatchPlanner(pipeline, self._context, self._position)
        self._cursor = self._planner.cursor
        self._waiter = InputWaiter(pipeline, self._context, self._planner)
        self._sizer = BatchSizer(pipeline)
        self._state = PipelineState(
            source_head=self._engine.log[pipeline.source].head,
            first_batch=self._position.number,
            until=self._position.until,
            read_until=self._position.read_until,
            is_inherited=pipeline.start == "last-run",
            revisable_us=_revisable_us(context.network),
        )

        self._makes_calls = any(within(pipeline, InvokeStage))
        has_many_stages = len(list(within(pipeline, StatefulStage))) >= _MANY_STAGES
        self._rests = has_many_stages and self._engine.inputs.is_live and not self._makes_calls
        self._loop = asyncio.get_running_loop()
        self._rest_until = 0.0
        self._commit_order = Sequencer()
        self._uncommitted = 0
        """How many batches have started and not committed."""
        self._in_flight = 0
        """How many batches have started and are not yet on disk."""
        self._batch_advanced = Condition()
        """Notified when either of those counts falls."""
        self._state_bytes = 0
        """The size of the last batch's changes to keyed state. The next one's will be about the same."""
        self._tickets: dict[int, Ticket | None] = {}
        """By the number of a batch in flight: its admission."""

    def _load_position(self) -> Position:
        """Return the stored position. If the pipeline is only starting, store its first."""
        tree = self._context.tree
        position = tree.get(PipelineKey.POSITION, Position)
        if position is None:
            position = first_position(self.pipeline, self._context, self._inherited.position)
            tree.set(PipelineKey.POSITION, position)
            if self.pipeline.start != "last-run":
                self._engine.journal.clear_keyed_state(self._owner)
        return position

    @property
    def lag(self) -> int:
        """How many events of its stream the pipeline has yet to commit."""
        return self._state.end_offset - self._position.offset

    @property
    def has_caught_up(self) -> bool:
        """Whether the pipeline has no batch in flight and no event to read."""
        return not (self._in_flight or self._cursor.has_backlog or self._planner.is_draining)

    @property
    def partition_counts(self) -> dict[str, int]:
        """By stage: how many partitions it has, if it has several."""
        return self._chain.partition_counts

    async def run(self) -> None:
        """Process batches until the input has ended. Raises `FailedError` if a batch fails."""
        if self._position.finished:
            return
        self._check_inherited_state()
        duck.keep_within(self._engine.memory.limit_bytes)
        run_cache.keep_within(self._engine.memory.limit_bytes)
        tracker = self._run.tracker
        weight = max(len(self._chain.stateful), 1)
        scan = self._cursor.sharing_scan(weight) if self._sizer.is_unlimited else nullcontext()
        with self._inherited.lock(), scan, ACCOUNT.set(Account()):
            tracker.busy += 1
            tracker.pipelines.add(self)
            try:
                await self._engine.journal.durable()
                await self._engine.state_cleaner.wait_until_cleared(self._owner, self._tasks.scope)
                await self._add_side_inputs()
                self._run.progressed.notify_all()
                await self._tasks.run(self._start_batches)
            finally:
                tracker.busy -= 1
                tracker.pipelines.remove(self)
                self._waiter.cancel_timer()
                for ticket in self._tickets.values():
                    self._engine.admission.release(ticket)

    def _check_inherited_state(self) -> None:
        if not self._inherited.is_usable_from(
            self._position.offset, self._state.source_head.start_offset
        ):
            self._planner.abandon()
            raise failed(
                "error",
                "another run has this pipeline's state",
                'with start="last-run", runs take turns; resume this one once that has ended',
            )
        if self._state.is_inherited:
            self._inherited.claim_source(self.pipeline)
            self._inherited.claim_layouts(operator.stage for operator in self._chain.stateful)
            self._take_over_unfinished_batch()

    def _take_over_unfinished_batch(self) -> None:
        tree = self._context.tree
        inherited = self._context.environment.inheritance.child(self._owner)
        if unfinished_batch.is_overtaken(tree, self._position, inherited):
            if reason := cuts.inherited_refusal(inherited, self.pipeline):
                hint = "apply the earlier document until that batch is done, or reset the pipeline"
                raise failed("error", reason, hint)
            self._planner.drop_batches()
            self._position = replace(self._position, partly_until=None)
            tree.set(PipelineKey.POSITION, self._position)
            unfinished_batch.take_over(tree, self._position, inherited)

    async def _add_side_inputs(self) -> None:
        """Tell the planner of each stage's second stream, and how far the stage has read it."""
        for operator in self._chain.stateful:
            stage = operator.stage
            for name in stage.streams_read():
                is_table = name in self._engine.tables or name in self._run.network.views
                if stage.looks_up and is_table:
                    continue  # The operator reads a table by itself.
                owner = operator.state.owner
                stored = await self._engine.store.keyed_state(owner, [StateKey.OTHER_OFFSET])
                offset = int(stored[StateKey.OTHER_OFFSET]) if stored else None
                self._planner.add_side_input(stage.id, name, offset, is_read_first=stage.looks_up)

    def _has_room(self) -> bool:
        """Whether another batch may start."""
        if self._in_flight >= BATCHES_IN_FLIGHT:
            return False
        if self._in_flight and self._state_bytes > self._engine.admission.share_bytes // 2:
            return False
        # Tiny batches would only queue behind each other, unless they wait for services.
        is_trickle = self._cursor.backlog < _TRICKLE_ROWS and not self._makes_calls
        # Many pipelines keep the workers busy as it is, and their batches are large.
        is_serial = is_trickle or self._cursor.is_one_of_many
        return not (is_serial and self._uncommitted)

    async def _rest(self, scope: Scope) -> None:
        """Once the last batch is on disk, wait for as long as it took to process.

        This keeps tiny batches to about half of the event loop's time. They would otherwise fill
        it, as each finds the few events that came during the one before, and every commit would
        wait for a batch. That starves work which needs a commit for each of its steps. The notices
        of one alert key do, as nothing else keeps them in order across a crash.

        Throughput does not suffer: the next batch is larger, and costs about the same.
        """
        await self._batch_advanced.wait_for(lambda: not self._in_flight, scope)
        left_s = self._rest_until - self._loop.time()
        if left_s > 0:
            await scope.sleep(left_s)

    async def _start_batches(self) -> None:
        scope = self._tasks.scope
        tree = self._context.tree
        while not self._position.finished:
            quiet_s = await self._waiter.wait()
            await self._batch_advanced.wait_for(self._has_room, scope)
            if self._rests and self._cursor.backlog < _TRICKLE_ROWS:
                await self._rest(scope)
            scope.check()

            number = self._planner.next_number
            size_bytes = self._planner.expected_bytes(self._sizer.rows_max)
            if size_bytes > TINY_BYTES:
                size_bytes += self._state_bytes // GROWTH
            self._tickets[number] = await self._engine.admission.admit(
                size_bytes, scope, self._makes_calls
            )

            key = batch_key(number)
            was_in_flight = key in tree.children
            plan, rows, side_rows = await self._planner.next_batch(self._sizer.rows_max, quiet_s)
            self._waiter.note_batch(plan)
            context = replace(self._context, tree=tree.child(key))
            if was_in_flight:
                context = context.framed(is_resumed=True)
            transaction = BatchTransaction(plan, context, self._variables, self._state, side_rows)

            self._in_flight += 1
            self._uncommitted += 1
            self._tasks.spawn(self._run_batch, rows, transaction)
            del rows, side_rows, transaction  # A pipeline that waits must not keep its last batch.
            if plan.final or self._planner.is_draining:
                # Only its commit shows whether a stage needs yet another batch.
                await self._batch_advanced.wait_for(lambda: not self._uncommitted, scope)

    async def _run_batch(self, rows: Table, transaction: BatchTransaction) -> None:
        started = self._engine.now()
        try:
            job = partial(self._process_and_commit, rows, transaction)
            guard = self._context.environment.crash_guard
            await (guard.watch(self._work_of(transaction), job) if guard else job())
        finally:
            for stage, counts in transaction.counts.items():
                self._run.tracker.in_flight[stage] -= counts.entered
        self._commit_order.leave(transaction.sequence)
        self._state_bytes = sum(
            len(value or b"")
            for update in transaction.state_updates
            for value in update.changes.values()
        )
        self._uncommitted -= 1
        self._batch_advanced.notify_all()
        if transaction.is_cut:
            self._run.progressed.notify_all()  # A change of the document may be waiting for this.

        processed_s = self._engine.now() - started
        await self._engine.journal.durable()
        self._rest_until = self._loop.time() + min(processed_s, _REST_MAX_S)
        for update in transaction.state_updates:
            update.state.release_oldest()
        self._engine.admission.release(self._tickets.pop(transaction.plan.number))
        is_newest = transaction.plan.number + 1 == self._planner.next_number
        if is_newest and transaction.timers_us:
            self._waiter.set_timer(min(transaction.timers_us) / 1e6)
        self._sizer.observe(self._engine.now() - started)
        self._in_flight -= 1
        self._batch_advanced.notify_all()
        if self._engine.inputs.is_replaying:
            self._run.progressed.notify_all()

    def _work_of(self, transaction: BatchTransaction) -> RunWork:
        plan = transaction.plan
        pipeline = self.pipeline
        path = self._context.tree.path
        offsets = range(plan.offset, plan.stop)
        progress = partial(progress_of, transaction.context.tree)
        scope = self._tasks.scope
        return RunWork(self._run, scope, pipeline.id, path, offsets, pipeline.source, progress)

    async def _process_and_commit(self, rows: Table, transaction: BatchTransaction) -> None:
        await self._process(rows, transaction)
        await self._commit(transaction)

    async def _process(self, rows: Table, transaction: BatchTransaction) -> None:
        try:
            with _failing_without_memory(self.pipeline):
                await self._runner.run(Changelog.of(rows), transaction)
                await self._build_drafts(transaction)
        except FailedError:
            self._state.is_failing = True
            self._state.progressed.notify_all()
            # Raising halts all batches, so let the earlier ones commit first.
            await self._commit_order.enter(transaction.sequence, self._tasks.scope)
            raise

    async def _await_earlier(self, transaction: BatchTransaction) -> int:
        """Wait until all earlier batches are on disk, and return the committed processing time."""
        await self._commit_order.enter(transaction.sequence, self._tasks.scope)
        await self._engine.journal.durable()
        return self._position.now_us

    async def _commit_part(self, part: BatchTransaction) -> None:
        await self._build_drafts(part)
        await self._commit(part)
        await self._engine.journal.durable()
        for update in part.state_updates:
            update.state.release_oldest()
        while self._engine.disk_is_low():
            await self._planner.reader.wait_for_disk("the disk is down to its reserve")

    async def _build_drafts(self, transaction: BatchTransaction) -> None:
        events = transaction.events
        row_count = sum(draft.num_rows for _, draft in events if isinstance(draft, Draft))
        try:
            if row_count > INLINE_ROWS:
                transaction.events = await self._engine.work(built, events)
            elif row_count:
                transaction.events = built(events)
        except SqlError as error:
            raise FailedError(Fault("error", str(error), activity=self.pipeline.id)) from None

    async def _commit(self, transaction: BatchTransaction) -> None:
        for index, dead in enumerate(transaction.dead_rows):
            rows = await self._planner.reader.with_all_fields(
                dead.rows, dead.stage, transaction.plan.offset
            )
            transaction.dead_rows[index] = dead._replace(rows=rows)
        commit = await self._engine.work_on(
            bytes_to_encode(transaction), build_commit, transaction, self.pipeline, self._owner
        )
        await self._commit_order.enter(transaction.sequence, self._tasks.scope)
        check_commit(commit, self._engine.log)
        apply_commit(commit, self._context)
        self._position = commit.position
        self._state.read_until = commit.position.read_until
        self._planner.is_draining = bool(transaction.unfinished_stages)
        if self._planner.is_draining:
            self._waiter.wake()
        if commit.child_runs:
            await child_runs.start_due(self._run, self._context.environment.supervisor)


@contextmanager
def _failing_without_memory(pipeline: Pipeline) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        message = (
            f"a stage has run out of memory, of which a query may use half of --memory: {error}"
        )
        fault = Fault("error", message, "resume with more --memory", activity=pipeline.id)
        raise FailedError(fault) from None


def _enter(pipeline: Pipeline, outer: Context, scope: Scope) -> tuple[Context, dict[str, Any]]:
    """Return the context inside a pipeline, and the variables that its expressions see.

    The variables are fixed when the pipeline first starts, so that a batch which is run again
    gives the same result.
    """
    tree = outer.tree.child(StepKey.INSIDE + pipeline.id)
    written = tree.get(PipelineKey.VARIABLES, dict)
    if written is None:
        written = outer.variables.written()
        tree.set(PipelineKey.VARIABLES, written)
    values = outer.variables.initial() | written
    declared = {name: Value("json", value) for name, value in values.items()}
    context = replace(
        outer,
        scope=scope,
        tree=tree,
        variables=Variables(outer.run, tree, declared),
        frame=Frame(key_suffix=outer.frame.key_suffix, repeats=True),
    )
    source = _declaration(pipeline, outer)
    fields = source.fields if source else ()
    if decimals := [field.name.lower() for field in fields if field.type == "decimal"]:
        values |= {DECLARED_DECIMALS: decimals}
    if until_us := outer.run.engine.format_1_until_us:
        values |= {FORMAT_1_UNTIL: until_us}
    return context, {"run": outer.variables.get("run")} | values


def _declared_partitions(pipeline: Pipeline, context: Context) -> int:
    source = _declaration(pipeline, context)
    return source.partitions if source else 1


def _declaration(pipeline: Pipeline, context: Context) -> Stream | None:
    """Return the declaration of the pipeline's stream, which another document may have made."""
    source = context.network.streams.get(pipeline.source)
    if not source and context.run.engine.inputs.is_live:
        source = context.environment.warehouse().declaration(pipeline.source, context)
    return source


def _revisable_us(network: Network) -> int:
    """Return for how long the stages of a document must be able to take a row back."""
    spans_s = [stage.revises_for_s() for stage in network.elements(StatefulStage)]
    longest_s = max([_REVISABLE_MIN_S, *spans_s])
    # A second window revises its rows for as long again as the first does.
    return round(2e6 * longest_s)
